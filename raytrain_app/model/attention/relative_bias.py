"""T5's attention layers on spans: each gets its own kind, and its bias by offset, not by pair."""

import warnings
from typing import Any

import torch
from torch import nn

from raytrain_app.model.attention.spans import Spans


class PairSpans:
    """An encoder-decoder's three kinds of attention."""

    def __init__(self, source: Spans, target: Spans, cross: Spans) -> None:
        self.source, self.target, self.cross = source, target, cross


def route_spans(model: nn.Module) -> None:
    # A block hands the bias on as it got it, which FSDP warns of. Nothing changes it in place.
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(\w*T5\w*\) returned a view")
    for module in model.modules():
        if hasattr(module, "has_relative_attention_bias") and hasattr(module, "compute_bias"):
            module.register_forward_pre_hook(_before_attention, with_kwargs=True)


def _before_attention(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    spans = kwargs.get("spans")
    if not isinstance(spans, PairSpans):  # generation uses the model's own attention
        return args, kwargs
    is_cross = kwargs.get("key_value_states") is not None
    bias = kwargs.get("position_bias")
    if bias is None and layer.has_relative_attention_bias:
        # One query in the middle of a row meets every offset; further ones share the outermost buckets.
        # The model hands this on from block to block, as it would its own square bias.
        reach = layer.relative_attention_max_distance
        bias = layer.compute_bias(1, 2 * reach + 1, past_seen_tokens=reach)[0, :, 0].T.to(torch.float32, copy=True)
    elif bias is None:
        bias = torch.empty(0)  # or the layer would make a square of zeros
    own = spans.cross if is_cross else spans.target if layer.is_decoder else spans.source
    return args, {**kwargs, "spans": own, "position_bias": bias}
