"""Which block of the cache holds which tokens. Blocks form a tree, so that sequences with one beginning share them."""

import heapq
import math
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from raytrain_app.model.packed.cache.store import BLOCK_TOKENS

Copies = list[tuple[int, int]]  # slots whose keys and values are to be copied, from and to


def blocks_for(tokens: int) -> int:
    return math.ceil(tokens / BLOCK_TOKENS)


@dataclass(eq=False)
class _Block:
    number: int
    siblings: list["_Block"]  # the blocks that follow the same tokens, including this one
    tokens: list[int] = field(default_factory=list)
    children: list["_Block"] = field(default_factory=list)
    users: int = 1


@dataclass(eq=False)
class BlockTable:
    """One sequence's blocks. Only whole blocks are shared, so the sequence alone writes to its last."""

    context: Hashable  # what the keys depend on besides the tokens, such as images
    blocks: list[_Block] = field(default_factory=list)
    length: int = 0

    @property
    def numbers(self) -> list[int]:
        return [block.number for block in self.blocks]

    def slots(self, start: int, stop: int) -> list[int]:
        numbers = self.numbers
        return [numbers[at // BLOCK_TOKENS] * BLOCK_TOKENS + at % BLOCK_TOKENS for at in range(start, stop)]


class BlockTree:
    """Hands out the lowest free block, so that those in use stay close together."""

    def __init__(self) -> None:
        self.size = 0  # the blocks that the store must have
        self._free: list[int] = []
        self._first_blocks: dict[Hashable, list[_Block]] = {}

    @property
    def used(self) -> int:
        return self.size - len(self._free)

    def table_for(self, tokens: Sequence[int], context: Hashable) -> tuple[BlockTable, Copies]:
        """Returns a table with as many of the first tokens as are cached."""
        found = BlockTable(context)
        while found.length < len(tokens) and not found.length % BLOCK_TOKENS:
            wanted = tokens[found.length : found.length + BLOCK_TOKENS]
            matches = ((_common_length(block.tokens, wanted), block) for block in self._next_blocks(found))
            count, block = max(matches, key=operator.itemgetter(0), default=(0, None))
            if block is None or not count:
                break
            found.blocks.append(block)
            found.length += count
        return self.fork(found)

    def fork(self, other: BlockTable) -> tuple[BlockTable, Copies]:
        """Returns a table with the same tokens, which shares the whole blocks and copies the rest."""
        whole, rest = divmod(other.length, BLOCK_TOKENS)
        table = BlockTable(other.context, other.blocks[:whole], other.length - rest)
        for block in table.blocks:
            block.users += 1
        if rest:
            self.append(table, other.blocks[whole].tokens[:rest])
        sources, targets = (each.slots(other.length - rest, other.length) for each in (other, table))
        return table, list(zip(sources, targets, strict=True))

    def make_room(self, table: BlockTable, tokens: int) -> None:
        """Gives the table blocks for this many more tokens."""
        while len(table.blocks) < blocks_for(table.length + tokens):
            if not self._free:
                self._free.append(self.size)
                self.size += 1
            block = _Block(heapq.heappop(self._free), self._next_blocks(table))
            block.siblings.append(block)
            table.blocks.append(block)

    def append(self, table: BlockTable, tokens: Sequence[int]) -> None:
        """Records tokens whose keys are in the store, or will be before any others are read."""
        self.make_room(table, len(tokens))
        for token in tokens:
            table.blocks[table.length // BLOCK_TOKENS].tokens.append(token)
            table.length += 1

    def release(self, table: BlockTable) -> None:
        for block in table.blocks:
            block.users -= 1
            if not block.users:
                block.siblings.remove(block)
                heapq.heappush(self._free, block.number)
        if not self._first_blocks.get(table.context):
            self._first_blocks.pop(table.context, None)

    def _next_blocks(self, table: BlockTable) -> list[_Block]:
        return table.blocks[-1].children if table.blocks else self._first_blocks.setdefault(table.context, [])


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(takewhile(bool, map(operator.eq, first, second)))
