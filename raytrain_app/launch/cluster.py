"""Which Ray the workers run on: the caller's, the one named by RAY_ADDRESS, or a private one."""

import logging
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch

from raytrain_app.launch import private_ray
from raytrain_app.launch.connection import connected, has_cluster
from raytrain_app.launch.request import Request
from raytrain_app.planning.choices import Placement, choose_placement
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.training.work import Work
from raytrain_app.training.worker import Host


def run_on_workers(task: Callable[[Work, Host], Any], work: Work, log: Path, report: Report) -> Any:
    """Runs `task` on every worker, and returns what the first one returned."""

    def request(placement: Placement) -> Request:
        return Request(pickle.dumps((task, work)), placement.workers, placement.device, work.folder.path, log)

    if not has_cluster():
        placement = choose_placement(work.job.parallel, torch.cuda.device_count(), may_grow=False)
        report(Notice(f"Starting a private Ray, which logs to {log}"))
        return pickle.loads(private_ray.run(request(placement), report))

    import ray

    from raytrain_app.launch.ray_train import fit

    with _chatter_in(log), connected():
        gpus = int(ray.cluster_resources().get("GPU", 0))
        placement = choose_placement(work.job.parallel, gpus, may_grow=True)
        report(Notice(f"Using the running Ray cluster, which logs to {log}"))
        if placement.device == "cuda" and placement.workers > gpus:
            report(Notice(f"Waiting for {placement.workers} GPUs; the cluster has {gpus} so far."))
        return pickle.loads(fit(request(placement), report))


@contextmanager
def _chatter_in(log: Path) -> Iterator[None]:
    """Ray prints its workers' output to this process's streams. Progress keeps the real stderr."""
    logger = logging.getLogger("ray")
    handlers = logger.handlers
    with log.open("a", buffering=1, encoding="utf-8") as file, redirect_stdout(file), redirect_stderr(file):
        logger.handlers = [logging.StreamHandler(file)]
        try:
            yield
        finally:
            logger.handlers = handlers
