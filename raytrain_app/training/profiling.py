"""A trace of the steps that `profile` names, on the first worker."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile

from raytrain_app.job.errors import RaytrainError, first_line
from raytrain_app.job.schema import profiled_steps
from raytrain_app.reporting.events import Notice
from raytrain_app.training.worker import Worker

_SHOWN = 10


@contextmanager
def profiling(worker: Worker, step: int) -> Iterator[None]:
    if not (worker.is_first and step in profiled_steps(worker.job)):
        yield
        return
    on_cuda = worker.mesh.device.type == "cuda"
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_cuda], acc_events=True) as profiler:
        yield
    target = worker.work.folder.profiles / f"step-{step}.json.gz"
    try:
        with tempfile.TemporaryDirectory() as scratch:
            profiler.export_chrome_trace(str(trace := Path(scratch, target.name)))
            target.upload(trace)
    except (OSError, RuntimeError, RaytrainError) as error:
        worker.report(Notice(f"Warning: can't write {target} ({first_line(error)})."))
    else:
        worker.report(Notice("\n".join([f"Step {step} is traced in {target}", *_top_costs(profiler, on_cuda)])))


def _top_costs(profiler: Any, on_cuda: bool) -> Iterator[str]:
    costs = [
        (each.self_device_time_total if on_cuda else each.self_cpu_time_total, each.count, each.key)
        for each in profiler.key_averages()
        if not on_cuda or (each.device_type.name == "CUDA" and not each.is_user_annotation)  # kernels, each once
    ]
    total = sum(microseconds for microseconds, _, _ in costs) or 1
    for microseconds, calls, name in sorted(costs, reverse=True)[:_SHOWN]:
        yield f"  {microseconds / total:6.1%} {microseconds / 1000:10.1f} ms {calls:7,} x  {name[:70]}"
