"""Keys and values in blocks of a fixed number of tokens, so that sequences can share them and end at any time."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raytrain_app.parallel.transfer import to_device

BLOCK_TOKENS = 32
POOL_GROWTH = 1.25


@dataclass(frozen=True)
class Slots:
    """The places of some tokens in the store."""

    blocks: Tensor  # [tokens]
    offsets: Tensor  # [tokens]

    @classmethod
    def of(cls, numbers: list[int], device: torch.device) -> "Slots":
        """Takes each place as `block * BLOCK_TOKENS + offset`."""
        blocks, offsets = np.divmod(np.array(numbers, np.int64), BLOCK_TOKENS)
        return cls(to_device(blocks, device), to_device(offsets, device))


class KeyValueStore:
    """Each attention call of a forward pass has its own pools, of [blocks, key heads, BLOCK_TOKENS, head_dim].

    Calls are told apart by their order, since a model may run one module several times. The pools take their shapes
    from the first keys that they see, and grow as they are needed.
    """

    def __init__(self) -> None:
        self._pools: list[list[Tensor]] = []
        self._calls = 0

    @property
    def bytes_per_block(self) -> int:
        return sum(pool.shape[1:].numel() * pool.itemsize for pools in self._pools for pool in pools)

    def begin_pass(self) -> None:
        self._calls = 0

    def next_pools(self, key: Tensor, value: Tensor) -> list[Tensor]:
        """Returns the pools of the pass's next attention call, given its [tokens, key heads, head_dim]."""
        if self._calls == len(self._pools):
            self._pools.append([new.new_zeros(0, new.shape[1], BLOCK_TOKENS, new.shape[2]) for new in (key, value)])
        self._calls += 1
        return self._pools[self._calls - 1]

    def reserve(self, blocks: int) -> None:
        """Grows the pools one at a time. New blocks are zeros, since attention multiplies even hidden values."""
        for pools in self._pools:
            for index, pool in enumerate(pools):
                if len(pool) < blocks:
                    pools[index] = pool.new_zeros(int(blocks * POOL_GROWTH), *pool.shape[1:])
                    pools[index][: len(pool)] = pool

    def copy(self, sources: Slots, targets: Slots) -> None:
        for pools in self._pools:
            for pool in pools:
                write(pool, targets, read(pool, sources))

    def clear(self) -> None:
        """Frees the blocks, and keeps their shapes."""
        self._pools = [[pool.new_zeros(0, *pool.shape[1:]) for pool in pools] for pools in self._pools]


def read(pool: Tensor, slots: Slots) -> Tensor:
    """Returns [tokens, key heads, head_dim]."""
    return pool[slots.blocks, :, slots.offsets]


def write(pool: Tensor, slots: Slots, rows: Tensor) -> None:
    pool[slots.blocks, :, slots.offsets] = rows


@dataclass(frozen=True)
class Remembering:
    """Stores the keys and values of a pack, and appends those of the earlier tokens that the pack attends to."""

    store: KeyValueStore
    rows: Tensor  # the pack's token for each of `targets`; a token may be stored in several places
    targets: Slots
    earlier: Slots

    def __call__(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        extended = []
        for pool, new in zip(self.store.next_pools(key, value), (key, value), strict=True):
            write(pool, self.targets, new.index_select(0, self.rows))
            extended.append(torch.cat([new, read(pool, self.earlier)]) if len(self.earlier.blocks) else new)
        return extended[0], extended[1]
