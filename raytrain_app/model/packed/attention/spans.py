"""Spans, which every attention kernel takes: a span of queries attends to key ranges, causally or fully."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from raytrain_app.parallel.context import ContextParallelGroup
from raytrain_app.parallel.opaque import handle_of
from raytrain_app.parallel.slices import FILLER, Slices
from raytrain_app.parallel.transfer import to_device


@dataclass(frozen=True)
class Span:
    positions: range  # of its queries, within their example
    keys: tuple[range, ...]  # in the pack; joined, they are the example from its first token on

    def key_index(self) -> np.ndarray:
        return np.concatenate([np.arange(run.start, run.stop) for run in self.keys])

    def in_chunks(self, size: int) -> Iterator["Span"]:
        """Cuts a causal span at every `size` positions, as if each chunk were an example of its own."""
        for first in range(self.positions.start // size * size, self.positions.stop, size):
            kept = range(max(first, self.positions.start), min(first + size, self.positions.stop))
            runs = zip(self.keys, accumulate(map(len, self.keys), initial=0), strict=False)
            keys = (run[max(0, first - start) : max(0, kept.stop - start)] for run, start in runs)
            yield Span(range(kept.start - first, kept.stop - first), tuple(filter(None, keys)))


@dataclass(frozen=True)
class Kernels:
    """The kernels that may be used besides the portable one. A layer uses the first that supports it."""

    flash: bool = False
    bucketed: bool = False
    flash_sinks: bool = False  # flash attention may also serve a layer with attention sinks


PORTABLE = Kernels()


@dataclass(frozen=True)
class Offsets:
    """Spans as flash attention takes them: each has its own run of queries and its own run of keys."""

    queries: torch.Tensor  # [spans + 1], int32
    keys: torch.Tensor
    most_queries: int  # upper bounds, and at least 2, since the compiler would take a 1 for a constant
    most_keys: int
    key_index: torch.Tensor | None  # concatenates the runs of keys, if spans may share keys

    @classmethod
    def of(cls, spans: Sequence[Span], may_overlap: bool, device: torch.device) -> "Offsets":
        queries = [len(span.positions) for span in spans]
        keys = [sum(map(len, span.keys)) for span in spans]
        return cls(
            to_device(np.array([0, *accumulate(queries)]), device, torch.int32),
            to_device(np.array([0, *accumulate(keys)]), device, torch.int32),
            max(2, *queries),
            max(2, *keys),
            to_device(np.concatenate([span.key_index() for span in spans]), device) if may_overlap else None,
        )


@dataclass(frozen=True)
class Scoring:
    """What a layer does to its attention scores."""

    scale: float
    dropout: float = 0.0
    window: int | None = None  # a query sees the keys that are fewer than this many positions away
    cap: float | None = None
    bias: torch.Tensor | None = None  # [2 * reach + 1, heads], by key position - query position + reach
    sinks: torch.Tensor | None = None  # [heads]: the score of one more key, whose value is zero


def keys_seen(queries: range, keys: int, causal: bool, window: int | None) -> range:
    """Returns the positions that any of these queries sees, among an example's first `keys`."""
    reach = window - 1 if window else keys + queries.stop
    return range(max(0, queries.start - reach), queries.stop if causal else min(keys, queries.stop + reach))


def is_hidden(offsets: Any, causal: bool, window: int | None) -> Any:
    """Tells for each key position - query position whether the mask hides it. Without a window, it must be causal."""
    if not window:
        return offsets > 0
    return (offsets <= -window) | (offsets >= (1 if causal else window))


def softmax(scores: torch.Tensor, sinks: torch.Tensor | None) -> torch.Tensor:
    """Turns [..., heads, queries, keys] into attention weights, which add up to less than 1 if there are sinks."""
    if sinks is None:
        return scores.softmax(-1)
    sink_scores = sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sink_scores], dim=-1).softmax(-1)[..., :-1]


class Spans:
    """This rank's queries, in order, as spans. A causal span's last query sees all of its keys.

    This is not a dataclass, or FSDP would search it for tensors at every unit.
    """

    def __init__(
        self,
        queries: Slices,
        keys: Slices,
        causal: bool,
        context: ContextParallelGroup,
        device: torch.device,
        kernels: Kernels = PORTABLE,
        prefixes: Sequence[tuple[range, ...]] = (),  # by example, the key ranges of its shared prefix
        sources: Sequence[int] = (),  # by example, the example of `keys` that it attends to, if not its own
        positions: torch.Tensor | None = None,  # [1, slice tokens]: each query's, within its example
        chunk: int | None = None,  # the chunk size of the layers that have chunked attention
    ) -> None:
        self.causal = causal
        self.is_cross = queries is not keys
        self.kernels = kernels
        self.positions = positions
        self.full: tuple[torch.Tensor, Spans] | None = None  # some queries, and the spans that they use instead
        self.remember: Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]] | None = None
        members = []
        pieces = [piece for rank in context.local_ranks for piece in queries.pieces[rank]]
        for piece in pieces:
            example = keys.examples[sources[piece.example] if sources else piece.example]
            seen = example[: piece.positions.stop] if causal or piece is FILLER else example
            prefix = prefixes[piece.example] if prefixes else ()
            shared = sum(map(len, prefix))
            in_example = range(shared + piece.positions.start, shared + piece.positions.stop)
            members.append(Span(in_example, (*prefix, seen)))
        self._context = context
        self._pack_order = to_device(keys.pack_order(), device) if context.size > 1 else None
        # A compiled block may read only tensors and numbers, and the same ones for every pack of a run.
        may_overlap = bool(prefixes) or context.size > 1 or len(keys.examples) < len(queries.examples)
        if chunk:
            self.in_chunks: Spans = copy(self)
            self.in_chunks._hold([part for span in members for part in span.in_chunks(chunk)], may_overlap, device)
        self._hold(members, may_overlap, device)

    def add_full_attention(self, members: list[Span], device: torch.device) -> None:
        """Lets these spans' queries see all of their keys, even later ones. The pack must not be split."""
        full = copy(self)
        full.causal = False
        full._hold(members, may_overlap=True, device=device)
        rows = np.concatenate([span.key_index()[span.positions.start :] for span in members])
        self.full = (to_device(rows, device), full)

    def _hold(self, members: list[Span], may_overlap: bool, device: torch.device) -> None:
        self.members = members
        self.cache: dict[Any, Any] = {}  # what a kernel works out once for all layers
        self.offsets = Offsets.of(members, may_overlap, device) if self.kernels.flash else None
        self.handle = handle_of(self) if self.kernels.bucketed else None

    def gather(self, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """All-gathers keys and values in one collective: [slice tokens, key heads, head_dim] to [pack tokens, ...]."""
        if self.remember:  # in a generator's prefill, which no rank shares
            return self.remember(key, value)
        if self._pack_order is None:
            return key, value
        both = self._context.gather(torch.cat([key, value], dim=-1), self._pack_order)
        key, value = both.split([key.shape[-1], value.shape[-1]], dim=-1)
        return key, value
