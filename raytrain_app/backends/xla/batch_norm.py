"""Batch normalisation in plain operations. The compiler sums them over the devices, which hold the batch's rows."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raytrain_app.model.transforms.batch_norm import affine_of, batch_norm_layers, update_running_statistics


class TracedStatistics:
    def __init__(self, model: nn.Module, uses_batch: bool) -> None:
        self.is_real = torch.ones(0)  # [rows]: 1 for an example, and 0 for a row that only pads the batch
        self._uses_batch = uses_batch
        self._measured: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        for layer in batch_norm_layers(model).values():
            layer.forward = partial(self._forward, layer)

    def commit(self) -> None:
        """Adds the step's statistics to the running ones."""
        while self._measured:
            layer, statistics = self._measured.popitem()
            update_running_statistics(layer, *statistics)

    def _forward(self, layer: Any, inputs: Tensor) -> Tensor:
        def along(vector: Tensor, dim: int) -> Tensor:
            return vector.view(*[1] * dim, -1, *[1] * (inputs.ndim - 1 - dim))

        values = inputs.float()
        mean, variance = layer.running_mean, layer.running_var
        if self._uses_batch and layer.training:
            dims = [0, *range(2, inputs.ndim)]
            is_real = along(self.is_real, 0)
            count = self.is_real.sum() * inputs.shape[2:].numel()
            mean = (values * is_real).sum(dims) / count
            variance = ((values - along(mean, 1)).square() * is_real).sum(dims) / count
            self._measured[layer] = mean.detach(), variance.detach() * count / (count - 1).clamp(min=1)
        weight, bias = affine_of(layer)
        scale = weight * (variance + layer.eps).rsqrt()
        return ((values - along(mean, 1)) * along(scale, 1) + along(bias, 1)).to(inputs.dtype)
