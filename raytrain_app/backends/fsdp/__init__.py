"""The back end for CPUs and GPUs: FSDP2, with a worker for each device."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from raytrain_app.config.schema.job import Job
from raytrain_app.planning.allocator import CPU_WORKER_ENVIRONMENT

if TYPE_CHECKING:
    from raytrain_app.backends.planning import Planner
    from raytrain_app.planning.devices import Device
    from raytrain_app.training.spec import RunSpec
    from raytrain_app.training.worker import Host, Worker

WORKER_IS_ONE_DEVICE = True
EXTRAS: tuple[str, ...] = ()


def check(job: Job) -> None:
    """Refuses nothing: every setting works."""


def check_libraries() -> None:
    """Refuses nothing: every torch that raytrain installs with will do."""


def accelerators(device: str, nodes: Sequence[Mapping[str, float]], may_grow: bool = False) -> dict[str, float]:
    return {"GPU": 1} if device == "cuda" else {}


def environment(device: str) -> dict[str, str]:
    if device == "cpu":
        return CPU_WORKER_ENVIRONMENT
    return {name: value for name, value in os.environ.items() if name.startswith("NCCL_DEBUG")}


def start(spec: "RunSpec", host: "Host") -> "Worker":
    from raytrain_app.backends.fsdp.starting import start_worker

    return start_worker(spec, host)


def planner(job: Job, device: "Device | None") -> "Planner":
    from raytrain_app.backends.fsdp.planning import FsdpPlanner

    return FsdpPlanner(job, device)
