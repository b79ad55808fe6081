"""The back end for TPUs: one worker on each host, in one mesh of PyTorch/XLA's SPMD."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from raytrain_app.backends.xla import refusals
from raytrain_app.config.schema.job import Job
from raytrain_app.errors import JobError, first_line

if TYPE_CHECKING:
    from raytrain_app.backends.planning import Planner
    from raytrain_app.planning.devices import Device
    from raytrain_app.training.spec import RunSpec
    from raytrain_app.training.worker import Host, Worker

WORKER_IS_ONE_DEVICE = False
EXTRAS: tuple[str, ...] = ("xla",)


def check(job: Job) -> None:
    refusals.check_job(job)


def check_libraries() -> None:
    refusals.check_versions()


def accelerators(device: str, nodes: Sequence[Mapping[str, float]], may_grow: bool = False) -> dict[str, float]:
    """Asks for all of a host's chips, since Ray hides the chips that a worker has not taken.

    While a cluster has no TPU host, as after a preemption, it asks for one chip, and so waits for the slice.
    """
    chips = max([int(may_grow), *(node.get("TPU", 0) for node in nodes)])
    uses_tpus = os.environ.get("PJRT_DEVICE", "TPU").startswith("TPU")
    return {"TPU": chips} if chips and uses_tpus else {}


def environment(device: str) -> dict[str, str]:
    return {name: os.environ[name] for name in ("PJRT_DEVICE", "CPU_NUM_DEVICES") if name in os.environ}


def start(spec: "RunSpec", host: "Host") -> "Worker":
    import torch.distributed as dist

    check(spec.job)  # with the precision that an earlier attempt chose
    check_libraries()  # of this node
    refusals.check_model(spec.source)
    # The hosts are checked before the runtime starts, since on some hosts the runtime would wait for the others.
    refusals.check_hosts(dist.get_world_size())
    try:
        import torch_xla  # noqa: F401
    except ImportError as error:
        raise JobError(
            f"parallel.device: torch_xla can't be loaded ({first_line(error)}); {refusals.INSTALL}"
        ) from None
    from raytrain_app.backends.xla.starting import start_worker

    return start_worker(spec, host)


def planner(job: Job, device: "Device | None") -> "Planner":
    from raytrain_app.backends.xla.planning import TpuPlanner

    return TpuPlanner(job, device)
