"""The Ray launcher, which runs workers on the caller's Ray, the cluster in RAY_ADDRESS, or a local Ray."""

import logging
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO, TypeVar

import torch

from raytrain_app.launch.acceptance import wanted_layout
from raytrain_app.launch.connection import connected, has_cluster
from raytrain_app.launch.interrupts import StoppedOnRequest, StopRequest, graceful_stop
from raytrain_app.launch.parallel_map import parallel_map
from raytrain_app.launch.ray.local.session import LocalRay
from raytrain_app.launch.request import Request
from raytrain_app.planning.choices import choose_placement
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.reporting.streams import open_log
from raytrain_app.run.folder import RunFolder
from raytrain_app.storage.location import node_cache
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Host

T = TypeVar("T")


@dataclass(frozen=True)
class RayLauncher:
    local_ray: LocalRay
    stop: StopRequest

    parallel_map = staticmethod(parallel_map)

    def once(self, function: Callable[[], T]) -> T:
        return function()

    def run(self, task: Callable[[RunSpec, Host], T], spec: RunSpec, report: Report) -> T:
        parallel = wanted_layout(spec)
        with log_file(spec.folder) as log:

            def make_request(gpus: int, may_grow: bool) -> Request:
                placement = choose_placement(parallel, gpus, may_grow)
                return Request(pickle.dumps((task, spec)), placement, parallel, spec.folder.path, log)

            if has_cluster():
                returned = _on_cluster(make_request, log, report, self.stop)
            else:
                request = make_request(torch.cuda.device_count(), may_grow=False)
                report(Notice(f"Starting a local Ray instance, which logs to {log}"))
                returned = self.local_ray.run(request, report, self.stop)
        if returned is None:
            raise StoppedOnRequest if self.stop.is_made else KeyboardInterrupt
        return pickle.loads(returned)


def _on_cluster(
    make_request: Callable[[int, bool], Request], log: Path, report: Report, stop_request: StopRequest
) -> bytes | None:
    import ray

    from raytrain_app.launch.ray.supervisor import Supervisor

    stop = threading.Event()
    with (
        open_log(log) as file,
        redirect_output(file),
        connected(),
        graceful_stop(stop.set, report) as watching,
        stop_request.forwarded_to(stop.set),
    ):
        gpus = int(ray.cluster_resources().get("GPU", 0))
        request = make_request(gpus, True)
        report(Notice(f"Using the running Ray cluster, which logs to {log}"))
        return Supervisor(request, watching, stop).run()


@contextmanager
def log_file(folder: RunFolder) -> Iterator[Path]:
    """Yields the path of Ray's log. For a run in object storage, that is a local file that is uploaded at the end."""
    if folder.path.is_local:
        yield Path(folder.path / "ray.log")
        return
    log = node_cache() / "logs" / f"{folder.path.name}-{folder.token}.log"
    try:
        yield log
    finally:
        with suppress(OSError):
            (folder.path / "ray.log").upload(log)


@contextmanager
def redirect_output(log: TextIO) -> Iterator[None]:
    """Redirects this process's streams, where Ray prints its workers' output, to `log`. Progress keeps stderr."""
    logger = logging.getLogger("ray")
    handlers = logger.handlers
    with redirect_stdout(log), redirect_stderr(log):
        logger.handlers = [logging.StreamHandler(log)]
        try:
            yield
        finally:
            logger.handlers = handlers
