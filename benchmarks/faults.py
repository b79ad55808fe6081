"""One run, killed at random moments and continued by the same command, against an unbroken one.

Two blocks of distilgpt2, every weight, dropout on, two workers. It saves at every step, so many kills land in a save.
"""

import filecmp
import json
import os
import random
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from cases import job_of
from common import parser, run_job


class Command:
    def __init__(self, job: Path) -> None:
        self._mark, self.log = uuid.uuid4().hex, job.with_name("stderr")
        # Ray overwrites its workers' environment block with their title, unless told not to.
        env = os.environ | {"RAYTRAIN_BENCHMARK": self._mark, "SPT_NOENV": "1"}
        with self.log.open("a") as log:
            command = [sys.executable, "-m", "raytrain_app", "train", job]
            self.process = subprocess.Popen(command, env=env, stdout=log, stderr=log)

    def victims(self, kind: str) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                is_worker = "RayTrainWorker" in " ".join(process.cmdline())
                is_wanted = {"worker": is_worker, "driver": process.pid == self.process.pid, "cluster": True}[kind]
                if is_wanted and process.environ().get("RAYTRAIN_BENCHMARK") == self._mark:
                    found.append(process)
        return found

    def wait_for(self, text: str) -> float:
        """Until it says that once more. Returns the seconds that took."""
        seen, started = self.log.read_text().count(text), time.monotonic()
        while self.process.poll() is None and self.log.read_text().count(text) == seen:
            time.sleep(0.1)
        return time.monotonic() - started


def kill_at_random(job: Path, kills: int, chance: random.Random) -> Counter[str]:
    done: Counter[str] = Counter()
    kinds = chance.sample(["worker", "driver", "cluster"] * kills, 3 * kills)
    command = Command(job)
    while sum(done[kind] for kind in ("worker", "driver", "cluster")) < kills:
        kind, is_starting = kinds.pop(), chance.random() < 0.2
        window = 25.0
        if not is_starting:  # so that, on a machine of any speed, the kills are spread over the run
            command.wait_for("tokens/s")
            window = 1.5 * command.wait_for("checkpoint saved")
        time.sleep(chance.uniform(0, window))
        if command.process.poll() is not None:
            sys.exit(f"The run ended by itself, with {command.process.returncode}:\n{command.log.read_text()}")
        if not (victims := command.victims(kind)):
            continue
        folders = list(job.parent.glob("run/checkpoints/*"))
        done.update([kind] + ["during a save"] * any(not (each / "checkpoint.json").exists() for each in folders))
        for victim in [chance.choice(victims)] if kind == "worker" else victims:
            with suppress(psutil.Error):
                victim.kill()
        print(f"killed the {kind}; checkpoints: {sorted(each.name[:11] for each in folders)}", flush=True)
        if kind != "worker":
            command.process.wait()
            command = Command(job)
    if command.process.wait():
        sys.exit(command.log.read_text())
    return done


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--kills", type=int, default=20)
    options.add_argument("--seed", type=int, default=0)
    args = options.parse_args()
    job = job_of("gsm8k", args.data, steps=2 * args.kills + 5, on_cpu=True)
    job["model"] = {"path": "distilbert/distilgpt2", "config": {"n_layer": 2}}
    job["train"]["batch_size"], job["parallel"]["workers"] = 2, 2
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, broken = Path(scratch, "unbroken"), Path(scratch, "broken")
        expected, _ = run_job(job, unbroken)
        broken.mkdir()
        path = broken / "job.yaml"
        path.write_text(json.dumps(job | {"storage": str(broken), "name": "run", "checkpoint": {"every": 1}}))
        done = kill_at_random(path, args.kills, random.Random(args.seed))
        lines = [json.loads(line) for line in (broken / "run/metrics.jsonl").read_text().splitlines()]
        losses = [(x["step"], x["loss"]) for x in lines] == [(x["step"], x["loss"]) for x in expected]
        weights = filecmp.cmp(*(each / "run/model/model.safetensors" for each in (unbroken, broken)), shallow=False)
    print(f"== kills: {dict(done)}; the same losses: {losses}; the same weights, bit for bit: {weights}")
    sys.exit(not (losses and weights))


if __name__ == "__main__":
    main()
