"""Attention for a block of queries at a time, so that its memory grows linearly with the row."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
import torch_xla.core.xla_model as xm
from torch import Tensor

from raytrain_app.backends.xla.planning.memory import QUERY_BLOCK
from raytrain_app.model.packed.attention.spans import Scoring


def plain(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scoring: Scoring, sinks: Tensor | None) -> Tensor:
    """Attends to all keys at once. query: [rows, heads, queries, head_dim]; visible: [rows, queries, keys]."""
    key, value = (with_all_heads(tensor, query.shape[1]) for tensor in (key, value))
    scores = torch.einsum("rhqd,rhkd->rhqk", query, key).float() * scoring.scale
    if scoring.cap:
        scores = (scores / scoring.cap).tanh() * scoring.cap
    scores = scores.masked_fill(~visible[:, None], torch.finfo(torch.float32).min)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    weights = torch.dropout(scores.softmax(-1)[..., : key.shape[2]], scoring.dropout, train=True)
    return torch.einsum("rhqk,rhkd->rhqd", weights.to(value.dtype), value)


def with_all_heads(tensor: Tensor, heads: int) -> Tensor:
    """Repeats each key or value head for the query heads that share it."""
    return tensor[:, :, None].expand(-1, -1, heads // tensor.shape[1], -1, -1).flatten(1, 2)


def is_visible(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """Returns the causal mask between two sets of indices: [..., queries, keys]."""
    distance = queries[..., None] - keys
    return (distance >= 0) & (distance < window) if window else distance >= 0


def attend(query: Tensor, key: Tensor, value: Tensor, segments: Tensor, scoring: Scoring) -> Tensor:
    """Causal attention within each segment. segments: [rows, length]."""
    return _Blockwise.apply(query, key, value, scoring.sinks, segments, scoring)


class _Blockwise(torch.autograd.Function):
    """Computes each block's scores again in the backward pass.

    Each block's inputs depend on the results of the block before. Otherwise the compiler would be free to compute
    all blocks at once, or to keep the forward pass's scores rather than compute the same ones twice.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, segments: Tensor, scoring: Scoring
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, sinks, segments)
        ctx.scoring = scoring
        ctx.seed = xm.get_rng_state() if scoring.dropout else None
        if scoring.dropout:
            xm.set_rng_state(ctx.seed)
        outputs: list[Tensor] = []
        for queries, keys in _blocks(query.shape[2], scoring.window):
            q, k, v = _after(outputs[-1:], query[:, :, queries], key[:, :, keys], value[:, :, keys])
            outputs.append(plain(q, k, v, _mask(segments, queries, keys, scoring.window), scoring, sinks))
        return torch.cat(outputs, 2)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, segments = ctx.saved_tensors
        scoring = ctx.scoring
        sinks = None if sinks is None else sinks.detach().requires_grad_()
        sums = [torch.zeros_like(each, dtype=torch.float32) for each in (query, key, value)]
        earlier = [upstream]
        with xm.fork_rng() if scoring.dropout else nullcontext():
            if scoring.dropout:
                xm.set_rng_state(ctx.seed)
            for queries, keys in _blocks(query.shape[2], scoring.window):
                parts = upstream[:, :, queries], query[:, :, queries], key[:, :, keys], value[:, :, keys]
                gradient, *inputs = _after(earlier, *parts)
                q, k, v = (each.requires_grad_() for each in inputs)
                with torch.enable_grad():
                    output = plain(q, k, v, _mask(segments, queries, keys, scoring.window), scoring, sinks)
                output.backward(gradient)
                sums = [
                    total + F.pad(each.grad.float(), (0, 0, at.start, query.shape[2] - at.stop))
                    for total, each, at in zip(sums, inputs, (queries, keys, keys), strict=True)
                ]
                earlier = sums
        gradients = [each.to(query.dtype) for each in sums]
        sinks_gradient = None if sinks is None else sinks.grad
        return *gradients, sinks_gradient, None, None


def _blocks(length: int, window: int | None) -> Iterator[tuple[slice, slice]]:
    """Yields each block of queries, and the keys that any of them can see."""
    for start in range(0, length, QUERY_BLOCK):
        stop = min(length, start + QUERY_BLOCK)
        yield slice(start, stop), slice(max(0, start - window + 1) if window else 0, stop)


def _after(results: list[Tensor], *tensors: Tensor) -> list[Any]:
    """Adds a zero that is computed from `results`. A barrier would not do: XLA drops those before it schedules."""
    zero = sum(each.amax((1, 2, 3), keepdim=True).to(tensors[0].dtype) * 0 for each in results)
    return [tensor + zero for tensor in tensors]


def _mask(segments: Tensor, queries: slice, keys: slice, window: int | None) -> Tensor:
    indices = torch.arange(segments.shape[1], device=segments.device)
    is_same_segment = segments[:, queries, None] == segments[:, None, keys]
    return is_same_segment & is_visible(indices[queries], indices[keys], window)
