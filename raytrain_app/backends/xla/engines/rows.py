"""Packs a decoder's examples into rows, in micro-batches of at most two shapes, since XLA compiles each shape anew.

Attention is given segment ids in place of spans, which change with every pack.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np

from raytrain_app.backends.xla.engines.shapes import Arrays
from raytrain_app.data.examples import IGNORED, Example

_STEP = 64  # a row's length is a multiple of this
_LONGEST_ROW = 2048  # unless an example is longer: attention costs more in a longer row, however short its examples
_TOKENS_PER_MICRO_BATCH = 32  # what gathering the weights once more is taken to cost, for each device

Shape = tuple[int, int]  # the rows of all devices, and their length
Placing = tuple[Shape, list[list[int]]]  # a micro-batch's shape, and the lengths of the examples in each row


class PackedRows(list[Example]):
    """A micro-batch's examples, and their places."""

    def __init__(self, shape: Shape, rows: Sequence[Sequence[Example]] = ()) -> None:
        super().__init__(chain(*rows))
        self.shape = shape
        self.rows = rows

    def arrays(self, own: range) -> Arrays:
        """Fills in the rows that are a host's `own`. Padding is segment 0, and has no targets."""
        arrays = {name: np.zeros(self.shape, np.int64) for name in ("input_ids", "position_ids", "segments")}
        arrays["targets"] = np.full(self.shape, IGNORED, np.int64)
        for row, examples in zip(own, self.rows[own.start : own.stop], strict=False):
            ends = accumulate(example.tokens for example in examples)
            for segment, (example, end) in enumerate(zip(examples, ends, strict=True), 1):
                values: list[np.ndarray] = [
                    example.input_ids,
                    np.arange(example.tokens),
                    np.array(segment),
                    example.next_tokens(),
                ]
                for array, value in zip(arrays.values(), values, strict=True):
                    array[row, end - example.tokens : end] = value
        return arrays


@dataclass(frozen=True)
class RowShapes:
    devices: int
    main: Shape  # which holds the longest example
    rest: Shape  # for what a step has left over

    @classmethod
    def fitted(cls, steps: Sequence[Sequence[int]], longest: int, devices: int, micro_tokens: int) -> "RowShapes":
        """Chooses the shapes that compute the fewest tokens over `steps`, each the lengths of a step's examples."""

        def cost(shapes: "RowShapes") -> int:
            return sum(shapes._cost(shapes._placings(step)) for step in steps)

        least = _STEP * math.ceil(longest / _STEP)
        lengths = range(_STEP, max(least, min(micro_tokens, _LONGEST_ROW)) + 1, _STEP)
        # The flash kernel takes a device's rows two at a time.
        shapes = [(devices, length) for length in lengths]
        shapes += [(devices * rows, lengths[-1]) for rows in range(2, micro_tokens // lengths[-1] + 1, 2)]
        mains = [shape for shape in shapes if shape[1] >= longest]
        best = min((cls(devices, shape, shape) for shape in mains), key=cost)
        for _ in range(2):
            best = min([best, *(cls(devices, best.main, shape) for shape in shapes)], key=cost)
            best = min([best, *(cls(devices, shape, best.rest) for shape in mains)], key=cost)
        return best

    @property
    def shapes(self) -> list[Shape]:
        return list(dict.fromkeys((self.main, self.rest)))

    def packs(self, examples: Sequence[Example]) -> list[PackedRows]:
        by_length: dict[int, list[Example]] = {}
        for example in examples:
            by_length.setdefault(example.tokens, []).append(example)
        return [
            PackedRows(shape, [[by_length[length].pop() for length in row] for row in rows])
            for shape, rows in self._placings([example.tokens for example in examples])
        ]

    def _placings(self, lengths: Sequence[int]) -> list[Placing]:
        """Fills the main shape until the end, and then the other in place of the last one, if that costs less."""
        placings = _filled(lengths, self.main)
        last = list(chain(*placings[-1][1]))
        if max(last) > self.rest[1]:
            return placings
        return placings[:-1] + min(placings[-1:], _filled(last, self.rest), key=self._cost)

    def _cost(self, placings: Sequence[Placing]) -> int:
        return sum(math.prod(shape) + self.devices * _TOKENS_PER_MICRO_BATCH for shape, _ in placings)


def _filled(lengths: Sequence[int], shape: Shape) -> list[Placing]:
    """Fills one row after another, always with the longest example that still fits."""
    left = sorted(lengths)
    rows = []
    while left:
        row = [left.pop()]
        room = shape[1] - row[0]
        while fitting := bisect_right(left, room):
            row.append(left.pop(fitting - 1))
            room -= row[-1]
        rows.append(row)
    return [(shape, rows[start : start + shape[0]]) for start in range(0, len(rows), shape[0])]
