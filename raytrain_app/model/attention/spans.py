"""The one idea: a span of queries attends to a list of key ranges, causally or fully."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from raytrain_app.parallel.context import Peers
from raytrain_app.parallel.slices import FILLER, Slices


@dataclass(frozen=True)
class Span:
    positions: range  # of its queries, within their example
    keys: tuple[range, ...]  # in the pack; joined, they are the example from its first token on


@dataclass(frozen=True)
class Scoring:
    """What a layer does to its attention scores."""

    scale: float
    dropout: float = 0.0
    window: int | None = None  # keys seen, the query's own included
    cap: float | None = None
    bias: torch.Tensor | None = None  # [2 * reach + 1, heads], by key position - query position + reach


class Spans:
    """This worker's queries, in order, as spans. A causal span's last query sees all of its keys.

    Not a dataclass, or FSDP would search it for tensors at every unit.
    """

    def __init__(
        self,
        queries: Slices,
        keys: Slices,
        causal: bool,
        peers: Peers,
        device: torch.device,
        fused: bool = False,
        prefixes: Sequence[tuple[range, ...]] = (),  # by example, the ranges of others' keys that it begins with
    ) -> None:
        self.causal = causal
        self.fused = fused
        self.cache: dict[Any, Any] = {}  # what a kernel works out once for all layers
        self.each: list[Span] = []
        for piece in (piece for peer in peers.held for piece in queries.pieces[peer]):
            example = keys.examples[piece.example]
            seen = example[: piece.positions.stop] if causal or piece is FILLER else example
            prefix = prefixes[piece.example] if prefixes else ()
            shared = sum(map(len, prefix))
            self.each.append(
                Span(range(shared + piece.positions.start, shared + piece.positions.stop), (*prefix, seen))
            )
        self._peers = peers
        self._pack_order = (
            torch.from_numpy(keys.pack_order()).to(device, non_blocking=True) if peers.count > 1 else None
        )

    def gather(self, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """[slice tokens, key heads, head_dim] -> [pack tokens, key heads, head_dim], in one collective."""
        if self._pack_order is None:
            return key, value
        both = self._peers.gather(torch.cat([key, value], dim=-1), self._pack_order)
        key, value = both.split([key.shape[-1], value.shape[-1]], dim=-1)
        return key, value
