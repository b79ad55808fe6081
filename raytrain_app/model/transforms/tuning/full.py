"""Full fine-tuning: every parameter trains, unless `model.freeze` or the model itself freezes it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedModel

from raytrain_app.errors import JobError
from raytrain_app.model.kinds import input_layer, output_layer
from raytrain_app.model.kinds.towers import tower_parameters
from raytrain_app.model.load.base import Base
from raytrain_app.model.patterns import matched
from raytrain_app.model.transforms.tuning.method import ReadTensor, TunedWeights


@dataclass
class FullTuning:
    freeze: Sequence[str]
    adds_tokens: bool
    freezes_tower: bool = False

    default_learning_rate = 2e-5

    def check(self, model: PreTrainedModel) -> None:
        self.apply(model, torch.float32)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise JobError("model.freeze: these patterns freeze every parameter; leave some to train.")
        ends = (input_layer(model), output_layer(model))
        if self.adds_tokens and self.freeze and not all(end.weight.requires_grad for end in ends):
            raise JobError(
                "model.freeze: the embeddings or the head are frozen, so model.add_tokens could not be learned; "
                "leave them out of these patterns."
            )

    def layers_in_4_bits(self, model: PreTrainedModel) -> dict[str, nn.Module]:
        return {}

    def apply(self, model: PreTrainedModel, frozen_dtype: torch.dtype) -> None:
        parameters = dict(model.named_parameters(remove_duplicate=False))
        modules = dict(model.named_modules(remove_duplicate=False))
        names = [*filter(None, modules), *parameters]
        frozen = tower_parameters(model) if self.freezes_tower else set()
        for name in matched("model.freeze", self.freeze, names, "the model has no module or parameter"):
            frozen.update(modules[name].parameters() if name in modules else [parameters[name]])
        for parameter in frozen:
            parameter.requires_grad = False
            parameter.data = parameter.data.to(frozen_dtype)

    def initial_value(self, base: Base, name: str, parameter: torch.Tensor, rows: slice) -> torch.Tensor:
        return base.weights.read(name, rows)

    def tuned_weights(self, base: Base, model: PreTrainedModel, read_trained: ReadTensor) -> TunedWeights:
        parameters = dict(model.named_parameters(remove_duplicate=False))
        frozen = {name for name, parameter in parameters.items() if not parameter.requires_grad}
        trained = parameters.keys() - frozen

        def read(name: str, dtype: torch.dtype) -> torch.Tensor:
            return base.weights.read(name).to(dtype) if name in frozen else read_trained(name, dtype)

        return TunedWeights(read, trained.__contains__, is_collective=True)
