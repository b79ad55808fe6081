"""Batch normalisation whose result does not depend on the layout.

With `frozen`, a layer uses the checkpoint's statistics. With `batch`, it uses those of the whole step on all workers.

torch's `SyncBatchNorm` runs only on GPUs, and would update its statistics again in recomputation and in a skipped step.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def batch_norm_layers(model: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, _LAYERS)}


def running_statistics(model: nn.Module) -> dict[str, Tensor]:
    """Returns the buffers of all batch normalisation layers, by name."""
    layers = batch_norm_layers(model).items()
    return {f"{name}.{kind}": getattr(layer, kind) for name, layer in layers for kind in _STATISTICS}


def freeze_statistics(model: nn.Module) -> None:
    for layer in batch_norm_layers(model).values():
        layer.forward = partial(with_running_statistics, layer)


def with_running_statistics(layer: Any, inputs: Tensor) -> Tensor:
    mean, variance = layer.running_mean.float(), layer.running_var.float()
    return F.batch_norm(inputs, mean, variance, *affine_of(layer), training=False, eps=layer.eps)


def affine_of(layer: Any) -> tuple[Tensor, Tensor]:
    """Returns the layer's gain and bias in fp32, which is the dtype of its statistics at any precision."""
    if layer.weight is None:
        return torch.ones_like(layer.running_mean), torch.zeros_like(layer.running_mean)
    return layer.weight.float(), layer.bias.float()


@torch.no_grad()
def update_running_statistics(layer: Any, mean: Tensor, unbiased_variance: Tensor) -> None:
    layer.num_batches_tracked += 1
    share = 1 / layer.num_batches_tracked if layer.momentum is None else layer.momentum
    layer.running_mean += share * (mean - layer.running_mean)
    layer.running_var += share * (unbiased_variance - layer.running_var)


class StepStatistics:
    """Makes a model's layers normalise over all workers' examples, of which each worker has one micro-batch.

    The running statistics change only in `commit`, so neither recomputation nor a skipped step affects them.
    """

    def __init__(self, model: nn.Module, waiting: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        self.has_examples = True  # false while this rank runs a stand-in, which must not count
        self._waiting = waiting
        self._measured: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        for layer in batch_norm_layers(model).values():
            layer.forward = partial(self._forward, layer)

    def commit(self) -> None:
        while self._measured:
            layer, statistics = self._measured.popitem()
            update_running_statistics(layer, *statistics)

    def summed(self, local: Tensor) -> Tensor:
        """Sums a tensor over the workers that have examples."""
        total = local * self.has_examples
        with self._waiting():
            dist.all_reduce(total)
        return total

    def _forward(self, layer: Any, inputs: Tensor) -> Tensor:
        if not layer.training:
            return with_running_statistics(layer, inputs)
        values = inputs.numel() // inputs.shape[1]  # of each channel
        if dist.get_world_size() == 1 and values > 1:  # at a momentum of 1, torch's kernel leaves the statistics here
            mean, variance = torch.zeros_like(layer.running_mean), torch.zeros_like(layer.running_var)
            self._measured[layer] = mean, variance
            return F.batch_norm(inputs, mean, variance, *affine_of(layer), training=True, momentum=1, eps=layer.eps)
        local = torch.var_mean(inputs.detach().float(), [0, *range(2, inputs.ndim)], correction=0)
        variance, mean = (each.double() for each in local)
        moments = torch.stack([torch.ones_like(mean), mean, variance + mean**2])
        count, sums, squares = self.summed(values * moments)
        mean = sums / count
        variance = (squares / count - mean**2).clamp(min=0)
        unbiased_variance = variance * count / (count - 1).clamp(min=1)
        self._measured[layer] = mean.float(), unbiased_variance.float()
        weight, bias = affine_of(layer)
        return _Normalise.apply(inputs, weight, bias, mean.float(), variance.float(), count.float(), layer.eps, self)


class _Normalise(torch.autograd.Function):
    """Normalises by the step's statistics. Their gradient reaches the inputs through two sums over all ranks."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Tensor:
        mean, variance, count, eps, ctx.step = rest
        ctx.save_for_backward(inputs, weight, mean, (variance + eps).rsqrt(), count)
        return F.batch_norm(inputs, mean, variance, weight, bias, training=False, eps=eps)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        def by_channel(vector: Tensor) -> Tensor:
            return vector.view(-1, *[1] * (inputs.ndim - 2))

        inputs, weight, mean, inverse_deviation, count = ctx.saved_tensors
        dims = [0, *range(2, inputs.ndim)]
        upstream = upstream.float()
        normalised = (inputs - by_channel(mean)) * by_channel(inverse_deviation)
        of_bias = upstream.sum(dims)
        of_weight = (upstream * normalised).sum(dims)
        shift, slope = ctx.step.summed(torch.stack([of_bias, of_weight])) / count
        gradient = normalised.mul_(by_channel(-slope)).add_(upstream).sub_(by_channel(shift))
        gradient *= by_channel(weight * inverse_deviation * ctx.step.has_examples)
        return gradient.to(inputs.dtype), of_weight, of_bias, *[None] * 5
