"""A soak test: a RayJob's head, one worker or all pods are terminated at random moments, and no step may be lost.

The pods are real Ray nodes in network namespaces, started with the manifest's own commands, variables and grace period.
Two workers train a random GPT-2 with dropout, with no periodic checkpoint. The run has to end bit for bit as an
unbroken one does, and each pod has to be gone within 15 s of the save, or of the signal if nothing needed saving.

It needs `minio`, and root for the namespaces.
"""

import argparse
import math
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from tests.launch.kubernetes.jobs import text_of
from tests.support import terminations
from tests.support.commands import COMMAND, write_job
from tests.support.hosts import Network
from tests.support.jobs import job_dict, token_rows
from tests.support.models import save_model
from tests.support.operators import RayJob
from tests.support.storage import KEYS
from tests.support.terminations import KINDS, SECONDS_TO_LEAVE

NAME = "run"
SHARE_WHILE_STARTING = 0.2


class TerminationSoak:
    def __init__(self, network: Network, manifest: str, chance: random.Random) -> None:
        self._network = network
        self._manifest = manifest
        self._chance = chance
        self._attempts: list[RayJob] = []
        self._saved_steps: list[int] = []
        self.seconds_to_leave: list[float] = []
        self.problems: list[str] = []

    @property
    def said(self) -> str:
        return "".join(attempt.log.said for attempt in self._attempts)

    @property
    def saved_step(self) -> int:
        return max(self._saved_steps, default=0)

    def terminate(self, kind: str) -> str:
        """Terminates pods of this kind, and returns what happened."""
        is_new = not self._attempts or not self._attempts[-1].nodes
        attempt = self._running_attempt()
        if is_new and kind != "worker" and self._chance.random() < SHARE_WHILE_STARTING:
            return self._terminate_while_starting(attempt, kind)
        terminations.wait_until_training(attempt)
        time.sleep(self._chance.uniform(0, 2))
        ended = terminations.terminate(attempt, kind, worker=self._chance.randrange(2))
        self.seconds_to_leave.append(ended.seconds_to_leave)
        self._saved_steps.append(ended.saved_step)
        made = terminations.steps_made(self._network, NAME)
        if made != ended.saved_step:
            self.problems.append(f"{kind}: step {made} was finished, and step {ended.saved_step} saved")
        if kind == "worker":
            attempt.add_worker()
        else:
            attempt.destroy()
        return f"saved step {made} after {ended.seconds_to_save:.1f} s, gone {ended.seconds_to_leave:.1f} s later"

    def finish(self) -> float:
        """Lets the run end, and returns how long its idle cluster takes to leave."""
        attempt = self._running_attempt()
        attempt.log.process.wait()
        status = attempt.job_status()
        if status != "SUCCEEDED":
            self.problems.append(f"the job ended as {status}")
        resumed = [int(step) for step in re.findall(r"Resuming after step (\d+)", self.said)]
        if not set(self._saved_steps) <= set(resumed) or resumed != sorted(resumed):
            self.problems.append(f"saved at {self._saved_steps}, but resumed from {resumed}")
        if "Retry" in self.said:
            self.problems.append("a termination was counted as a failure")
        self.seconds_to_leave.append(terminations.seconds_to_leave(attempt.nodes))
        return self.seconds_to_leave[-1]

    def _terminate_while_starting(self, attempt: RayJob, kind: str) -> str:
        attempt.log.wait_for("Running entrypoint")
        time.sleep(self._chance.uniform(0, 15))
        seconds = terminations.seconds_to_leave([attempt.head]) if kind == "head" else 0
        seconds += terminations.seconds_to_leave(attempt.nodes)
        self.seconds_to_leave.append(seconds)
        attempt.destroy()
        return f"while starting, gone {seconds:.1f} s after the signal"

    def _running_attempt(self) -> RayJob:
        if not self._attempts or not self._attempts[-1].nodes:
            self._attempts.append(RayJob(self._network, self._manifest))
        return self._attempts[-1]


def soak(folder: Path, args: argparse.Namespace) -> bool:
    chance = random.Random(args.seed)
    started = time.monotonic()
    (folder / "files").mkdir()
    model = save_model(folder / "files/model", "gpt2", n_layer=1, resid_pdrop=0.1)
    job = job_dict(folder / "files", model, token_rows()) | {"name": NAME, "parallel": {"workers": 2, "threads": 1}}
    job["data"]["shuffle"] = True
    job["train"] |= {"steps": args.steps_each * (args.terminations + 2), "batch_size": 3, "schedule": "cosine"}
    kinds = [kind for _ in range(args.terminations) for kind in chance.sample(KINDS, len(KINDS))][: args.terminations]
    with Network(folder / "network", hidden=folder / "files") as network:
        manifest = text_of("rayjob", *terminations.manifest_overrides(network, job), job=job)
        run = TerminationSoak(network, manifest, chance)
        for number, kind in enumerate(kinds, 1):
            outcome = run.terminate(kind)
            print(f"== {time.monotonic() - started:5.0f} s  termination {number}, {kind}: {outcome}", flush=True)
            is_nearly_over = job["train"]["steps"] - run.saved_step < 2 * args.steps_each
            if is_nearly_over or time.monotonic() - started > 60 * args.minutes:
                break
        print(f"== the idle cluster was gone after {run.finish():.1f} s", flush=True)
        subprocess.run([*COMMAND, "train", write_job(folder / "job.yaml", job)], check=True, capture_output=True)
        differences = terminations.differences(network, NAME, folder / "files/runs" / NAME, run.said)
    run.problems += [f"the run differs from an unbroken one in its {what}" for what in differences]
    if max(run.seconds_to_leave) > SECONDS_TO_LEAVE:
        run.problems.append(f"a pod stayed for {max(run.seconds_to_leave):.1f} s")
    print(f"== {len(run.seconds_to_leave) - 1} terminations in {time.monotonic() - started:.0f} s")
    print(f"== {'; '.join(run.problems) or 'no step was lost, and the run is bit for bit an unbroken one'}")
    return not run.problems


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--terminations", type=int, default=20)
    options.add_argument("--steps-each", type=int, default=120, help="more than are trained between two terminations")
    options.add_argument("--minutes", type=float, default=math.inf, help="after these, no more pods are terminated")
    options.add_argument("--seed", type=int, default=0)
    args = options.parse_args()
    os.environ.update(KEYS, AWS_EC2_METADATA_DISABLED="true", HF_HUB_OFFLINE="1")
    os.environ.pop("RAY_ADDRESS", None)
    folder = Path(tempfile.mkdtemp())
    if not soak(folder, args):
        sys.exit(f"The pods' logs are kept in {folder / 'network'}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
