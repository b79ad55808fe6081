"""The back end for CPUs and GPUs: FSDP2, with a worker for each device."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from raytrain_app.job.errors import JobError
from raytrain_app.job.schema import Job
from raytrain_app.planning.allocator import CPU_WORKER_ENVIRONMENT

if TYPE_CHECKING:
    from raytrain_app.training.work import Work
    from raytrain_app.training.worker import Host, Worker


def check(job: Job) -> None:
    if torch.__version__ < "2.13":  # it compares as a version
        raise JobError(
            f"parallel.device: {job.parallel.device} needs torch 2.13 or later, and this is {torch.__version__}, "
            "which is only for parallel.device: xla; set that, or run pip install 'torch>=2.13'."
        )


def accelerators(device: str, nodes: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {"GPU": 1} if device == "cuda" else {}


def environment(device: str) -> dict[str, str]:
    return CPU_WORKER_ENVIRONMENT if device == "cpu" else {}


def start(work: "Work", host: "Host") -> "Worker":
    from raytrain_app.training.fsdp.starting import start_worker

    return start_worker(work, host)
