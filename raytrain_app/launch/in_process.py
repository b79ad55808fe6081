"""The launcher that runs a lone local worker in the command's own process."""

import gc
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from raytrain_app.config.environment import environment
from raytrain_app.errors import RaytrainError
from raytrain_app.launch.connection import has_cluster
from raytrain_app.launch.failures import diagnose, giving_up
from raytrain_app.launch.interrupts import StoppedOnRequest, on_interrupt
from raytrain_app.launch.parallel_map import parallel_map
from raytrain_app.launch.plain_host import PlainHost
from raytrain_app.launch.ray.cluster import RayLauncher
from raytrain_app.launch.ray.local.session import loopback_environment
from raytrain_app.launch.request import Request, process_group_backend
from raytrain_app.planning.choices import choose_placement, usable_cores
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.reporting.streams import best_effort, open_log, stdout_to_stderr
from raytrain_app.storage.location import node_cache
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Host

T = TypeVar("T")


class _WorkerFailed(Exception):
    """Carries the worker's exception as Ray Train does, for `diagnose`."""

    def __init__(self, failure: Exception) -> None:
        super().__init__(str(failure))
        self.worker_failures = {0: failure}


@dataclass(frozen=True)
class InProcessLauncher:
    """Leaves several workers, a cluster and XLA to Ray."""

    on_ray: RayLauncher
    trains: bool = False  # so that an interruption has to wait for a save

    parallel_map = staticmethod(parallel_map)

    def once(self, function: Callable[[], T]) -> T:
        return function()

    def run(self, task: Callable[[RunSpec, Host], T], spec: RunSpec, report: Report) -> T:
        parallel = spec.job.parallel
        if has_cluster() or parallel.device == "xla" or dist.is_initialized():  # the caller's group is not ours to use
            return self.on_ray.run(task, spec, report)
        placement = choose_placement(parallel, torch.cuda.device_count(), may_grow=False)
        if placement.workers > 1:
            return self.on_ray.run(task, spec, report)
        log = node_cache() / "logs" / f"worker-{spec.folder.token}.log"
        request = Request(b"", placement, parallel, spec.folder.path, log)
        device = (
            torch.device("cuda", torch.cuda.current_device()) if placement.device == "cuda" else torch.device("cpu")
        )
        if self.trains:
            report(Notice("Training in this process, since a local Ray would take too much of the memory."))
        retry = 0
        while True:
            host = PlainHost(device, socket.gethostname(), usable_cores(), report)
            try:
                return self._attempt(task, spec, host)
            except RaytrainError:
                raise
            except Exception as error:
                _log_traceback(log)
                diagnosis = diagnose(_WorkerFailed(error), 1, request)
            if isinstance(diagnosis, RaytrainError):
                raise diagnosis
            retry = 1 if host.has_saved else retry + 1
            if retry > parallel.retries:
                raise giving_up(diagnosis, request)
            report(Notice(f"{diagnosis.cause}. Retry {retry} of {parallel.retries}."))

    def _attempt(self, task: Callable[[RunSpec, Host], T], spec: RunSpec, host: PlainHost) -> T:
        stop = self.on_ray.stop
        with (
            on_interrupt(host.ask_to_stop, lambda: self.trains and host.is_stepping),
            stop.forwarded_to(host.ask_to_stop),
            _as_a_worker(host.device),
        ):
            result = task(spec, host)
        if host.has_stopped:
            raise StoppedOnRequest if stop.is_made else KeyboardInterrupt
        return result


@contextmanager
def _as_a_worker(device: torch.device) -> Iterator[None]:
    """Makes this process a group of one, and afterwards leaves it as it was, since it may be a notebook's."""
    threads = torch.get_num_threads()
    devices = [device] if device.type == "cuda" else []
    with (
        stdout_to_stderr(),
        redirect_stdout(best_effort(sys.stdout)),  # a closed pipe must not fail a metric or a reward that prints
        environment(loopback_environment()),
        torch.random.fork_rng(devices),
        _freeing_the_model(),
    ):
        dist.init_process_group(process_group_backend(device.type), store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield
        finally:
            dist.destroy_process_group()
            torch.set_num_threads(threads)


@contextmanager
def _freeing_the_model() -> Iterator[None]:
    """Collects the model, which refers to itself. Older objects are left out, as scanning the libraries' is slow."""
    freezes = not gc.get_freeze_count()  # what the caller has frozen stays so
    if freezes:
        gc.freeze()
    try:
        yield
    finally:
        gc.collect()
        if freezes:
            gc.unfreeze()
        with suppress(RuntimeError):  # a GPU that has failed raises again, which would hide the first error
            torch.cuda.empty_cache()


def _log_traceback(log: Path) -> None:
    with open_log(log) as file:
        traceback.print_exc(file=file)
