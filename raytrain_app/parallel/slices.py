"""Splits a pack between context-parallel ranks, with zigzag load balancing.

Each example is cut into two pieces per rank, and rank r takes the r-th from the front and the r-th
from the back. Late tokens attend to more keys than early ones, so that evens out the work.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Piece:
    example: int
    positions: range  # within the example


FILLER = Piece(example=0, positions=range(1))  # pads a short slice; nothing reads its result


@dataclass(frozen=True)
class Slices:
    examples: list[range]  # where each example lies in the pack
    pieces: list[list[Piece]]  # by rank; every rank's pieces add up to the same length

    @classmethod
    def of(cls, lengths: Sequence[int], ranks: int) -> "Slices":
        pieces: list[list[Piece]] = [[] for _ in range(ranks)]
        turn = 0  # whose turn it is for a left-over token, so that totals differ by one at most
        for example, length in enumerate(lengths):
            front, back = 0, length
            for rank in range(ranks):
                share = length // ranks
                if (rank - turn) % ranks < length % ranks:
                    share += 1
                early = range(front, front + share // 2)
                late = range(back - (share + 1) // 2, back)
                front, back = early.stop, late.start
                parts = [range(early.start, late.stop)] if front == back else [early, late]
                pieces[rank] += [Piece(example, part) for part in parts if part]
            turn = (turn + length) % ranks
        if turn:
            for rank in range(turn, ranks):
                pieces[rank].append(FILLER)
        ends = accumulate(lengths)
        return cls([range(end - length, end) for end, length in zip(ends, lengths, strict=True)], pieces)

    def indices(self, ranks: Sequence[int]) -> NDArray[np.int64]:
        """Returns the index in the pack of each token that these ranks hold, or -1 for a filler."""
        return np.concatenate([self._indices(piece) for rank in ranks for piece in self.pieces[rank]])

    def pack_order(self) -> NDArray[np.intp]:
        """Returns the indices that put all ranks' concatenated slices back in the pack's order."""
        indices = self.indices(range(len(self.pieces)))
        return np.argsort(indices)[np.count_nonzero(indices < 0) :]

    def _indices(self, piece: Piece) -> NDArray[np.int64]:
        if piece is FILLER:
            return np.array([-1])
        return self.examples[piece.example].start + np.arange(piece.positions.start, piece.positions.stop)
