"""Splits off `data.eval_fraction`, as a pure function of the examples. The driver does it once for all workers."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from raytrain_app.data.batching.sampler import eval_order, held_out, held_out_count
from raytrain_app.data.cache.checksummed import release_pages
from raytrain_app.data.cache.digests import combined_by_row, example_digests
from raytrain_app.data.dataset import Examples
from raytrain_app.data.tokenize.vocabulary import Vocabulary
from raytrain_app.errors import JobError
from raytrain_app.run.migrations.rules import keeps_copies_together

Numbers = NDArray[np.intp]


def split_off_eval(
    examples: Examples, fraction: float, vocabulary: Vocabulary, by_task: bool = False
) -> dict[str, Examples]:
    """Returns the `train` and `eval` sides. All the examples of a row are on one side.

    With `by_task`, rows are copies only if all their columns are equal, since an environment writes the prompts.
    """
    _, row_starts, row_of_example = np.unique(examples.row_numbers(), return_index=True, return_inverse=True)
    rows = len(row_starts)
    count = held_out_count(rows, fraction)
    if count >= rows:
        raise JobError(f"data.eval_fraction: {fraction} leaves no row to train on; lower it or add rows.")
    if keeps_copies_together(vocabulary.tokenisation):
        categories = [examples.sources()[row_starts]]
        if len(vocabulary.labels) > 1 and (examples.lengths("labels") == 1).all():
            categories.append(examples.classes()[row_starts])
        digests = _task_digests(examples) if by_task else _input_digests(examples)
        is_held_out = _held_out_rows(digests, categories, count)
    else:
        is_held_out = held_out(rows, fraction)
    in_eval = is_held_out[row_of_example]
    sides = {"train": ~in_eval, "eval": in_eval}
    return {name: examples.only(side) for name, side in sides.items()}


def _held_out_rows(digests: NDArray[np.uint64], categories: list[NDArray[np.int32]], count: int) -> NDArray[np.bool_]:
    """Marks about `count` rows. Rows of equal digest stay together, and each value of a category keeps a row."""
    places = _places_in_line(digests)
    sizes = np.bincount(places, minlength=len(digests))
    is_free = sizes > 0
    for values in categories:
        _, value_of_row = np.unique(values, return_inverse=True)
        last_places = np.zeros(value_of_row.max() + 1, np.intp)
        np.maximum.at(last_places, value_of_row, places)
        is_free[last_places] = False
    if not is_free.any():
        raise JobError(
            "data.eval_fraction: no row can be held out, since copies of a row stay together, and each source and "
            "class keeps a row to train on; add other rows, or give data.eval instead."
        )
    return _first_that_fit(np.flatnonzero(is_free), sizes, count)[places]


def _places_in_line(digests: NDArray[np.uint64]) -> Numbers:
    """Returns each row's place in the order of holding out. A copy shares the place of its first occurrence."""
    _, firsts, group_of_row = np.unique(digests, return_index=True, return_inverse=True)
    places = np.empty(len(digests), np.intp)
    places[eval_order(len(digests))] = np.arange(len(digests))
    return places[firsts[group_of_row]]


def _first_that_fit(candidates: Numbers, sizes: Numbers, count: int) -> NDArray[np.bool_]:
    """Takes each candidate in turn unless it would pass `count` rows. If none fits, takes the smallest."""
    is_taken = np.zeros(len(sizes), bool)
    room = max(count, sizes[candidates].min())
    while True:
        candidates = candidates[sizes[candidates] <= room]
        if not len(candidates):
            return is_taken
        totals = sizes[candidates].cumsum()
        taken = np.searchsorted(totals, room, side="right")
        is_taken[candidates[:taken]] = True
        room -= totals[taken - 1]
        candidates = candidates[taken:]


def _task_digests(examples: Examples) -> NDArray[np.uint64]:
    return np.frombuffer(b"".join(hashlib.sha256(task.encode()).digest()[:8] for task in examples.tasks()), "<u8")


def _input_digests(examples: Examples) -> NDArray[np.uint64]:
    """Returns a hash of each row's tokens and images. A collision only keeps two more rows together."""
    by_batch = []
    for batch in examples.record_batches():
        by_batch.append(np.frombuffer(b"".join(example_digests(batch)), "<u8"))
        release_pages()
    return combined_by_row(examples, np.concatenate(by_batch))
