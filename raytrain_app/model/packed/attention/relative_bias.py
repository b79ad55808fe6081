"""Span attention for T5: its position bias is given for each offset, not for each query and key.

A table by offset is not quadratic in the pack's length, and does not depend on the layout. Its weights stay in the
first layer, where the model has them.
"""

import warnings
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import nn

from raytrain_app.model.packed.attention.routing import Call
from raytrain_app.model.parts import blocks


def bias_by_offset(model: nn.Module) -> None:
    # A block returns the bias that it was given, which FSDP warns of. Nothing changes the bias in place.
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(\w*T5\w*\) returned a view")
    for block in blocks(model):
        for layer in block.modules():
            if hasattr(layer, "has_relative_attention_bias") and hasattr(layer, "compute_bias"):
                layer.register_forward_pre_hook(_before_attention, with_kwargs=True)
                if layer.has_relative_attention_bias:
                    block.register_forward_pre_hook(partial(_add_buckets, _unweighted(layer)), with_kwargs=True)


def _unweighted(layer: Any) -> Any:
    """Returns a copy of the layer whose `compute_bias` gives each offset's bucket, and reads no weight."""
    unweighted = copy(layer)
    vars(unweighted)["relative_attention_bias"] = partial(torch.unsqueeze, dim=-1)
    return unweighted


def _add_buckets(unweighted: Any, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    """Adds each offset's bucket to the call. A hook is never compiled, which could round the logarithm differently."""
    if "spans" not in kwargs:
        return None
    # One query in the middle of a row meets every offset; further ones share the outermost buckets.
    reach = unweighted.relative_attention_max_distance
    buckets = unweighted.compute_bias(1, 2 * reach + 1, device=args[0].device, past_seen_tokens=reach)
    return args, {**kwargs, "offset_buckets": buckets.flatten()}


def _before_attention(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    if "spans" not in kwargs:  # generation uses the model's own attention
        return args, kwargs
    bias = kwargs.get("position_bias")
    if bias is None and layer.has_relative_attention_bias:
        # The model passes this on from block to block, as it would its own square bias.
        bias = layer.relative_attention_bias(kwargs["offset_buckets"]).to(torch.float32, copy=True)
    elif bias is None:
        bias = torch.empty(0)  # or the layer would make a square of zeros
    return args, {**kwargs, "position_bias": bias}
