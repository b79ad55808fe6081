"""The choice of launcher: Ray Train, torchrun if torchrun started this process, or this process alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

from raytrain_app.config.schema.parallel import ParallelSection
from raytrain_app.launch import torchrun
from raytrain_app.launch.connection import torchrun_rank
from raytrain_app.launch.in_process import InProcessLauncher
from raytrain_app.launch.interrupts import StopRequest
from raytrain_app.launch.ray.cluster import RayLauncher
from raytrain_app.launch.ray.local.session import LocalRay
from raytrain_app.reporting.events import Report
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Host

T = TypeVar("T")
Item = TypeVar("Item")


class Launcher(Protocol):
    """Runs a command's steps in the right processes: on the driver alone, or on every worker."""

    def once(self, function: Callable[[], T]) -> T:
        """Calls `function` in one process only. Every process of the command gets its result or its exception."""

    def parallel_map(self, function: Callable[[Item], T], items: Iterator[Item]) -> Iterator[T]:
        """Maps `function` over `items` in parallel. Call this inside `once`."""

    def run(self, task: Callable[[RunSpec, Host], T], spec: RunSpec, report: Report) -> T:
        """Runs `task` on every worker, and returns its result. If stopped, raises KeyboardInterrupt."""


@contextmanager
def launcher_for(
    parallel: ParallelSection,
    local_ray: LocalRay,
    stop: StopRequest | None = None,
    trains: bool = True,
    in_process: bool = False,
) -> Iterator[Launcher]:
    """With `in_process`, a lone local worker runs in this process."""
    if torchrun_rank() is None:
        on_ray = RayLauncher(local_ray, stop or StopRequest())
        yield InProcessLauncher(on_ray, trains) if in_process else on_ray
    else:
        with torchrun.joined(parallel, stop) as launcher:
            yield launcher
