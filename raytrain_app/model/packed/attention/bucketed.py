"""Attention in a few padded batches, for what flash attention lacks: a position bias, a soft cap, dropout or fp32.

Nothing but the inputs is kept for the backward pass, which computes each bucket's scores again.

FlexAttention has no dropout, which T5 trains with, and its backward pass can't be tested on a CPU.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_app.model.packed.attention.buckets import Bucket, buckets_of
from raytrain_app.model.packed.attention.spans import Scoring, Spans, softmax
from raytrain_app.parallel.opaque import object_of, opaque


def attend(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    """Computes attention bucket by bucket. The shapes are those of `portable.attend`."""
    plain = replace(scoring, bias=None, sinks=None)  # autograd sees only the tensors that are arguments
    return _Attention.apply(query, key, value, scoring.bias, scoring.sinks, spans, plain)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        sinks: Tensor | None,
        spans: Spans,
        scoring: Scoring,
    ) -> Tensor:
        ctx.spans = spans  # the handle is valid only while the spans are alive
        ctx.settings = (scoring.scale, scoring.dropout, scoring.window, scoring.cap)
        output, seed = _forward(query, key, value, bias, sinks, spans.handle, *ctx.settings)
        ctx.save_for_backward(seed, query, key, value, bias, sinks)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        seed, *inputs = ctx.saved_tensors
        gradients = list(_backward(upstream, seed, *inputs, ctx.spans.handle, *ctx.settings))
        return (*[None if tensor is None else gradients.pop(0) for tensor in inputs], None, None)


def _forward_shapes(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(*query.shape[:2], value.shape[-1]), torch.empty(1, dtype=torch.long, device="cpu")


@opaque("bucketed_attention", _forward_shapes, is_random=True)
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    sinks: Tensor | None,
    handle: Tensor,
    scale: float,
    dropout: float,
    window: int | None,
    cap: float | None,
) -> tuple[Tensor, Tensor]:
    """Returns the attention output and the seed of the dropout masks."""
    scoring = Scoring(scale, dropout, window, cap)
    buckets, slice_order = buckets_of(object_of(handle), query, window)
    seed = torch.randint(1 << 62, (1,), device="cpu") if dropout else torch.zeros(1, dtype=torch.long, device="cpu")
    query = _with_zero_row(query)
    learned = _learned(bias, sinks)
    with _seeded(seed, query.device, dropout):
        outputs = [
            _attend_bucket(bucket, scoring, query[bucket.queries], key[bucket.keys], value[bucket.keys], learned)
            for bucket in buckets
        ]
    return _in_slice_order(outputs, slice_order), seed


def _backward_shapes(upstream: Tensor, seed: Tensor, *inputs: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs[:5] if tensor is not None]


@opaque("bucketed_attention_backward", _backward_shapes)
def _backward(
    upstream: Tensor,
    seed: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    sinks: Tensor | None,
    handle: Tensor,
    scale: float,
    dropout: float,
    window: int | None,
    cap: float | None,
) -> list[Tensor]:
    """Returns the gradients of the query, key and value, and of the bias and the sinks if there are any."""
    scoring = Scoring(scale, dropout, window, cap)
    buckets, slice_order = buckets_of(object_of(handle), query, window)
    query, upstream = _with_zero_row(query), _with_zero_row(upstream)
    learned = _learned(bias, sinks)
    # Many rows may share a key, so these are summed in fp32.
    summed = (key, value, *learned.values())
    d_key, d_value, *d_learned = (like.new_zeros(like.shape, dtype=torch.float32) for like in summed)
    d_queries = []
    with _seeded(seed, query.device, dropout):
        for bucket in buckets:
            inputs = (query[bucket.queries], key[bucket.keys], value[bucket.keys], learned)
            # Autograd is off inside an operator, but `vjp` works there.
            pull_back = torch.func.vjp(partial(_attend_bucket, bucket, scoring), *inputs)[1]
            d_q, d_k, d_v, d_l = pull_back(upstream[bucket.queries], retain_graph=False, create_graph=False)
            d_queries.append(d_q)
            key_indices = bucket.keys.flatten()
            d_key.index_add_(0, key_indices, d_k.flatten(0, 1).float())
            d_value.index_add_(0, key_indices, d_v.flatten(0, 1).float())
            for total, gradient in zip(d_learned, d_l.values(), strict=True):
                total += gradient
    totals = zip((d_key, d_value, *d_learned), summed, strict=True)
    return [_in_slice_order(d_queries, slice_order), *(total.to(like.dtype) for total, like in totals)]


def _learned(bias: Tensor | None, sinks: Tensor | None) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in (("bias", bias), ("sinks", sinks)) if tensor is not None}


def _attend_bucket(
    bucket: Bucket, scoring: Scoring, query: Tensor, key: Tensor, value: Tensor, learned: dict[str, Tensor]
) -> Tensor:
    """Attends [rows, queries, heads, head_dim] to [rows, keys, key heads, head_dim]. Returns the query's shape."""
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    groups = query.shape[1] // key.shape[1]
    if groups > 1:  # CUDA's memory-efficient kernel has no grouped heads
        key, value = (tensor.repeat_interleave(groups, dim=1) for tensor in (key, value))
    by_distance = bucket.mask
    bias = learned.get("bias")
    sinks = learned.get("sinks")
    if bias is not None:
        reach = len(bias) // 2
        biases = bias.index_select(0, bucket.distances.clamp(-reach, reach) + reach).T
        by_distance = biases if by_distance is None else by_distance + biases
    mask = bucket.padding
    if by_distance is not None:
        by_query_and_key = by_distance.unfold(1, key.shape[2], 1)  # [heads or 1, queries, keys]
        mask = by_query_and_key.to(query.dtype, copy=True, memory_format=torch.contiguous_format) + mask
    if scoring.cap is None and sinks is None:
        output = F.scaled_dot_product_attention(query, key, value, mask, scoring.dropout, scale=scoring.scale)
    else:
        scores = (query @ key.transpose(2, 3)).float() * (scoring.scale / (scoring.cap or 1))
        scores = torch.add(mask, scores.tanh(), alpha=scoring.cap) if scoring.cap else mask + scores
        output = F.dropout(softmax(scores, sinks).to(value.dtype), scoring.dropout) @ value
    return output.transpose(1, 2)


def _with_zero_row(rows: Tensor) -> Tensor:
    """Appends the row that padding queries read. Its upstream gradient is zero, so they add to no other gradient."""
    return F.pad(rows, (0, 0, 0, 0, 0, 1))


def _in_slice_order(by_bucket: list[Tensor], order: Tensor) -> Tensor:
    rows = [tensor.flatten(0, 1) for tensor in by_bucket]
    return (rows[0] if len(rows) == 1 else torch.cat(rows)).index_select(0, order)


@contextmanager
def _seeded(seed: Tensor, device: torch.device, dropout: float) -> Iterator[None]:
    """Seeds the device's generator so that both passes draw the same dropout masks, and restores it afterwards."""
    if not dropout:
        yield
        return
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(int(seed))
    try:
        yield
    finally:
        generator.set_state(state)
