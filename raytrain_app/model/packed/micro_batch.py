"""A micro-batch: one rank's input to one forward pass. Each model kind has a collator that makes it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from transformers import PretrainedConfig

from raytrain_app.data.batching.packing import Pack
from raytrain_app.data.examples import IGNORED, Example
from raytrain_app.model.packed.attention.spans import PORTABLE, Kernels, Spans
from raytrain_app.model.packed.cache.states import StatefulBatches
from raytrain_app.model.packed.mixers.sequences import Sequences
from raytrain_app.parallel.context import ContextParallelGroup
from raytrain_app.parallel.slices import Slices
from raytrain_app.parallel.transfer import to_device


class Targets(NamedTuple):
    ids: torch.Tensor  # [targets]
    counts: torch.Tensor  # [targets]: how many examples have that target at that position


@dataclass(frozen=True)
class TokenValues:
    """A value for each target of each example, as far as this context-parallel rank holds them."""

    values: torch.Tensor  # [values], float64
    owners: np.ndarray  # [values]: the index of the target's example in the micro-batch
    positions: np.ndarray  # [values]: the index of the target in its example's `next_tokens`
    examples: int
    context: ContextParallelGroup

    def sum_by_example(self, values: torch.Tensor | None = None) -> torch.Tensor:
        """Sums the values, or others in their order, by example and over all context-parallel ranks: [examples]."""
        values = self.values if values is None else values
        owners = to_device(self.owners, values.device)
        return self.context.sum(values.new_zeros(self.examples).index_add(0, owners, values))

    def split_by_example(self) -> tuple[torch.Tensor, ...]:
        return self.values.detach().split(np.bincount(self.owners, minlength=self.examples).tolist())


class PendingInputs(Protocol):
    """Inputs of the model that background threads may still be making."""

    def wait(self) -> object: ...

    def on(self, device: torch.device, dtype: torch.dtype) -> dict[str, torch.Tensor]: ...


@dataclass(frozen=True)
class MicroBatch:
    inputs: dict[str, Any]  # the model's keyword arguments; tokens are [1, slice tokens]
    scored: torch.Tensor  # [targets]: the positions whose next token is a target; a shared position may have several
    targets: torch.Tensor  # [targets]
    counts: torch.Tensor  # [targets]: how many examples have that target at that position
    # Every example's every target in this rank's slice. These stay on the host until an objective needs them.
    owners: np.ndarray  # the example's index in `pack`
    entries: np.ndarray  # the index in `targets`
    positions: np.ndarray  # the index in the example's `next_tokens`
    pack: Pack
    context: ContextParallelGroup
    sequences: Sequences  # the examples of a decoder, for the layers that need them whole
    pending: PendingInputs | None = None

    def by_example(self, values: torch.Tensor) -> TokenValues:
        """Repeats a value for each of `targets` for every example that has the target."""
        repeated = values.double()[to_device(self.entries, values.device)]
        return TokenValues(repeated, self.owners, self.positions, len(self.pack), self.context)

    @property
    def fewest_tokens(self) -> int:
        """Returns the length of this rank's shortest input sequence."""
        return min(self.inputs[name].shape[1] for name in ("input_ids", "decoder_input_ids") if name in self.inputs)


@dataclass(frozen=True)
class CachedPass:
    """A generator's input to one forward pass, whose spans and mixers read and write its cache."""

    inputs: dict[str, Any]
    sequences: StatefulBatches
    pending: PendingInputs | None = None


@dataclass(frozen=True)
class Collator(ABC):
    config: PretrainedConfig
    example_class: type[Example]
    device: torch.device
    context: ContextParallelGroup = field(default_factory=ContextParallelGroup)
    kernels: Kernels = PORTABLE
    share_prefixes: bool = False
    keep_tails: bool = False  # every token counts in a mixture's load and balancing loss, even after the last target
    augment: Collection[str] = ()

    def __call__(self, pack: Pack) -> MicroBatch:
        # A rank with no examples still has to join every collective, so it gets an example without targets.
        return self._collate(pack or [self.example_class.without_targets()])

    @abstractmethod
    def _collate(self, pack: Pack) -> MicroBatch: ...

    def _with_targets(
        self, inputs: dict[str, Any], pack: Pack, slices: Slices, places: Sequence[np.ndarray]
    ) -> MicroBatch:
        """Adds the targets in this rank's slice. `places` has, for each example, its positions' indices in the pack."""
        # Labels are shifted within each example and before the split, so no target crosses a join or is lost at a cut.
        labels = np.concatenate([each.next_tokens()[: len(own)] for each, own in zip(pack, places, strict=True)])
        owners = np.repeat(np.arange(len(pack)), list(map(len, places)))
        indices = np.concatenate(places)
        in_slice = self._in_slice(slices)
        is_scored = (labels != IGNORED) & (in_slice[indices] >= 0)
        position_and_label = in_slice[indices[is_scored]] << 32 | labels[is_scored]
        keys, entries, counts = np.unique(position_and_label, return_inverse=True, return_counts=True)
        scored = self._tensor(keys >> 32)
        targets = self._tensor(keys & 0xFFFFFFFF)
        sequences = Sequences(slices, places, self.context, self.device)
        positions = np.concatenate([np.arange(len(own)) for own in places])
        return MicroBatch(
            inputs=inputs,
            scored=scored,
            targets=targets,
            counts=self._tensor(counts),
            owners=owners[is_scored],
            entries=entries,
            positions=positions[is_scored],
            pack=pack,
            context=self.context,
            sequences=sequences,
        )

    def _in_slice(self, slices: Slices) -> np.ndarray:
        """Returns the index in this rank's slice of each of the pack's tokens, or -1 if another rank holds it."""
        held = slices.indices(self.context.local_ranks)
        in_slice = np.full(slices.examples[-1].stop + 1, -1)  # the last entry is for a filler token
        in_slice[held] = np.arange(len(held))
        return in_slice

    def _spans(self, queries: Slices, keys: Slices, causal: bool, **options: Any) -> Spans:
        return Spans(queries, keys, causal, self.context, self.device, self.kernels, **options)

    def _row(self, slices: Slices, by_example: list[np.ndarray]) -> torch.Tensor:
        """Returns this rank's slice of the concatenated examples: [1, slice tokens]."""
        whole = np.concatenate([*by_example, [0]])  # the last entry is for a filler token
        return self._tensor(whole[slices.indices(self.context.local_ranks)]).unsqueeze(0)

    def _tensor(self, values: np.ndarray) -> torch.Tensor:
        return to_device(values, self.device)
