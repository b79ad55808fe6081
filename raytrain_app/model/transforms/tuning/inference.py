"""Loads a model that only predicts or evaluates: frozen, in the compute precision, and so without fp32 masters."""

from dataclasses import dataclass, field

import torch
from torch import nn
from transformers import PreTrainedModel

from raytrain_app.model.load.base import Base
from raytrain_app.model.transforms.tuning.method import ReadTensor, TunedWeights, TuningMethod


@dataclass
class ForInference:
    """Builds the model as `method` does, with any adapter, and then freezes all of it."""

    method: TuningMethod
    default_learning_rate: float = 0.0
    _tunable: set[str] = field(default_factory=set)

    def check(self, model: PreTrainedModel) -> None:
        self.method.check(model)

    def layers_in_4_bits(self, model: PreTrainedModel) -> dict[str, nn.Module]:
        return self.method.layers_in_4_bits(model)

    def apply(self, model: PreTrainedModel, frozen_dtype: torch.dtype) -> None:
        self.method.apply(model, frozen_dtype)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                self._tunable.add(name)
                parameter.requires_grad = False
                parameter.data = parameter.data.to(frozen_dtype)

    def initial_value(self, base: Base, name: str, parameter: torch.Tensor, rows: slice) -> torch.Tensor:
        if name in self._tunable:  # the method looks for such a parameter in the adapter, and not in the base
            parameter = torch.empty(parameter.shape, device="meta", requires_grad=True)
        return self.method.initial_value(base, name, parameter, rows)

    def tuned_weights(self, base: Base, model: PreTrainedModel, read_trained: ReadTensor) -> TunedWeights:
        raise TypeError("a model that is loaded for inference has no tuned weights")
