"""A pack as whole examples, each with its own tokens in order, which is how a token mixer has to see it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raytrain_app.parallel.context import ContextParallelGroup
from raytrain_app.parallel.exchange import all_to_all, repeat_rows
from raytrain_app.parallel.slices import Slices
from raytrain_app.parallel.transfer import to_device

Indices = NDArray[np.int64]

# A batch may hold this many padding tokens, which take about as long as one more call of the mixer.
MOST_PADDING = {"cpu": 48, "cuda": 1024}


@dataclass(frozen=True)
class Route:
    """Fetches rows from the ranks of a context-parallel group."""

    context: ContextParallelGroup
    outgoing: Tensor  # this rank's rows that the group's ranks want, rank by rank
    sent: list[int]
    received: list[int]
    order: Tensor  # puts the received rows into the order that this rank wants

    @classmethod
    def of(cls, wanted: Sequence[Indices], context: ContextParallelGroup, device: torch.device) -> "Route":
        """Plans a fetch. For each rank, `wanted` has [rows, 2]: the rank that holds each row, and its index there."""
        rank = context.local_ranks[0] if context.group else 0
        outgoing = [rows[rows[:, 0] == rank, 1] for rows in wanted]
        holders = wanted[rank][:, 0]
        received = np.bincount(holders, minlength=len(wanted)).tolist()
        order = to_device(np.argsort(np.argsort(holders, kind="stable")), device)
        return cls(context, to_device(np.concatenate(outgoing), device), list(map(len, outgoing)), received, order)

    def __call__(self, rows: Tensor) -> Tensor:
        rows = repeat_rows(rows, self.outgoing)
        if self.context.group is None:
            return rows
        rows = all_to_all(rows, self.sent, self.received, self.context.group, self.context.waiting)
        return rows.index_select(0, self.order)


@dataclass(frozen=True)
class Batches:
    """Whole examples as a few batches, padded on the right, where no causal mixer's output depends on the padding."""

    shapes: list[tuple[int, int]]  # each batch's examples and length
    padded: Tensor  # the row at each place of the flattened batches; padding repeats its example's last row
    unpadded: Tensor  # each row's place in the flattened batches

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Batches":
        """Groups examples of similar length. The longest must come first."""
        most_padding = MOST_PADDING["cpu" if device.type == "cpu" else "cuda"]
        groups: list[list[int]] = []
        for length in lengths:
            if not groups or sum(groups[-1][0] - each for each in [*groups[-1], length]) > most_padding:
                groups.append([])
            groups[-1].append(length)
        widths = [group[0] for group in groups for _ in group]
        rows, places = (np.cumsum([0, *sizes[:-1]]) for sizes in (lengths, widths))
        padded = [row + np.arange(width).clip(max=n - 1) for row, width, n in zip(rows, widths, lengths, strict=True)]
        unpadded = [place + np.arange(length) for place, length in zip(places, lengths, strict=True)]
        shapes = [(len(group), group[0]) for group in groups]
        return cls(shapes, to_device(np.concatenate(padded), device), to_device(np.concatenate(unpadded), device))

    def split(self, rows: Tensor) -> list[Tensor]:
        """Turns [tokens, ...] into batches of [examples, length, ...]."""
        parts = rows.index_select(0, self.padded).split([examples * length for examples, length in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def join(self, batches: Sequence[Tensor]) -> Tensor:
        return torch.cat([batch.flatten(0, 1) for batch in batches]).index_select(0, self.unpadded)


class Sequences:
    """Deals a pack's examples out to the context-parallel ranks. A shared prefix is repeated for each example.

    Nothing is worked out until a mixer asks. This is not a dataclass, or FSDP would search it for tensors.
    """

    def __init__(
        self, slices: Slices, places: Sequence[Indices], context: ContextParallelGroup, device: torch.device
    ) -> None:
        """`places` has, for each example, its tokens' indices in the pack."""
        self._slices = slices
        self._places = places
        self._context = context
        self._device = device

    @cached_property
    def in_slice(self) -> tuple[Indices, Indices]:
        """Every example's every token in this rank's slice: the example's index, and the token's in the slice."""
        held = self._slices.indices(self._context.local_ranks)
        rows = np.full(self._slices.examples[-1].stop + 1, -1)  # the last entry is for a filler token
        rows[held] = np.arange(len(held))
        rows = rows[np.concatenate(self._places)]
        owners = np.repeat(np.arange(len(self._places)), list(map(len, self._places)))
        return owners[rows >= 0], rows[rows >= 0]

    @cached_property
    def lengths(self) -> list[int]:
        """The lengths of this rank's examples, longest first."""
        rank = self._context.local_ranks[0] if self._context.group else 0
        return list(map(len, self._dealt[rank]))

    @cached_property
    def batches(self) -> Batches:
        return Batches.of(self.lengths, self._device)

    @cached_property
    def boundaries(self) -> dict[str, Tensor]:
        return boundaries_of(self.lengths, self._device)

    @cached_property
    def gather(self) -> Route:
        """Turns this rank's slice of the pack into its whole examples, one after another."""
        return self._route(self._sliced, [np.concatenate(examples) for examples in self._dealt])

    @cached_property
    def scatter(self) -> Route:
        """Turns whole examples back into slices. A shared token's row comes from one of its examples."""
        return self._route([np.concatenate(examples) for examples in self._dealt], self._sliced)

    @cached_property
    def _sliced(self) -> list[Indices]:
        """The tokens of each process's slice. A filler token is -1."""
        ranks = range(self._context.size)
        if not self._context.group:  # this process holds every slice
            return [self._slices.indices(ranks)]
        return [self._slices.indices([rank]) for rank in ranks]

    @cached_property
    def _dealt(self) -> list[list[Indices]]:
        """Each process's examples. A process without any gets one token, so that its mixer runs as the others' do."""
        dealt: list[list[Indices]] = [[] for _ in self._sliced]
        for example in sorted(self._places, key=len, reverse=True):
            min(dealt, key=lambda examples: sum(map(len, examples))).append(example)
        return [examples or [self._places[0][:1]] for examples in dealt]

    def _route(self, held: Sequence[Indices], wanted: Sequence[Indices]) -> Route:
        """Plans how each process gets the tokens that it wants from those that the processes hold."""
        holders = np.zeros((self._slices.examples[-1].stop + 1, 2), np.int64)  # the last entry is for a filler token
        for rank, tokens in enumerate(held):
            holders[tokens] = np.stack([np.full(len(tokens), rank), np.arange(len(tokens))], axis=1)
        return Route.of([holders[tokens] for tokens in wanted], self._context, self._device)


def boundaries_of(lengths: Sequence[int], device: torch.device) -> dict[str, Tensor]:
    """Returns the keyword arguments by which `transformers` tells a fused kernel where the examples of a row end."""
    return {
        "cu_seq_lens_q": to_device(np.cumsum([0, *lengths]), device, torch.int32),
        "seq_idx": to_device(np.repeat(np.arange(len(lengths)), lengths)[None], device, torch.int32),
    }
