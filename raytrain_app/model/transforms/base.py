"""The protocol of a transform, and the model that passes through them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import ClassVar

import torch
from torch import nn
from transformers import PreTrainedModel

from raytrain_app.config.resolved import Execution
from raytrain_app.config.schema.job import Job
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.model.transforms.compiling import Compiler
from raytrain_app.model.transforms.tuning.method import TuningMethod
from raytrain_app.parallel.mesh import Mesh


class Purpose(Flag):
    """What a model is built for."""

    SHARDED = auto()  # to run under FSDP2
    WHOLE = auto()  # to run in one piece, or to be sharded by another back end
    PLAN = auto()  # for a dry run, which measures its memory
    EXPORT = auto()  # to give a checkpoint's tensors their names and shapes
    ANY = SHARDED | WHOLE | PLAN | EXPORT


@dataclass(frozen=True)
class Sharding:
    """What the transforms need only for `Purpose.SHARDED`."""

    execution: Execution
    mesh: Mesh
    packed: bool
    records_routers: bool
    compiler: Compiler | None = None


@dataclass
class Build:
    """A base model on the meta device, and what the transforms have found out or made of it so far."""

    purpose: Purpose
    model: PreTrainedModel
    source: ModelSource
    method: TuningMethod
    dtype: torch.dtype  # that it computes in
    sharding: Sharding | None = None

    layers_in_4_bits: dict[str, nn.Module] = field(default_factory=dict)
    weights_in_4_bits: list[tuple[nn.Module, str]] = field(default_factory=list)  # each layer, and the weight's name
    root: ModelWithLoss | None = None
    units: list[nn.Module] = field(default_factory=list)  # FSDP's, inner ones first
    divided: list[nn.Module] = field(default_factory=list)  # the modules of which each rank holds only a share


class Transform(ABC):
    """One change to a model. A transform has no state, and does nothing if the job does not ask for it."""

    purposes: ClassVar[Purpose] = Purpose.ANY

    def check(self, job: Job, source: ModelSource, model: PreTrainedModel) -> None:  # noqa: B027
        """Raises `JobError` on the driver if the job asks for what this base model does not allow."""

    def notes(self, job: Job, source: ModelSource) -> list[str]:
        """Returns a note wherever the weights take more memory, or fewer of them train, than the user may expect."""
        return []

    @abstractmethod
    def apply(self, build: Build) -> None: ...
