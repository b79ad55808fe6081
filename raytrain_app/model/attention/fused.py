"""All spans in one call of CUDA's variable-length flash attention."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from raytrain_app.job.errors import first_line
from raytrain_app.model.attention import portable
from raytrain_app.model.attention.spans import Scoring, Spans
from raytrain_app.parallel.context import Peers
from raytrain_app.parallel.slices import Slices

Kernel = Callable[..., Any]
_TOLERANCE = 0.03  # relative; bf16 rounding gives under 0.01, and a misplaced mask over 0.3


def varlen_attn(*args: Any, **kwargs: Any) -> Any:
    from torch.nn.attention import varlen  # the torch that PyTorch/XLA needs has none

    return varlen.varlen_attn(*args, **kwargs)


@dataclass(frozen=True)
class Offsets:
    """Spans as the kernel takes them: each has its own run of queries and its own run of keys."""

    queries: torch.Tensor  # [spans + 1], int32
    keys: torch.Tensor
    most_queries: int
    most_keys: int
    key_index: torch.Tensor | None  # lays the runs end to end, where the pack doesn't already

    @classmethod
    def of(cls, spans: Spans, pack_tokens: int, device: torch.device) -> "Offsets":
        queries = [len(span.positions) for span in spans.each]
        keys = [sum(map(len, span.keys)) for span in spans.each]
        index = torch.cat([torch.arange(run.start, run.stop) for span in spans.each for run in span.keys])
        query_offsets, key_offsets = (
            torch.tensor([0, *accumulate(counts)], dtype=torch.int32).to(device, non_blocking=True)
            for counts in (queries, keys)
        )
        key_index = None if torch.equal(index, torch.arange(pack_tokens)) else index.to(device, non_blocking=True)
        return cls(query_offsets, key_offsets, max(queries), max(keys), key_index)


def serves(query: torch.Tensor, value: torch.Tensor, scoring: Scoring) -> bool:
    head_dim = query.shape[-1]
    plain = scoring.cap is None and scoring.bias is None and not scoring.dropout
    return plain and query.element_size() == 2 and head_dim == value.shape[-1] <= 256 and head_dim % 8 == 0


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    spans: Spans,
    scoring: Scoring,
    kernel: Kernel = varlen_attn,
) -> torch.Tensor:
    """Shapes as in `portable.attend`."""
    if Offsets not in spans.cache:
        spans.cache[Offsets] = Offsets.of(spans, len(key), query.device)
    offsets: Offsets = spans.cache[Offsets]
    if offsets.key_index is not None:
        key, value = key.index_select(0, offsets.key_index), value.index_select(0, offsets.key_index)
    return kernel(
        query.contiguous(),
        key.contiguous(),
        value.contiguous(),
        offsets.queries,
        offsets.keys,
        offsets.most_queries,
        offsets.most_keys,
        scale=scoring.scale,
        window_size=(scoring.window - 1 if scoring.window else -1, 0 if spans.causal else -1),
        enable_gqa=key.shape[1] != query.shape[1],
    )


def fault(device: torch.device, dtype: torch.dtype, head_dim: int, kernel: Kernel = varlen_attn) -> str | None:
    """Why the kernel can't be trusted on this device, if it can't: it is tried forward and backward."""
    lengths, generator = [150, 3, 68], torch.Generator().manual_seed(0)
    for peers, causal, window in ((1, True, None), (2, True, None), (2, True, 9), (2, False, None)):
        slices = Slices.of(lengths, peers)
        spans = Spans(slices, slices, causal, Peers(peers, held=(peers - 1,)), device)
        scoring = Scoring(head_dim**-0.5, window=window)
        queries, keys = (len(slices.indices([0])), 4, head_dim), (sum(lengths), 2, head_dim)
        q, k, v, upstream = (
            torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()
            for shape in (queries, keys, keys, queries)
        )
        expected = portable.attend(q.float(), k.float(), v.float(), spans, scoring).to(dtype)
        try:
            actual = attend(q, k, v, spans, scoring, kernel)
            results = [(output, *torch.autograd.grad(output, (q, k, v), upstream)) for output in (actual, expected)]
        except (RuntimeError, ValueError) as error:
            return first_line(error)
        for what, ours, theirs in zip(
            ("output", "query gradient", "key gradient", "value gradient"), *results, strict=True
        ):
            if not (ours - theirs).float().norm() <= _TOLERANCE * theirs.float().norm():
                return f"its {what} differs from the portable kernel's"
    return None
