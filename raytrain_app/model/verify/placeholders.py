"""Placeholder weights, for a quick dry run of any model: they hold no memory, and products with them are zeros.

Everything else is real. Unlike on the meta device, kernels are then chosen as in training, and experts can be routed.
"""

from typing import Any

import torch
from torch import nn

from raytrain_app.parallel.compat import TorchDispatchMode, pytree

_MIN_ELEMENTS = 1 << 12  # smaller tensors may as well be real
_PRODUCTS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "baddbmm": 1}  # where the two matrices start


def use_placeholder_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Gives a model on the meta device placeholder weights, in place. Tied parameters stay tied."""
    new = {old: nn.Parameter(_placeholder(old.shape, dtype), old.requires_grad) for old in model.parameters()}
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            module.register_parameter(name, new[old])
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_meta:
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))


def is_placeholder(tensor: torch.Tensor) -> bool:
    return tensor.numel() >= _MIN_ELEMENTS and not any(tensor.stride())


def _placeholder(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    if shape.numel() < _MIN_ELEMENTS:
        return torch.zeros(shape, dtype=dtype)
    return torch.zeros((), dtype=dtype).expand(shape)


class DryRunMode(TorchDispatchMode):
    """Runs a model with placeholder weights. `flops` counts the products and attention of forward and backward."""

    flops = forward_flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        if name in _PRODUCTS:
            left, right = args[_PRODUCTS[name] :][:2]
            result = left.new_zeros(*left.shape[:-1], right.shape[-1])
            products = 1 + left.requires_grad + right.requires_grad  # the forward one, and one per gradient
            self._count(2 * result.numel() * left.shape[-1], products)
            return result
        if name == "convolution":
            on_meta = func(*pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), args), **kwargs)
            inputs, weight = args[:2]
            products = 1 + inputs.requires_grad + weight.requires_grad
            self._count(2 * on_meta.numel() * weight.shape[1:].numel(), products)
            return torch.zeros_like(on_meta, device="cpu")
        if "scaled_dot_product" in name:
            query, key, value = args[:3]
            self._count(2 * query.shape[:-1].numel() * key.shape[-2] * (key.shape[-1] + value.shape[-1]), 3)
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if len(tensors) == 1 and is_placeholder(tensors[0]) and name in ("clone", "_to_copy"):
            return _placeholder(tensors[0].shape, kwargs.get("dtype") or tensors[0].dtype)
        if name in ("index", "index_select") and is_placeholder(args[0]) and args[0].ndim > 2:  # some experts' matrices
            args = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), args)
            return _placeholder(func(*args, **kwargs).shape, tensors[0].dtype)
        return func(*args, **kwargs)

    def _count(self, forward: int, products: int) -> None:
        self.forward_flops += forward
        self.flops += forward * products
