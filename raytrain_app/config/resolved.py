"""What a `Job` resolves to. The types say which values can no longer be `auto`.

The driver resolves what follows from the model and the data, into a `ResolvedJob`. The back end then resolves what
follows from the hardware, into an `Execution`.
"""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal

from raytrain_app.config.schema.evaluation import EvalSection
from raytrain_app.config.schema.fields import Amount, Count, Text
from raytrain_app.config.schema.job import Job
from raytrain_app.config.schema.model import ModelSection
from raytrain_app.config.schema.outputs import CheckpointSection, ExportSection
from raytrain_app.config.schema.parallel import ParallelSection, Shard, Wrap
from raytrain_app.config.schema.train import TrainSection


class ResolvedModel(ModelSection):
    batch_norm: Literal["frozen", "batch"]


class ResolvedTrain(TrainSection):
    steps: Count
    learning_rate: Amount
    balancing_loss: Amount


class ResolvedCheckpoint(CheckpointSection):
    every: Count | None


class ResolvedEval(EvalSection):
    every: Count | None
    best: Text
    direction: Literal["min", "max"]


class ResolvedExport(ExportSection):
    checkpoint: Literal["last", "best"]


class ResolvedJob(Job):
    """The settings of one run, as its job.yaml records them.

    Read the keys of `Execution` from there, and `model.lora.train_tokens` from the `ModelSource`. Otherwise `auto`
    remains only where it is itself the choice: `export.dtype`, a key for a tower or a length that the model lacks,
    and the keys of generation, which follow the data and the other keys of each later command.
    """

    model: ResolvedModel
    train: ResolvedTrain
    checkpoint: ResolvedCheckpoint
    eval: ResolvedEval
    export: ResolvedExport


# The keys that a back end may tune, with the values that are safe on any hardware.
_UNTUNED = {"micro_tokens": 2048, "recompute": "none", "share_prefixes": False, "compile": False, "reshard": True}


@dataclass(frozen=True)
class Execution:
    """How a run is computed on its hardware. Each field is a key of `parallel` or `train`, and none is `auto`."""

    workers: int
    device: str
    context: int
    shard: Shard
    experts: int
    wrap: Wrap
    reshard: bool | Literal["step"]
    offload: bool
    threads: int
    precision: str
    micro_tokens: int
    recompute: Literal["none", "all"] | int
    share_prefixes: bool
    compile: bool

    @classmethod
    def of(cls, job: Job, *, workers: int, device: str, precision: str, threads: int = 1, **others: Any) -> "Execution":
        """Returns the job's own values, with the given ones in their place. Those in `open_keys` are not tuned yet."""
        values = {**dict(job.parallel), **dict(job.train)}
        values |= {key: _UNTUNED[key] for key in open_keys(job)}
        values |= {"workers": workers, "device": device, "precision": precision, "threads": threads, **others}
        return cls(**{each.name: values[each.name] for each in fields(cls)})

    @property
    def shards_frozen(self) -> bool:
        """Tells whether frozen parameters are sharded. If they would stay gathered all step, a worker keeps them."""
        return self.reshard != "step" or self.offload

    @property
    def trains_in_place(self) -> bool:
        """Tells whether a worker computes with its master weights themselves, as there is nothing to gather or cast."""
        return self.workers == 1 and self.precision == "fp32" and not self.offload

    def by_section(self) -> dict[str, dict[str, Any]]:
        values = asdict(self)
        parallel = {key: values.pop(key) for key in list(values) if key in ParallelSection.model_fields}
        return {"parallel": parallel, "train": values}

    def for_frozen_model(self) -> "Execution":
        """Returns how a teacher or a reference is computed beside the model that trains."""
        return replace(self, wrap="block", reshard=True, compile=False)


def open_keys(job: Job) -> frozenset[str]:
    """Returns the keys of `train` and `parallel` that the job leaves for the back end to tune."""
    values = {**dict(job.parallel), **dict(job.train)}
    return frozenset(key for key in _UNTUNED if values[key] == "auto")
