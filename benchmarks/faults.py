"""A soak test: one tiny run meets 100 faults at random moments, and has to end bit for bit as an unbroken run does.

Two workers train a random GPT-2 with dropout and save at every step, so many faults land in a save. The run spends
its first half on a disk and is then moved to MinIO. After each fault that ends the command, the same command is run
again. All the while, `predict` and `clean` run in the same storage.

It needs `minio`, and `unshare` for a small disk and a network of its own.
"""

import argparse
import json
import math
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from pyarrow import fs

from raytrain_app.storage.location import Location

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.commands import COMMAND, Marked, free_port
from tests.support.jobs import job_dict, token_rows, write_rows
from tests.support.models import save_model
from tests.support.storage import KEYS, start_minio, uri

HANG_SECONDS = 300
ON_DISK = ["kill a worker", "kill the command", "SIGTERM", "SIGHUP", "closed pipe", "full disk"]
ON_MINIO = [*ON_DISK, "storage outage", "storage outage"]
NOTES = b"These are my own notes.\n"


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"HANG: waited {HANG_SECONDS} s for {what}")
        time.sleep(0.25)


class Command:
    """`raytrain train ... 2>&1 | tee`."""

    def __init__(self, arguments: list[str], log: Path, temporary: Path) -> None:
        self.marked = Marked(TMPDIR=str(temporary), XDG_CACHE_HOME=str(temporary))
        self.process = subprocess.Popen(
            [*COMMAND, "train", *arguments], env=self.marked.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        self._log, self._start = log, log.stat().st_size
        with log.open("ab") as file:
            self.tee = subprocess.Popen(["cat"], stdin=self.process.stdout, stdout=file)
        self.process.stdout.close()

    @property
    def said(self) -> str:
        return self._log.read_bytes()[self._start :].decode()

    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def workers(self) -> list[psutil.Process]:
        found = []
        for process in self.marked.processes():
            with suppress(psutil.Error):
                found += [process] * ("RayTrainWorker" in " ".join(process.cmdline()))
        return found

    def wait(self) -> int:
        wait_for(self.has_ended, "the command to end")
        wait_for(lambda: not self.marked.processes(), "the command's processes to end")
        self.tee.wait()
        return self.process.returncode


class Minio:
    def __init__(self, folder: Path) -> None:
        port = free_port()
        self._server = start_minio(folder, f"127.0.0.1:{port}")
        self.storage = Location.of(uri(port, "runs"))
        wait_for(self._answers, "MinIO")

    def go_away_for(self, seconds: float) -> None:
        env = psutil.Process(self._server.pid).environ()
        self.kill()
        time.sleep(seconds)
        self._server = subprocess.Popen(self._server.args, env=env, stdout=subprocess.DEVNULL)
        wait_for(self._answers, "MinIO")

    def kill(self) -> None:
        self._server.kill()
        self._server.wait()

    def _answers(self) -> bool:
        with suppress(OSError):
            return self.storage.parent.exists()
        return False


class Soak:
    def __init__(self, job: Path, disk: Path, minio: Minio, log: Path, chance: random.Random) -> None:
        self._job, self._disk, self._minio, self._log, self._chance = job, disk, minio, log, chance
        self.storage = Location.of(disk / "runs")
        self.command: Command | None = None
        self.counts: Counter[str] = Counter()
        self.while_starting = 0
        self.problems: list[str] = []
        self._seconds_to_start = 10.0
        self.storage_changes = 0  # odd while the storage is full or away
        self.neighbours: list[Neighbour] = []
        (self.storage / "notes.txt").write_bytes(NOTES)

    @contextmanager
    def breaking_storage(self) -> Iterator[None]:
        self.storage_changes += 1
        yield
        self.storage_changes += 1

    def start(self, every: int = 1) -> Command:
        if self.command is None:
            arguments = [str(self._job), f"storage={self.storage}", f"checkpoint.every={every}"]
            self.command = Command(arguments, self._log, self._disk)
        return self.command

    def expect_exit(self, *codes: int) -> None:
        """Waits for the command to end, and notes whatever is wrong with how it did."""
        command, self.command = self.command, None
        code = command.wait()
        if code not in codes or "Traceback" in command.said:
            self.problem(f"exit {code}, expected {codes} and no traceback: {command.said[-1500:]}")

    def problem(self, text: str) -> None:
        self.problems.append(text)
        print(f"PROBLEM: {text}", flush=True)

    def saved_step(self) -> int:
        """The step of the newest whole checkpoint, or 0 if a folder vanished while it was being listed."""
        with suppress(OSError):
            names = (self.storage / "run/checkpoints").listing(recursive=True)
            return max((int(name.split("-")[1]) for name in names if name.endswith("/checkpoint.json")), default=0)
        return 0

    def wait_for_progress(self) -> None:
        """Waits for a checkpoint that can only have been begun from now on, or for the command's end."""
        step = max(self.saved_step(), self.saved_step())
        wait_for(lambda: self.command.has_ended() or self.saved_step() > step + 1, "a checkpoint")

    def inject(self, kind: str) -> None:
        if kind == "closed pipe" and self.command and self.command.tee.poll() is not None:
            self._stop()  # its pipe is closed already
        is_new, began = self.command is None, time.monotonic()
        is_starting = is_new and kind != "kill a worker" and self._chance.random() < 0.3
        self.start()
        if is_starting:
            time.sleep(self._chance.uniform(0, self._seconds_to_start))
        else:
            self.wait_for_progress()
            if is_new:
                self._seconds_to_start = time.monotonic() - began
            time.sleep(self._chance.uniform(0, 0.5))
        if self.command.has_ended():
            if self.command.process.returncode == 0:
                sys.exit("The run finished before its faults did; give it more --steps.")
            self.problem(f"the command ended by itself: {self.command.said[-1500:]}")
            self.expect_exit(1)
            return self.inject(kind)
        self.counts[kind] += 1
        self.while_starting += is_starting
        if kind == "kill a worker":
            self._chance.choice(self.command.workers()).kill()
        elif kind == "kill the command":
            self.command.process.kill()
            self.expect_exit(-signal.SIGKILL)
        elif kind.startswith("SIG"):
            self._signal(signal.Signals[kind], is_starting)
        elif kind == "closed pipe":
            self.command.tee.kill()
        elif kind == "full disk":
            with self.breaking_storage():
                self._fill_disk()
        else:
            with self.breaking_storage():
                self._minio.go_away_for(self._chance.choice([1, 3, 10, 30]))
            self.wait_for_progress()
            if self.command.has_ended():
                self.expect_exit(1)

    def move_to_minio(self) -> None:
        self._stop()
        filesystem, path = self._minio.storage.opened()
        with ExitStack() as paused:
            for neighbour in self.neighbours:
                paused.enter_context(neighbour.busy)
            fs.copy_files(str(self.storage), path, destination_filesystem=filesystem)
            self.storage = self._minio.storage

    def finish(self) -> None:
        """The last fault kills the command just after its last step, as it saves and exports."""
        self._stop()
        command, steps = self.start(every=100), json.loads(self._job.read_text())["train"]["steps"]
        while not command.has_ended() and f"step {steps}/{steps}" not in command.said:
            self.wait_for_output(command)
        time.sleep(self._chance.uniform(0, 0.3))
        command.process.kill()
        self.counts["kill the command"] += 1
        self.expect_exit(-signal.SIGKILL)
        self.start(every=100)
        self.expect_exit(0)

    def _stop(self) -> None:
        if self.command:
            self.command.process.terminate()
            self.expect_exit(130, -signal.SIGTERM)

    @staticmethod
    def wait_for_output(command: Command) -> None:
        said = command.said
        wait_for(lambda: command.has_ended() or command.said != said, "output")

    def _signal(self, number: signal.Signals, is_starting: bool) -> None:
        self.command.process.send_signal(number)
        self.expect_exit(*([130, -number] if is_starting else [130]))  # Python starts with no handlers
        if not is_starting:
            made, saved = len((self.storage / "run/metrics.jsonl").read_bytes().splitlines()), self.saved_step()
            if saved != made:
                self.problem(f"{number.name} after step {made} left a checkpoint of step {saved}")

    def _fill_disk(self) -> None:
        """The disk holds the run, unless that is in MinIO, and Ray's temporary files and the log."""
        filler = self._disk / "filler"
        with suppress(OSError), filler.open("wb", buffering=0) as file:
            os.posix_fallocate(file.fileno(), 0, max(1, psutil.disk_usage(str(self._disk)).free - (1 << 20)))
            file.seek(0, os.SEEK_END)
            while True:
                file.write(bytes(4096))
        self.wait_for_progress()  # a save may fit where an older checkpoint was deleted
        if self.command.has_ended():
            is_heard = self.command.tee.poll() in (None, 0)
            self.command.wait()
            if is_heard and "No space left on device" not in self.command.said.splitlines()[-1]:
                self.problem(f"a full disk was not named: {self.command.said[-1500:]}")
            self.expect_exit(1)
        filler.unlink()


class Neighbour(threading.Thread):
    """Repeats a command beside the run. It may fail only while the storage is full or away."""

    def __init__(self, run: Soak, arguments: Callable[[], list[str]]) -> None:
        super().__init__(daemon=True)
        self._run, self._arguments = run, arguments
        self.is_over, self.busy = threading.Event(), threading.Lock()
        self.successes = 0

    def run(self) -> None:
        while not self.is_over.wait(5):
            with self.busy:
                arguments, changes = self._arguments(), self._run.storage_changes
                done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, env=one_worker())
            self.successes += done.returncode == 0
            is_excused = changes % 2 or changes != self._run.storage_changes
            if "Traceback" in done.stderr or (done.returncode and not is_excused):
                self._run.problem(f"{arguments[0]} exited with {done.returncode}: {done.stderr[-1500:]}")


