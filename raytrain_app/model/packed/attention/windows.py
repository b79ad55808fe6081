"""Which keys each attention layer's mask hides. Many layers don't pass their window on, so it comes from the config.

`transformers`' mask interface would report them, but reads from the device in every forward pass.
"""

import inspect
from dataclasses import dataclass

from torch import nn
from transformers import PretrainedConfig

from raytrain_app.model.parts import attention_layers


@dataclass(frozen=True)
class Window:
    size: int
    is_chunked: bool = False  # a query sees only the keys of its own chunk, as in Llama 4


def chunk_size(config: PretrainedConfig) -> int | None:
    return getattr(config.get_text_config(), "attention_chunk_size", None)


def mark_windows(model: nn.Module) -> None:
    """Gives each attention layer a `span_window`, by the rule with which `transformers` makes masks and caches."""
    for layer in attention_layers(model):
        layer.span_window = _window_of(layer)


def _window_of(layer: nn.Module) -> Window | None:
    config = getattr(layer, "config", None)
    sliding = getattr(config, "sliding_window", None)
    chunk = getattr(config, "attention_chunk_size", None)
    kinds = getattr(config, "layer_types", None)
    if kinds:
        index = getattr(layer, "layer_idx", None)
        kind = kinds[index] if index is not None and index < len(kinds) else ""
        sliding = sliding if "sliding" in kind else None
        chunk = chunk if "chunked" in kind else None
    elif not hasattr(inspect.getmodule(layer), "create_sliding_window_causal_mask"):
        sliding = None  # the model never makes such a mask
    if sliding:
        return Window(sliding)
    return Window(chunk, is_chunked=True) if chunk else None
