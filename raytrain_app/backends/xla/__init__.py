"""The back end for TPUs: one worker on each host, in one mesh of PyTorch/XLA's SPMD."""

import os
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import TYPE_CHECKING

from raytrain_app.config.schema.job import Job
from raytrain_app.config.schema.train import optimizer_settings
from raytrain_app.config.support import Combination
from raytrain_app.errors import JobError, first_line

if TYPE_CHECKING:
    from raytrain_app.backends.planning import Planner
    from raytrain_app.planning.devices import Device
    from raytrain_app.training.spec import RunSpec
    from raytrain_app.training.worker import Host, Worker

RELEASE = "2.9"
INSTALL = "in an environment of its own, run pip install '.[xla]' from raytrain's source."


def check(job: Job) -> None:
    """Refuses what this back end can't do, on any machine."""
    parallel, optimizer = job.parallel, optimizer_settings(job.train.optimizer).kind
    Combination(job.objective_settings.kind, device="xla").require()
    for is_refused, reason in (
        (parallel.context > 1, "parallel.context: xla has no context parallelism; use 1."),
        (parallel.experts > 1, "parallel.experts: xla does not train mixtures of experts; use 1, or cuda."),
        (
            isinstance(parallel.workers, list),
            "parallel.workers: a slice can't grow or shrink; give its number of hosts.",
        ),
        (parallel.offload, "parallel.offload: xla keeps all state on its devices; use false."),
        (optimizer != "adamw", "train.optimizer: xla has only its own, traced AdamW; use adamw."),
        (job.model.quantize, "model.quantize: bitsandbytes has no 4-bit kernels for xla; use null, or cuda."),
        (job.train.precision == "fp16", "train.precision: xla has no fp16; use bf16 or fp32."),
    ):
        if is_refused:
            raise JobError(reason)


def check_libraries() -> None:
    """Refuses the installed libraries, without loading `torch_xla`."""
    import torch  # a manifest is made without it

    # With another release of torch, importing `torch_xla` fails on a missing symbol, or crashes.
    installed = next((found.version for found in metadata.distributions(name="torch_xla")), None)
    if not all(version and version.startswith(f"{RELEASE}.") for version in (installed, torch.__version__)):
        raise JobError(
            f"parallel.device: xla needs torch and torch_xla {RELEASE}, but here are torch {torch.__version__} and "
            f"{f'torch_xla {installed}' if installed else 'no torch_xla'}; {INSTALL}"
        )


def accelerators(device: str, nodes: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Asks for all of a host's chips, since Ray hides the chips that a worker has not taken."""
    chips = max((node.get("TPU", 0) for node in nodes), default=0)
    return {"TPU": chips} if chips and os.environ.get("PJRT_DEVICE", "TPU").startswith("TPU") else {}


def environment(device: str) -> dict[str, str]:
    return {name: os.environ[name] for name in ("PJRT_DEVICE", "CPU_NUM_DEVICES") if name in os.environ}


def start(spec: "RunSpec", host: "Host") -> "Worker":
    import torch.distributed as dist

    from raytrain_app.model.transforms.experts import has_experts  # this module is imported before either is needed

    check(spec.job)  # with the precision that an earlier attempt chose
    check_libraries()  # of this node
    if has_experts(spec.source.config()):
        raise JobError(
            "parallel.device: a mixture of experts has other shapes in every batch, and xla would compile each; "
            "use cuda or cpu."
        )
    kind = spec.source.kind
    if kind.head == "classes" and kind.reads_tokens and spec.source.vocabulary(None).pad_id is None:
        raise JobError("model.config.pad_token_id: xla pads a classifier's texts; set it to the end token's id.")
    # This is checked before the runtime starts, since on some hosts of a slice it would wait for the others.
    names, workers = os.environ.get("TPU_WORKER_HOSTNAMES"), dist.get_world_size()
    if names and (hosts := len(names.split(","))) != workers:
        raise JobError(
            f"parallel.workers: xla needs a worker on each host, and TPU_WORKER_HOSTNAMES has {hosts}, not {workers}; "
            f"use {hosts}, or under torchrun --nnodes {hosts} --nproc-per-node 1."
        )
    try:
        import torch_xla  # noqa: F401
    except ImportError as error:
        raise JobError(f"parallel.device: torch_xla can't be loaded ({first_line(error)}); {INSTALL}") from None
    from raytrain_app.backends.xla.starting import start_worker

    return start_worker(spec, host)


def planner(job: Job, device: "Device | None") -> "Planner":
    from raytrain_app.backends.xla.planning import TpuPlanner

    return TpuPlanner(job, device)
