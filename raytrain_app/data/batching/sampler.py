"""Chooses each step's rows, as a pure function of seed and step, so that no layout can change them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from raytrain_app.config.schema.data import listed
from raytrain_app.config.schema.job import Job
from raytrain_app.errors import JobError

MAX_REPEATED_ROWS = 100_000_000  # that `repeat` may add to an epoch, whose order every worker holds


class Sampler(Protocol):
    @property
    def batch_size(self) -> int: ...

    @property
    def steps_per_epoch(self) -> int: ...

    def epoch(self, number: int) -> NDArray[np.intp]:
        """Returns the rows of a whole epoch, in order. Epochs count from 0."""

    def rows(self, step: int) -> list[int]:
        """Returns the rows of a step. Steps count from 1, and an epoch's last step may be short."""


def sampler_for(job: Job, rows_by_source: Sequence[int], repeats: Sequence[float] | None = None) -> Sampler:
    """Returns the job's sampler. `repeats` replaces the sources' own."""
    if not repeats:
        repeats = [source.repeat for source in listed(job.data.train)]
        check_repeats(rows_by_source, repeats)
    sources = tuple(zip(rows_by_source, repeats, strict=False))
    return Mixture(sources, job.train.batch_size, job.data.shuffle, job.seed)


def check_repeats(rows_by_source: Sequence[int], repeats: Sequence[float]) -> None:
    added = sum(rows * max(repeat - 1, 0) for rows, repeat in zip(rows_by_source, repeats, strict=False))
    if added > MAX_REPEATED_ROWS:
        raise JobError(
            f"data.train: repeat may add {MAX_REPEATED_ROWS:,} rows to an epoch at most; "
            "divide every source's repeat by one number, and multiply train.epochs by it."
        )


@dataclass(frozen=True)
class Mixture:
    """Takes each source's rows `repeat` times in an epoch. The fraction of a repeat is a new sample in each epoch."""

    sources: tuple[tuple[int, float], ...]  # each source's number of rows, and its repeat
    batch_size: int
    shuffle: bool
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(sum(drawn(rows, repeat) for rows, repeat in self.sources) / self.batch_size)

    def epoch(self, number: int) -> NDArray[np.intp]:
        return _order(self.sources, self.shuffle, self.seed, number)

    def rows(self, step: int) -> list[int]:
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        start = index * self.batch_size
        return self.epoch(epoch)[start : start + self.batch_size].tolist()


def drawn(rows: int, repeat: float) -> int:
    """Returns how many rows an epoch draws from a source. Even the smallest repeat draws one."""
    if not rows:
        return 0
    return max(1, round(rows * repeat))


@lru_cache(maxsize=1)
def _order(sources: tuple[tuple[int, float], ...], shuffle: bool, seed: int, epoch: int) -> NDArray[np.intp]:
    parts = []
    first = 0
    for position, (rows, repeat) in enumerate(sources):
        copies, more = divmod(drawn(rows, repeat), max(rows, 1))
        sample = np.sort(_permutation(rows, [seed, epoch, 2, position])[:more]) if more else np.arange(0)
        parts += [np.tile(np.arange(first, first + rows), copies), first + sample]
        first += rows
    order = np.concatenate(parts)
    return order[_permutation(len(order), [seed, epoch])] if shuffle else order


def _permutation(length: int, seed: list[int]) -> NDArray[np.intp]:
    # NumPy keeps a bit generator's raw stream the same across releases, but not its shuffles.
    return np.argsort(np.random.PCG64(seed).random_raw(length), kind="stable")


def eval_order(rows: int) -> NDArray[np.intp]:
    """Returns the order in which rows are held out. The job's seed has no effect, so that runs are comparable."""
    return _permutation(rows, [0, 0, 1])


def held_out_count(rows: int, fraction: float) -> int:
    return max(1, round(fraction * rows))


def held_out(rows: int, fraction: float) -> NDArray[np.bool_]:
    """Marks the rows of the eval split, as it is if no row is a copy or the last of its source or class."""
    chosen = np.zeros(rows, bool)
    chosen[eval_order(rows)[: held_out_count(rows, fraction)]] = True
    return chosen
