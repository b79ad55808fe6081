"""Span attention: one function behind `transformers.AttentionInterface`, so no model code is copied."""

from typing import Any

import torch
from transformers import AttentionInterface

from raytrain_app.model.packed.attention import bucketed, fused, portable
from raytrain_app.model.packed.attention.cached import CachedSpans
from raytrain_app.model.packed.attention.spans import Scoring, Spans

SPAN_ATTENTION = "raytrain_spans"


def span_attention(
    module: Any,
    query: torch.Tensor,  # [1, heads, slice tokens, head_dim]
    key: torch.Tensor,  # [1, key heads, slice tokens, head_dim]
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    spans: Spans | CachedSpans | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: torch.Tensor | None = None,
    s_aux: torch.Tensor | None = None,  # attention sinks
    **_: Any,
) -> tuple[torch.Tensor, None]:  # [1, slice tokens, heads, head_dim]
    if attention_mask is not None:
        raise ValueError("it masks attention in a way that spans can't express")
    if spans is None:  # a few models don't pass keyword arguments on
        spans = module.running_spans()
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    key, value = spans.gather(key, value)
    window = None if spans.is_cross else getattr(module, "span_window", None)
    if window and window.is_chunked:
        spans = spans.in_chunks
    elif window and not spans.causal:  # the size of such a mask counts the keys on one side of the query
        sliding_window = window.size + 1
    elif window:
        sliding_window = sliding_window or window.size
    scoring = Scoring(
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        dropout=dropout,
        window=sliding_window or None,
        cap=softcap,
        bias=position_bias if position_bias is not None and position_bias.numel() else None,
        sinks=s_aux,
    )
    output = _attend(query, key, value, spans, scoring)
    if spans.full:
        rows, full = spans.full
        output = output.index_copy(0, rows, _attend(query[rows], key, value, full, scoring))
    if hasattr(module, "after_attention"):
        module.after_attention()
    return output.unsqueeze(0), None


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, spans: Spans | CachedSpans, scoring: Scoring
) -> torch.Tensor:
    if isinstance(spans, CachedSpans):
        return spans.attend(query, key, value, scoring)
    if spans.kernels.flash and fused.serves(query, value, spans, scoring):
        kernel = fused.attend
    else:
        kernel = bucketed.attend if spans.kernels.bucketed else portable.attend
    return kernel(query, key, value, spans, scoring)


AttentionInterface.register(SPAN_ATTENTION, span_attention)
