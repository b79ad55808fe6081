"""The protocol of a tuning method."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch
from torch import nn
from transformers import PreTrainedModel

from raytrain_app.model.load.base import Base

if TYPE_CHECKING:
    from peft import LoraConfig

ReadTensor = Callable[[str, torch.dtype], torch.Tensor]  # returns a whole parameter or buffer, by name


@dataclass(frozen=True)
class Adapter:
    tensors: dict[str, torch.Tensor]  # under the keys of adapter_model.safetensors
    config: "LoraConfig"
    whole: dict[str, str]  # the keys of the weights that were trained whole, each with its name in the base model


@dataclass(frozen=True)
class TunedWeights:
    """What a run exports."""

    read: ReadTensor  # under the base model's names
    is_changed: Callable[[str], bool]  # tells whether training may have changed a weight
    is_collective: bool  # whether every rank of the shard group has to call `read`
    adapter: Adapter | None = None


class TuningMethod(Protocol):
    """Decides which parameters train, how they start and how they are exported."""

    default_learning_rate: float

    def check(self, model: PreTrainedModel) -> None:
        """Raises `JobError` if training can't start from this base model and the job's `init_from`."""

    def layers_in_4_bits(self, model: PreTrainedModel) -> dict[str, nn.Module]:
        """Returns the layers of this base model that are held in 4 bits. Call it before `apply`."""

    def apply(self, model: PreTrainedModel, frozen_dtype: torch.dtype) -> None:
        """Freezes and adds parameters, in a model on the meta device."""

    def initial_value(self, base: Base, name: str, parameter: torch.Tensor, rows: slice) -> torch.Tensor:
        """Returns some rows of a parameter's value before training. They must not depend on the layout."""

    def tuned_weights(self, base: Base, model: PreTrainedModel, read_trained: ReadTensor) -> TunedWeights:
        """Prepares the export of `model`, whose values `read_trained` returns. On workers, it is a collective."""
