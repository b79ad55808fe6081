"""What a background save of SmolLM2-135M's full state costs the steps, against the blocking save at the run's end.

One worker in this process. Every step has the same 16 rows, so any difference between steps is the save's doing.
"""

import os
import statistics
import sys
import tempfile
import time
from itertools import islice, pairwise
from pathlib import Path

import torch
import torch.distributed as dist
from cases import job_of
from common import parser

from raytrain_app import load_job
from raytrain_app.backends.tasks import run_training
from raytrain_app.planning.allocator import CPU_WORKER_ENVIRONMENT
from raytrain_app.planning.choices import usable_cores
from raytrain_app.prepare.run import prepare_run
from raytrain_app.reporting.events import Saved, StepDone
from raytrain_app.run.folder import RunFolder

EVERY, STEPS = 3, 11  # two steps between saves are left undisturbed


class Clock:
    device, node, cores = torch.device("cpu"), "here", usable_cores()

    def __init__(self) -> None:
        self.steps: list[tuple[float, float]] = []  # when each ended, and how long it took
        self.saved_at = 0.0

    def report(self, event: object) -> None:
        if isinstance(event, StepDone):
            self.steps.append((time.perf_counter(), event.metrics["seconds"]))
        elif isinstance(event, Saved):
            self.saved_at = time.perf_counter()

    def stop_requested(self) -> None:
        pass

    def register(self, *_: object) -> None:
        pass


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--storage", required=True, help="such as a MinIO server's s3:// URI")
    args = options.parse_args()
    if not CPU_WORKER_ENVIRONMENT.items() <= os.environ.items():  # allocate as a worker does
        os.execve(sys.executable, sys.orig_argv, os.environ | CPU_WORKER_ENVIRONMENT)
    with tempfile.TemporaryDirectory() as scratch, (args.data / "gsm8k/train.jsonl").open() as source:
        (rows := Path(scratch, "rows.jsonl")).write_text("".join(islice(source, 16)))
        settings = [f"data.train={rows}", f"storage={args.storage}", "name=saving", f"checkpoint.every={EVERY}"]
        job = load_job(job_of("gsm8k", args.data, STEPS, on_cpu=True), settings)
        dist.init_process_group("gloo", Path(scratch, "store").as_uri(), rank=0, world_size=1)
        spec, clock = prepare_run(job, RunFolder.of(job), print, fresh=True), Clock()
        with spec.folder.claim(spec.job, spec.record, fresh=True):
            run_training(spec, clock)

    gaps = [(later - earlier, seconds) for (earlier, _), (later, seconds) in pairwise(clock.steps)]
    after_saves = gaps[EVERY - 1 :: EVERY]
    usual = statistics.median(gap for gap, _ in gaps if (gap, _) not in after_saves)
    blocking = clock.saved_at - clock.steps[-1][0]
    print(f"== a blocking save takes {blocking:.2f} s, and a step {usual:.2f} s")
    for gap, seconds in after_saves:
        stall, lost = gap - seconds, gap - usual
        print(f"== stall {stall:.2f} s ({stall / blocking:.0%}); all told {lost:.2f} s ({lost / blocking:.0%})")


if __name__ == "__main__":
    main()
