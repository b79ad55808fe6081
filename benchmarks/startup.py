"""How long the command takes to reach its first step, and whether steps slow with more data or more steps.

For the second, two blocks of the model take the same one row at every step, so that overheads have nowhere to hide.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cases import job_of
from common import parser, timed_job

_STEPS = 30


def seconds_to_first_step(job: dict, storage: str, name: str) -> float:
    """To its beginning. The token cache is in `storage`."""
    (path := Path(storage, f"{name}.yaml")).write_text(json.dumps({**job, "storage": storage}))
    started, command = time.perf_counter(), [sys.executable, "-m", "raytrain_app", "train", path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        if not any(" examples, learning rate " in line for line in process.stderr):  # the last thing said before it
            sys.exit("the run failed")
        seconds = time.perf_counter() - started
        process.terminate()
        process.stderr.read()
    return seconds


def step_seconds(job: dict, data: Path, times: int, *overrides: str) -> list[float]:
    """With `times` as many rows as GSM8K has."""
    rows = (data / "gsm8k/train.jsonl").read_text().splitlines()
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "rows.jsonl")).write_text(f"{rows[0]}\n" * len(rows) * times)
        small = ["model.config={num_hidden_layers: 2}", "train.batch_size=1", "data.shuffle=true"]
        return timed_job(job, *small, f"data.train={path}", *overrides).seconds[1:]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--repeats", type=int, default=3)
    args = options.parse_args()
    job = job_of("gsm8k", args.data, _STEPS)
    with tempfile.TemporaryDirectory() as storage:
        first, *cached = (f"{seconds_to_first_step(job, storage, f'run{n}'):.1f} s" for n in range(1 + args.repeats))
    print(f"to the first step: {', '.join(cached)}; while filling the caches, {first}", flush=True)
    usual, large = step_seconds(job, args.data, 1), step_seconds(job, args.data, 10, f"train.steps={10 * _STEPS}")
    for name, seconds in (
        (f"usual data, first {_STEPS} steps", usual),
        (f"10x data, first {_STEPS} steps", large[:_STEPS]),
        (f"10x data, last {_STEPS} of {10 * _STEPS} steps", large[-_STEPS:]),
    ):
        print(f"{name}: median {1000 * statistics.median(seconds):.0f} ms")


if __name__ == "__main__":
    main()
