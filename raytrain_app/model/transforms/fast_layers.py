"""Faster forward passes for linear, LoRA and dropout layers: the same sums, with fewer passes over memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from raytrain_app.model.products import decoding_linear, linear


def patch_layers(model: PreTrainedModel, device: torch.device) -> None:
    cpu_forwards: dict[type, Callable[..., Tensor]] = {nn.Linear: _linear_forward, nn.Dropout: _dropout_forward}
    for module in model.modules():
        is_plain_lora = "default" in getattr(module, "lora_A", ()) and not module.lora_variant
        if is_plain_lora and _has_fast_lora(module.base_layer):
            module.forward = partial(_lora_forward, module)
        elif device.type == "cpu" and type(module) in cpu_forwards:
            module.forward = partial(cpu_forwards[type(module)], module)


def _has_fast_lora(base: nn.Module) -> bool:
    """Tells whether `_lora_forward` can run this base layer. A layer with its own product has `forward_with_lora`."""
    return type(base) is nn.Linear or hasattr(base, "forward_with_lora")


def _linear_forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return _without_gradients(inputs, layer.weight, layer.bias)
    return _Linear.apply(inputs, layer.weight, layer.bias, None, None)


def _lora_forward(layer: Any, inputs: Tensor) -> Tensor:
    """Runs a LoRA layer. Unlike peft, it scales the low-rank activations, not the output, and adds in place."""
    base = layer.base_layer
    a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    dropped = layer.lora_dropout["default"](inputs.to(a.dtype))
    low_rank = F.linear(dropped, a) * layer.scaling["default"]
    if hasattr(base, "forward_with_lora"):
        output = base.forward_with_lora(_rows(inputs), _rows(low_rank), b)
        return output.view(*inputs.shape[:-1], len(b))
    if not torch.is_grad_enabled():
        output = _without_gradients(inputs, base.weight, base.bias)
        _rows(output).addmm_(_rows(low_rank), b.T)
        return output
    return _Linear.apply(inputs, base.weight, base.bias, low_rank, b)


def _without_gradients(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return decoding_linear(_rows(inputs), weight, bias).view(*inputs.shape[:-1], len(weight))


class _Linear(torch.autograd.Function):
    """Computes `inputs @ weight.T + bias`, plus `low_rank @ b.T` for LoRA."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, low_rank: Tensor | None, b: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight, low_rank, b)
        output = linear(_rows(inputs), weight, bias)
        if low_rank is not None and b is not None:
            output.addmm_(_rows(low_rank), b.T)
        return output.view(*inputs.shape[:-1], len(weight)).detach()  # or autograd would forbid changing it in place

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, low_rank, b = ctx.saved_tensors
        needed = ctx.needs_input_grad
        rows = _rows(upstream)
        return (
            linear(rows, weight.T).view(*upstream.shape[:-1], weight.shape[1]) if needed[0] else None,
            rows.T @ _rows(inputs) if needed[1] else None,
            rows.sum(0) if needed[2] else None,
            upstream @ b if needed[3] else None,
            rows.T @ _rows(low_rank) if needed[4] else None,
        )


def _rows(tensor: Tensor) -> Tensor:
    return torch.atleast_2d(tensor).flatten(0, -2)


def _dropout_forward(layer: nn.Dropout, inputs: Tensor) -> Tensor:
    return dropout(inputs, layer.p if layer.training else 0)


def dropout(inputs: Tensor, rate: float) -> Tensor:
    """Applies dropout, with a CPU mask drawn in bulk, unlike torch's. torch seeds it, so recomputing repeats it."""
    if not (0 < rate < 1 and inputs.is_cpu and type(inputs) is Tensor):
        return F.dropout(inputs, rate)
    generator = np.random.SFC64(int(torch.randint(1 << 62, ())))
    bits = generator.random_raw(inputs.numel() // 2 + 1).view(np.uint32)
    kept = torch.from_numpy(bits[: inputs.numel()] >= np.uint32(rate * 2**32)).view(inputs.shape)
    return inputs * kept.view(torch.uint8).to(inputs.dtype).div_(1 - rate)
