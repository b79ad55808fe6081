"""The torchrun launcher, which needs no Ray. Restarting after a failure is left to whatever started torchrun.

Rank 0 does the driver's work, so there is one way to prepare a run. The other ranks wait on a gloo group with no
practical timeout.
"""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from raytrain_app.config.schema.parallel import ParallelSection
from raytrain_app.errors import JobError, RunError, counted, first_line
from raytrain_app.launch.failures import out_of_memory
from raytrain_app.launch.interrupts import StoppedOnRequest, StopRequest, on_interrupt
from raytrain_app.launch.parallel_map import local_parallel_map
from raytrain_app.launch.plain_host import PlainHost
from raytrain_app.launch.pod import endings
from raytrain_app.launch.request import START_SECONDS, process_group_backend
from raytrain_app.parallel.mesh import all_gather_objects, on_rank_zero
from raytrain_app.parallel.network import choose_gloo_interface
from raytrain_app.planning.choices import usable_cores
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.reporting.streams import stdout_to_stderr
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Host

T = TypeVar("T")

# The other ranks wait while rank 0 tokenises or uploads. If rank 0 dies, its connections close and they stop.
_LONG_TIMEOUT = timedelta(days=7)


@dataclass
class TorchrunLauncher:
    device: torch.device
    wait_group: dist.ProcessGroup  # a gloo group of all ranks, with `_LONG_TIMEOUT`
    stop: StopRequest
    has_stopped: bool = False  # the same on every rank

    parallel_map = staticmethod(local_parallel_map)

    def once(self, function: Callable[[], T]) -> T:
        return on_rank_zero(function, self.wait_group)

    def run(self, task: Callable[[RunSpec, Host], T], spec: RunSpec, report: Report) -> T:
        requested = spec.job.parallel.workers
        workers = dist.get_world_size()
        if dist.get_rank() == 0 and isinstance(requested, int) and requested != workers:
            started = counted(workers, "worker")
            report(Notice(f"parallel.workers: torchrun started {started}, not {requested}; using those."))
        node = f"{socket.gethostname()} ({os.environ['GROUP_RANK']})"
        host = PlainHost(self.device, node, usable_cores(), report)
        with (
            on_interrupt(host.ask_to_stop, lambda: host.is_stepping),
            self.stop.forwarded_to(host.ask_to_stop),
            stdout_to_stderr(),
        ):
            result = task(spec, host)
            # No rank exits before rank 0 has written everything, since torchrun would then end the rest.
            outcomes = all_gather_objects((host.has_stopped, self.stop.is_made), self.wait_group)
            self.has_stopped, was_asked = outcomes[0]
        if not self.has_stopped:
            return result
        # Every node raises, or a node that got no signal would appear to have finished.
        if was_asked:
            raise StoppedOnRequest
        endings.record(endings.Ending.INTERRUPTED)
        raise KeyboardInterrupt

    def leave_together(self) -> None:
        """After a stop, waits for rank 0 to write the run's status, since the first exit may end all the ranks."""
        if self.has_stopped:
            with suppress(RuntimeError):  # a rank has gone already
                dist.barrier(self.wait_group)


@contextmanager
def joined(parallel: ParallelSection, stop: StopRequest | None = None) -> Iterator[TorchrunLauncher]:
    """Joins torchrun's process group, and turns lost connections and lack of memory into raytrain's errors."""
    rank = int(os.environ["RANK"])
    workers = int(os.environ["WORLD_SIZE"])
    if not isinstance(parallel.workers, list):
        problem = parallel.layout_problem(workers)
        if problem:
            raise JobError(problem.replace("parallel.workers", "torchrun's --nproc-per-node"))
    device = _device(parallel)
    if workers > int(os.environ["LOCAL_WORLD_SIZE"]):
        choose_gloo_interface(os.environ["MASTER_ADDR"])
    try:
        with stdout_to_stderr():
            if not dist.is_initialized():  # the group outlives this call: torchrun's store allows only one rendezvous
                timeout = timedelta(seconds=parallel.timeout + START_SECONDS)
                device_id = device if device.type == "cuda" else None
                dist.init_process_group(process_group_backend(device.type), timeout=timeout, device_id=device_id)
            wait_group = dist.new_group(backend="gloo", timeout=_LONG_TIMEOUT)
        launcher = TorchrunLauncher(device, wait_group, stop or StopRequest())
        try:
            yield launcher
        finally:
            launcher.leave_together()
    except (RuntimeError, MemoryError) as error:
        oom_error = out_of_memory(rank, error)
        if oom_error:
            raise oom_error from None
        if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
            raise RunError(
                f"Worker {rank} lost the others: one failed, was killed, or stalled for {parallel.timeout:g} s "
                f"(parallel.timeout). The same command continues from the last checkpoint. ({first_line(error)})"
            ) from None
        raise


def _device(parallel: ParallelSection) -> torch.device:
    gpus = torch.cuda.device_count()
    local_workers = int(os.environ["LOCAL_WORLD_SIZE"])
    if not (parallel.device == "cuda" or (parallel.device == "auto" and gpus)):
        return torch.device("cpu")
    if local_workers > gpus:
        raise JobError(
            f"parallel.device: torchrun started {counted(local_workers, 'worker')} on {socket.gethostname()}, "
            f"which has {counted(gpus, 'GPU')}; lower --nproc-per-node, or set parallel.device: cpu."
        )
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    return device