def one_worker() -> dict[str, str]:
    """Returns the environment that torchrun gives a lone worker, which saves starting Ray."""
    ranks = dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "TORCHELASTIC_RUN_ID"), "0")
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    return os.environ | ranks | meeting | {"WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}


def start_neighbours(run: Soak, job: Path, folder: Path) -> list[Neighbour]:
    finished = ["train", job, f"storage={run.storage}", "name=finished", "train.steps=1", "eval.max_new_tokens=2"]
    subprocess.run([*COMMAND, *finished], check=True, capture_output=True, env=one_worker())
    rows, output = write_rows(folder / "prompts.jsonl", [{"prompt": "sky?"}]), str(folder / "predicted.jsonl")
    neighbours = [
        Neighbour(run, lambda: ["predict", str(run.storage / "finished"), rows, "--output", output]),
        Neighbour(run, lambda: ["clean", str(run.storage), "--yes"]),
    ]
    for neighbour in neighbours:
        neighbour.start()
    return neighbours


def outcome(run: Location) -> tuple[list[tuple[int, float, float]], bytes]:
    lines = map(json.loads, (run / "metrics.jsonl").read_bytes().splitlines())
    steps = [(line["step"], line["loss"], line["grad_norm"]) for line in lines]
    return steps, (run / "model/model.safetensors").read_bytes()


def write_job(folder: Path, steps: int) -> Path:
    model = save_model(folder / "model", "gpt2", n_layer=1, resid_pdrop=0.1)
    job = job_dict(folder, model, token_rows()) | {"name": "run", "parallel": {"workers": 2, "threads": 1}}
    job["data"]["shuffle"] = True
    job["train"] |= {"steps": steps, "batch_size": 3, "schedule": "cosine"}
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def schedule(kinds: list[str], count: int, chance: random.Random) -> list[str]:
    return chance.sample((kinds * count)[:count], count)


def soak(folder: Path, disk: Path, args: argparse.Namespace) -> bool:
    faults, chance = args.faults, random.Random(args.seed)
    job, log, started = write_job(folder, args.steps), folder / "log", time.monotonic()
    log.touch()
    print(f"The commands print to {log}", flush=True)
    minio = Minio(folder / "minio")
    run = Soak(job, disk, minio, log, chance)
    kinds = schedule(ON_DISK, faults // 2, chance) + schedule(ON_MINIO, faults - 1 - faults // 2, chance)
    try:
        neighbours = run.neighbours = start_neighbours(run, job, folder)
        for number, kind in enumerate(kinds, 1):
            run.inject(kind)
            print(f"{time.monotonic() - started:5.0f} s  fault {number}: {kind}; step {run.saved_step()}", flush=True)
            if number == faults // 2:
                run.move_to_minio()
            if time.monotonic() - started > 60 * args.minutes:
                break
        run.finish()
        for neighbour in neighbours:
            neighbour.is_over.set()
            neighbour.join()
        subprocess.run([*COMMAND, "train", job], check=True, capture_output=True)
        (steps, weights), expected = outcome(run.storage / "run"), outcome(Location.of(folder / "runs/run"))
        notes = [(place / "notes.txt").read_bytes() for place in (Location.of(disk / "runs"), run.storage)]
    finally:
        if run.command:
            run.command.marked.kill()
        minio.kill()
    checks = {
        "the same losses and gradient norms": steps == expected[0],
        "the same weights, bit for bit": weights == expected[1],
        "the user's file is untouched": notes == [NOTES, NOTES],
        "predict and clean ran beside it": all(neighbour.successes for neighbour in neighbours),
        "every command ended as it should": not run.problems,
    }
    print(f"== {run.counts.total()} faults in {len(steps)} steps and {time.monotonic() - started:.0f} s")
    print(f"== {dict(run.counts)}; {run.while_starting} of them while the command was starting")
    print(f"== beside it, {neighbours[0].successes} predictions and {neighbours[1].successes} cleanings succeeded")
    print("== " + "; ".join(f"{name}: {holds}" for name, holds in checks.items()))
    return all(checks.values())


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--faults", type=int, default=100)
    options.add_argument("--steps", type=int, default=2000)
    options.add_argument("--minutes", type=float, default=math.inf, help="after these, the next fault is the last")
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--disk", type=Path, help=argparse.SUPPRESS)  # set once inside the namespaces
    args = options.parse_args()
    if not args.disk:
        script = 'ip link set lo up && mount -t tmpfs -o size=128m none "$0" && exec "$@" --disk "$0"'
        isolated = ["unshare", "--mount", "--net", "--map-root-user", "sh", "-c", script]
        with tempfile.TemporaryDirectory(dir="/tmp") as disk:
            sys.exit(subprocess.run([*isolated, disk, sys.executable, *sys.argv]).returncode)
    os.environ.update(KEYS, AWS_EC2_METADATA_DISABLED="true", HF_HUB_OFFLINE="1")
    os.environ.pop("RAY_ADDRESS", None)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the commands would ignore it
    folder = Path(tempfile.mkdtemp())
    if not soak(folder, args.disk, args):
        sys.exit(f"The log is kept in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
