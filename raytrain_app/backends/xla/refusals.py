"""What the XLA back end refuses: settings, models, libraries and numbers of workers. It needs no `torch_xla`."""

import os
from importlib import metadata
from typing import TYPE_CHECKING

from raytrain_app.config.schema.job import Job
from raytrain_app.config.schema.train import optimizer_settings
from raytrain_app.config.support import Combination
from raytrain_app.errors import JobError

if TYPE_CHECKING:
    from raytrain_app.model.load.source import ModelSource
    from raytrain_app.planning.estimates.footprint import Footprint

RELEASE = "2.9"
INSTALL = "in an environment of its own, run pip install '.[xla]' from raytrain's source."


def check_job(job: Job) -> None:
    """Refuses the settings that this back end can't run on any machine."""
    parallel = job.parallel
    optimizer = optimizer_settings(job.train.optimizer).kind
    Combination(job.objective_settings.kind, device="xla").require()
    if parallel.context > 1:
        raise JobError("parallel.context: xla has no context parallelism; use 1.")
    if parallel.experts > 1:
        raise JobError("parallel.experts: xla does not train mixtures of experts; use 1, or cuda.")
    if isinstance(parallel.workers, list):
        raise JobError("parallel.workers: a slice can't grow or shrink; give its number of hosts.")
    if parallel.offload:
        raise JobError("parallel.offload: xla keeps all state on its devices; use false.")
    if optimizer != "adamw":
        raise JobError("train.optimizer: xla has only its own, traced AdamW; use adamw.")
    if job.model.quantize:
        raise JobError("model.quantize: bitsandbytes has no 4-bit kernels for xla; use null, or cuda.")
    if job.train.precision == "fp16":
        raise JobError("train.precision: xla has no fp16; use bf16 or fp32.")


def check_versions() -> None:
    """Refuses the installed libraries, without loading `torch_xla`."""
    import torch  # a manifest is made without torch

    # With another release of torch, importing `torch_xla` fails on a missing symbol, or crashes.
    installed = next((found.version for found in metadata.distributions(name="torch_xla")), None)
    versions = (installed, torch.__version__)
    if not all(version and version.startswith(f"{RELEASE}.") for version in versions):
        raise JobError(
            f"parallel.device: xla needs torch and torch_xla {RELEASE}, but here are torch {torch.__version__} and "
            f"{f'torch_xla {installed}' if installed else 'no torch_xla'}; {INSTALL}"
        )


def check_model(source: "ModelSource") -> None:
    """Refuses a model whose batches can't be given fixed shapes."""
    from raytrain_app.model.transforms.experts import has_experts  # it imports torch

    if has_experts(source.config()):
        raise JobError(
            "parallel.device: a mixture of experts has other shapes in every batch, and xla would compile each; "
            "use cuda or cpu."
        )
    kind = source.kind
    if kind.head == "classes" and kind.reads_tokens and source.vocabulary(None).pad_id is None:
        raise JobError("model.config.pad_token_id: xla pads a classifier's texts; set it to the end token's id.")


def check_planned_model(model: "Footprint") -> None:
    if model.expert_count:
        raise JobError("parallel.device: xla does not train mixtures of experts; plan for a GPU.")


def check_hosts(workers: int) -> None:
    """Refuses a run that does not have one worker on each host of its slice."""
    names = os.environ.get("TPU_WORKER_HOSTNAMES")
    if not names:
        return
    hosts = len(names.split(","))
    if hosts != workers:
        raise JobError(
            f"parallel.workers: xla needs a worker on each host, and TPU_WORKER_HOSTNAMES has {hosts}, not {workers}; "
            f"use {hosts}, or under torchrun --nnodes {hosts} --nproc-per-node 1."
        )
