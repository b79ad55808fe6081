"""QLoRA: LoRA on a base whose frozen layers are held in 4 bits.

The adapter is merged into the dequantised base, so the export is the model that was trained and evaluated.
"""

from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from raytrain_app.errors import JobError
from raytrain_app.model.load.base import Base
from raytrain_app.model.transforms.quantization.choice import (
    initial_bytes,
    quantizable_layers,
    quantized_weights,
    scale_dtype_of,
)
from raytrain_app.model.transforms.quantization.nf4 import BLOCK, Nf4Linear, as_quantized
from raytrain_app.model.transforms.tuning.lora import Lora, base_name


class QLora(Lora):
    def check(self, model: PreTrainedModel) -> None:
        if not self.layers_in_4_bits(model):
            raise JobError(
                "model.quantize: only plain nn.Linear layers can be quantised, and none is frozen; use null."
            )
        super().check(model)

    def layers_in_4_bits(self, model: PreTrainedModel) -> dict[str, nn.Module]:
        return quantizable_layers(model, self.source, self.settings, self._trained_whole(model))

    def initial_value(self, base: Base, name: str, parameter: Tensor, rows: slice) -> Tensor:
        if parameter.dtype != torch.uint8:
            return super().initial_value(base, name, parameter, rows)
        layer = base.model.get_submodule(name.rpartition(".")[0])
        return initial_bytes(layer, base_name(name), base.weights, rows)

    def _frozen_weights(self, base: Base) -> Callable[[str], Tensor]:
        quantized = quantized_weights(self.layers_in_4_bits(base.model))
        rounded = partial(as_quantized, scale_dtype=self._scale_dtype)

        def read(name: str) -> Tensor:
            weight = base.weights.read(name)
            if name not in quantized:
                return weight
            if isinstance(quantized[name], Conv1D):
                return rounded(weight.T).T
            if weight.ndim == 3:
                return torch.stack([rounded(matrix) for matrix in weight])
            return rounded(weight)

        return read

    def _frozen_rows(self, layer: nn.Module, read: Callable[[slice], Tensor], start: int, stop: int) -> Tensor:
        if not isinstance(layer, Nf4Linear) or start >= stop:
            return read(slice(start, stop))
        first = start - start % BLOCK  # every BLOCK-th row begins with a new block
        rounded = as_quantized(read(slice(first, stop + BLOCK)), self._scale_dtype)
        return rounded[start - first : stop - first]

    @cached_property
    def _scale_dtype(self) -> torch.dtype:
        return scale_dtype_of(self.source)
