"""Attention of one new token of each sequence to that sequence's blocks.

The queries travel to the blocks, and not the blocks to the queries. So no key is copied or padded, and a block that
many sequences share is read once for all of them. Only the scores are laid out by sequence, for the softmax.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_app.model.packed.attention.spans import Scoring, is_hidden, softmax
from raytrain_app.model.packed.cache.store import BLOCK_TOKENS, KeyValueStore, Slots, write
from raytrain_app.parallel.transfer import to_device

_DENSE = 0.5  # the share of a range of blocks that must be in use for reading all of it to beat gathering


@dataclass(frozen=True)
class _Tier:
    """Blocks that have about the same number of readers. Each block and reader together make one entry."""

    blocks: slice | Tensor
    readers: int  # for each block, including padding
    entries: slice

    def of(self, pool: Tensor) -> Tensor:
        return pool[self.blocks] if isinstance(self.blocks, slice) else pool.index_select(0, self.blocks)


class BlockReading:
    """Which sequence reads which block. It holds for as many steps as the blocks have room for."""

    def __init__(self, tables: Sequence[Sequence[int]], device: torch.device) -> None:
        self.width = max(map(len, tables))
        padded = np.zeros((len(tables), self.width), np.int64)
        cells_of: dict[int, list[int]] = defaultdict(list)  # by block, its places in the flattened table
        for row, table in enumerate(tables):
            padded[row, : len(table)] = table
            for column, block in enumerate(table):
                cells_of[block].append(row * self.width + column)
        by_readers: dict[int, list[int]] = defaultdict(list)
        for block, cells in sorted(cells_of.items()):
            by_readers[(len(cells) - 1).bit_length()].append(block)

        self.tiers: list[_Tier] = []
        cell_of_entry: list[int] = []  # -1 for padding
        for blocks in by_readers.values():
            readers = max(len(cells_of[block]) for block in blocks)
            whole_range = range(blocks[0], blocks[-1] + 1)
            is_dense = len(blocks) >= _DENSE * len(whole_range)
            in_tier = set(blocks)
            first = len(cell_of_entry)
            for block in whole_range if is_dense else blocks:
                cells = cells_of[block] if block in in_tier else []
                cell_of_entry += cells + [-1] * (readers - len(cells))
            taken = slice(whole_range.start, whole_range.stop) if is_dense else to_device(np.array(blocks), device)
            self.tiers.append(_Tier(taken, readers, slice(first, len(cell_of_entry))))

        cells_in_order = np.array(cell_of_entry)
        entry_of_cell = np.full(padded.size, -1)
        entry_of_cell[cells_in_order[cells_in_order >= 0]] = np.flatnonzero(cells_in_order >= 0)
        self.table = to_device(padded, device)
        self.cell_of_entry = to_device(cells_in_order.clip(min=0), device)
        self.row_of_entry = self.cell_of_entry // self.width
        self.entry_of_cell = to_device(entry_of_cell.clip(min=0), device)
        self.entries_by_row = to_device(entry_of_cell[entry_of_cell >= 0], device)
        self.row_starts = to_device(np.array([0, *accumulate(map(len, tables))][:-1]), device)

    def scores(self, query: Tensor, keys: Tensor) -> Tensor:
        """Multiplies [sequences, heads, head_dim] with a pool. Returns [sequences, heads, width * BLOCK_TOKENS]."""
        by_entry = self._multiply(query.index_select(0, self.row_of_entry), keys, _scores)
        by_cell = by_entry.index_select(0, self.entry_of_cell).unflatten(0, (-1, self.width))
        return by_cell.transpose(1, 2).flatten(2)

    def weighted_sum(self, weights: Tensor, values: Tensor) -> Tensor:
        """Takes weights in the shape of `scores`. Returns [sequences, heads, head_dim]."""
        by_cell = weights.unflatten(2, (self.width, BLOCK_TOKENS)).transpose(1, 2).flatten(0, 1)
        by_entry = self._multiply(by_cell.index_select(0, self.cell_of_entry), values, torch.bmm)
        summed = F.embedding_bag(self.entries_by_row, by_entry.flatten(1), self.row_starts, mode="sum")
        return summed.unflatten(1, by_entry.shape[1:])

    def _multiply(self, by_entry: Tensor, pool: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Multiplies each entry's [heads, in] with its block. Returns [entries, heads, out]."""
        _, heads, size = by_entry.shape
        key_heads = pool.shape[1]
        products = []
        for tier in self.tiers:
            blocks = tier.of(pool)
            grouped = by_entry[tier.entries].view(len(blocks), tier.readers, key_heads, -1, size).transpose(1, 2)
            matrices = blocks.flatten(0, 1)
            product = multiply(grouped.reshape(len(matrices), -1, size), matrices)
            by_reader = product.view(len(blocks), key_heads, tier.readers, -1).transpose(1, 2)
            products.append(by_reader.reshape(len(blocks) * tier.readers, heads, -1))
        return products[0] if len(products) == 1 else torch.cat(products)


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Multiplies into fp32, as fused attention does. In 16 bits, large scores would lose their differences."""
    if queries.is_cuda and queries.dtype != torch.float32:
        return torch.bmm(queries, keys.mT, out_dtype=torch.float32)
    return torch.bmm(queries.float(), keys.float().mT)


class CachedSpans:
    """Takes the place of `Spans` in a decoding step. This is not a dataclass, or FSDP would search it for tensors."""

    full = None
    causal = True

    def __init__(
        self,
        store: KeyValueStore,
        reading: BlockReading,
        last: Tensor,  # [sequences]: the index of the last token that each query sees, which is its own unless cross
        is_cross: bool = False,
        chunk: int | None = None,
    ) -> None:
        self.is_cross = is_cross
        self.positions = last[None]
        self._store = store
        self._reading = reading
        self._slots = Slots(reading.table.gather(1, last[:, None] // BLOCK_TOKENS)[:, 0], last % BLOCK_TOKENS)
        self._indices = torch.arange(reading.width * BLOCK_TOKENS, device=last.device)
        self._offsets = self._indices - last[:, None]  # key position - query position
        self._first_seen: Tensor | None = None
        self._masks: dict[int | None, Tensor] = {}
        if chunk:
            self.in_chunks = copy(self)
            self.in_chunks._first_seen = last // chunk * chunk
            self.in_chunks._masks = {}

    def gather(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Stores the new tokens' keys and values, and returns the pools."""
        keys, values = self._store.next_pools(key, value)
        if not self.is_cross:
            write(keys, self._slots, key)
            write(values, self._slots, value)
        return keys, values

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        scores = self._reading.scores(query, keys).mul_(scoring.scale)
        if scoring.cap is not None:
            scores = torch.tanh(scores / scoring.cap) * scoring.cap
        if scoring.bias is not None:
            reach = len(scoring.bias) // 2
            scores += F.embedding(self._offsets.clamp(-reach, reach) + reach, scoring.bias).transpose(1, 2)
        scores += self._mask(scoring.window)
        weights = softmax(scores[:, :, None], scoring.sinks)[:, :, 0]
        return self._reading.weighted_sum(weights.to(values.dtype), values)

    def _mask(self, window: int | None) -> Tensor:
        """Returns what is added to the scores: [sequences, 1, keys]."""
        if window not in self._masks:
            hidden = is_hidden(self._offsets, True, window)
            if self._first_seen is not None:
                hidden |= self._indices < self._first_seen[:, None]
            self._masks[window] = torch.where(hidden, -torch.inf, 0.0)[:, None]
        return self._masks[window]
