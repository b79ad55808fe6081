"""What the benchmarks share: their --data option, and running a job as a user would."""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    data = os.environ.get("RAYTRAIN_DATA")
    parser.add_argument(
        "--data", type=Path, default=data, required=not data, help="see docs/performance.md; default: $RAYTRAIN_DATA"
    )
    return parser


def run_job(job: dict, folder: Path, *overrides: str) -> tuple[list[dict], dict]:
    """The lines of metrics.jsonl, and the final metrics."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "job.yaml").write_text(json.dumps({**job, "storage": str(folder), "name": "run"}))
    command = [*_launcher(folder / "job.yaml", overrides), "-m", "raytrain_app", "train", folder / "job.yaml"]
    result = json.loads(subprocess.run([*command, *overrides], check=True, stdout=subprocess.PIPE).stdout)
    lines = Path(result["folder"], "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines], result["metrics"]


def _launcher(job: Path, overrides: tuple[str, ...]) -> list[str]:
    if find_spec("ray"):
        return [sys.executable]
    from raytrain_app import load_job

    return torchrun(load_job(job, overrides).parallel.workers)


def torchrun(workers: int) -> list[str]:
    """On loopback, since a host without a network may not know its own name."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    return [sys.executable, "-m", "torch.distributed.run", *meeting, f"--nproc-per-node={workers}"]


@dataclass(frozen=True)
class Timed:
    """A run, step by step."""

    tokens: list[int]
    seconds: list[float]
    losses: list[float]
    peak_memory: int  # of the worst worker
    mfu: float | None = None
    eval_loss: float | None = None

    @classmethod
    def of(cls, lines: list[dict]) -> "Timed":
        """From the lines of metrics.jsonl."""
        tokens, seconds, losses = ([line[key] for line in lines] for key in ("tokens", "seconds", "loss"))
        mfu = sum(line["mfu"] * line["seconds"] for line in lines[1:]) / sum(seconds[1:])
        return cls(tokens, seconds, losses, lines[-1]["peak_memory_bytes"], mfu, lines[-1].get("eval_loss"))

    @property
    def speed(self) -> float:
        return sum(self.tokens[1:]) / sum(self.seconds[1:])

    def __str__(self) -> str:
        share = f", {self.mfu:.0%} of the matmul peak" if self.mfu else ""
        return f"{self.speed:.1f} tokens/s, {self.peak_memory >> 20:,} MiB{share}"


def timed_job(job: dict, *overrides: str) -> Timed:
    with tempfile.TemporaryDirectory() as folder:
        return Timed.of(run_job(job, Path(folder), *overrides)[0])
