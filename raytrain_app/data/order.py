"""Which examples a step takes: a pure function of seed, epoch and step, so no layout can change it."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Order:
    examples: int
    batch_size: int
    shuffle: bool
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.examples / self.batch_size)

    def rows(self, step: int) -> list[int]:
        """Steps count from 1. An epoch's last step may be short."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        start = index * self.batch_size
        stop = min(start + self.batch_size, self.examples)
        if not self.shuffle:
            return list(range(start, stop))
        return _permutation(self.examples, self.seed, epoch)[start:stop].tolist()


@lru_cache(maxsize=1)
def _permutation(examples: int, seed: int, epoch: int) -> NDArray[np.intp]:
    # NumPy keeps a bit generator's raw stream the same across releases, but not its shuffles.
    return np.argsort(np.random.PCG64([seed, epoch]).random_raw(examples), kind="stable")


def held_out(rows: int, fraction: float) -> NDArray[np.bool_]:
    """Which rows are the eval set. No seed has a say, so runs that differ in theirs can be compared."""
    chosen = np.zeros(rows, bool)
    chosen[np.argsort(np.random.PCG64([0, 0, 1]).random_raw(rows), kind="stable")[: max(1, round(fraction * rows))]] = 1
    return chosen
