"""Gives each attention layer of an encoder-decoder its own kind of spans."""

from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from raytrain_app.model.packed.attention.cached import CachedSpans
from raytrain_app.model.packed.attention.spans import Spans
from raytrain_app.model.parts import attention_layers

Call = tuple[tuple[Any, ...], dict[str, Any]]
_SOURCE_ARGUMENTS = ("key_value_states", "encoder_hidden_states")


class EncoderDecoderSpans:
    """An encoder-decoder's three kinds of attention."""

    def __init__(self, source: Spans, target: Spans | CachedSpans, cross: Spans | CachedSpans) -> None:
        self.source = source
        self.target = target
        self.cross = cross


def route_spans(model: PreTrainedModel) -> None:
    in_encoder = set(attention_layers(model.get_encoder()))
    for layer in attention_layers(model):
        layer.register_forward_pre_hook(partial(_choose_spans, layer in in_encoder), with_kwargs=True)


def _choose_spans(is_in_encoder: bool, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    spans = kwargs.get("spans")
    if not isinstance(spans, EncoderDecoderSpans):  # generation uses the model's own attention
        return args, kwargs
    chosen: Spans | CachedSpans
    if is_in_encoder:
        chosen = spans.source
    elif any(kwargs.get(name) is not None for name in _SOURCE_ARGUMENTS):
        chosen = spans.cross
    else:
        chosen = spans.target
    return args, {**kwargs, "spans": chosen}
