"""The states of a hybrid's mixers. They stay in `transformers`' own cache, which the mixers' own code updates."""

import copy
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from raytrain_app.parallel.compat import pytree
from raytrain_app.parallel.transfer import to_device

_STATES = ("conv_states", "recurrent_states")
Mix = Callable[[Cache, Sequence[Tensor]], Tensor]  # runs a mixer on inputs of [sequences, tokens, ...]


class MixerState(NamedTuple):
    """One sequence's state: a row of a cache."""

    cache: Cache
    row: int = 0


class StatefulBatches:
    """A pack as batches of equally long sequences, each batch with its cache. It takes the place of `Sequences`."""

    def __init__(self, caches: Sequence[Cache], shapes: Sequence[tuple[int, int]]) -> None:
        """Each shape is a batch's sequences and their length."""
        self._caches = caches
        self._shapes = shapes

    def mix(self, mixer: Mix, inputs: Sequence[Tensor]) -> Tensor:
        """Runs a mixer on each batch. The inputs and the result are [pack tokens, ...]."""
        sizes = [sequences * length for sequences, length in self._shapes]
        by_batch = zip(*(rows.split(sizes) for rows in inputs), strict=True)
        outputs = [
            mixer(cache, [rows.unflatten(0, shape) for rows in parts]).flatten(0, 1)
            for cache, shape, parts in zip(self._caches, self._shapes, by_batch, strict=True)
        ]
        return torch.cat(outputs)


def tensors_of(cache: Cache) -> Iterator[Tensor]:
    for layer in cache.layers:
        for name in _STATES:
            yield from (leaf for leaf in pytree.tree_leaves(getattr(layer, name, None)) if leaf is not None)


def stacked(states: Sequence[MixerState]) -> Cache:
    """Returns a new cache, with a copy of each state as a row."""
    parts = []
    for _, group in groupby(states, lambda state: id(state.cache)):
        members = list(group)
        tensors = list(tensors_of(members[0].cache))
        rows = to_device(np.array([state.row for state in members]), tensors[0].device)
        parts.append([tensor.index_select(0, rows) for tensor in tensors])
    first = states[0].cache
    joined = {id(old): torch.cat(new) for old, *new in zip(tensors_of(first), *parts, strict=True)}
    return copy.deepcopy(first, memo=joined)  # the memo puts each new tensor in the place of an old one
