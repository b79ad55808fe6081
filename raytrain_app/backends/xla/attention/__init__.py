"""A decoder's attention on XLA: within the segments of packed rows, or over a static cache while it generates."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from raytrain_app.backends.xla.attention import blockwise, flash
from raytrain_app.backends.xla.devices import Devices
from raytrain_app.model.compat import set_attention
from raytrain_app.model.packed.attention.spans import Scoring
from raytrain_app.model.packed.attention.windows import chunk_size, mark_windows
from raytrain_app.model.packed.hooks import is_sensitive_to_left_padding
from raytrain_app.model.parts import attention_layers

_NAME = "raytrain_rows"

Cache = list[tuple[Tensor, Tensor]]  # the keys and values of each attention call in a forward pass, in order


def can_read_rows(model: PreTrainedModel) -> bool:
    """Tells whether a model that packs on other back ends needs only attention and `position_ids` for it."""
    return not (model.config.is_encoder_decoder or is_sensitive_to_left_padding(model) or chunk_size(model.config))


@dataclass
class Pass:
    """What attention needs to know of a forward pass."""

    segments: Tensor | None = None  # [rows, length]
    positions: Tensor | None = None  # [rows, 1], in place of `segments` when each row has one new token
    earlier: Iterator[tuple[Tensor, Tensor]] = field(default_factory=lambda: iter(()))  # the cache before that token
    cache: Cache | None = None  # where to leave the keys and values, if anywhere


class RowAttention:
    """Replaces a model's attention. A pass stays current until the next, since gradient checkpointing runs it again."""

    def __init__(self, model: PreTrainedModel, devices: Devices, uses_flash: bool) -> None:
        self._devices = devices
        self.uses_flash = uses_flash
        self.current = Pass()
        set_attention(model, _NAME)
        mark_windows(model)
        for layer in attention_layers(model):
            layer.row_attention = self

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        current = self.current
        if current.positions is not None:
            old_key, old_value = next(current.earlier)
            slots = torch.arange(old_key.shape[2], device=key.device)
            is_new = (slots == current.positions)[:, None, :, None]
            key = torch.where(is_new, key, old_key)
            value = torch.where(is_new, value, old_value)
        if current.cache is not None:
            current.cache.append((key, value))
        if current.segments is None:
            assert current.positions is not None
            visible = blockwise.is_visible(current.positions, slots, scoring.window)
            return blockwise.plain(query, key, value, visible, scoring, scoring.sinks)
        if self.uses_flash and flash.serves(query, value, len(query) // self._devices.count, scoring):
            return flash.attend(query, key, value, current.segments, scoring, self._devices)
        return blockwise.attend(query, key, value, current.segments, scoring)


def _attention(
    module: Any,
    query: Tensor,  # [rows, heads, length, head_dim]
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # attention sinks
    **_: Any,
) -> tuple[Tensor, None]:  # [rows, length, heads, head_dim]
    window = sliding_window or (module.span_window.size if module.span_window else None)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    scoring = Scoring(scale=scale, dropout=dropout, window=window, cap=softcap, sinks=s_aux)
    return module.row_attention(query, key, value, scoring).transpose(1, 2).contiguous(), None


AttentionInterface.register(_NAME, _attention)
