"""Counts the copies in a job's data, and leaves the eval rows that occur in training out of the scores."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from raytrain_app.config.schema.data import listed
from raytrain_app.config.schema.job import Job
from raytrain_app.data.cache.digests import Digests, row_digests
from raytrain_app.data.copies.exact import NONE, earlier_copies
from raytrain_app.data.dataset import Examples
from raytrain_app.data.preparation import Prepared
from raytrain_app.data.tokenize.stats import DataStats
from raytrain_app.errors import counted
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.run.folder import RunFolder
from raytrain_app.storage.location import storage_errors


def rows_are_comparable(job: Job) -> bool:
    """Tells whether equal rows are the same task. An environment may make another task of a row at every reset."""
    return not (job.online and job.online.environment)


def with_copies_counted(train: Prepared, digests: Digests, report: Report) -> Prepared:
    earlier = earlier_copies(digests)
    is_a_copy = earlier != NONE
    if not is_a_copy.any():
        return train
    first = int(is_a_copy.argmax())
    copy, original = _places(train.examples, first, earlier[first])
    count = int(is_a_copy.sum())
    what = "row is an exact copy" if count == 1 else "rows are exact copies"
    report(Notice(f"{count:,} training {what} ({copy} repeats {original}); raytrain audit lists and drops copies."))
    return _with_count(train, is_a_copy, lambda stats, count: replace(stats, copies=count))


def without_leaks(job: Job, held_out: Prepared, trained: Digests, report: Report) -> Prepared:
    """Leaves out the eval rows that have one of these digests.

    A score needs rows. So if all the eval rows are in training, or all those of a named source, then those stay.
    """
    examples = held_out.examples
    is_leaked = np.isin(row_digests(examples, job.has_reward_functions), trained)
    names = [source.name for source in listed(job.data.eval)]
    sources = examples.sources()[examples.row_starts()]
    for name in dict.fromkeys(filter(None, names)):
        is_of_source = np.isin(sources, [index for index, each in enumerate(names) if each == name])
        if is_leaked[is_of_source].all() and not is_leaked.all():
            report(_nothing_is_new(f"row of the eval source {name}"))
            is_leaked[is_of_source] = False
    if is_leaked.all():
        report(_nothing_is_new("eval row"))
    if is_leaked.all() or not is_leaked.any():
        return held_out
    (place,) = _places(examples, int(is_leaked.argmax()))
    count = int(is_leaked.sum())
    report(
        Notice(
            f"Warning: the scores leave out {count:,} of {counted(len(is_leaked), 'eval row')}, which the training "
            f"data also has (the first is {place}); raytrain audit lists leaks."
        )
    )
    sizes = np.diff(examples.row_starts(), append=len(examples))
    held_out = _with_count(held_out, is_leaked, lambda stats, count: replace(stats, leaked=count))
    return replace(held_out, examples=examples.only(np.repeat(~is_leaked, sizes)))


def _nothing_is_new(row: str) -> Notice:
    return Notice(f"Warning: every {row} is also a training row. They are scored, but say nothing about new rows.")


def _places(examples: Examples, *rows: int) -> list[str | None]:
    return [row[0].place for row in examples.take_whole_rows(rows)]


def _with_count(
    prepared: Prepared, is_counted: NDArray[np.bool_], change: Callable[[DataStats, int], DataStats]
) -> Prepared:
    """Sets a count of rows in the statistics, for each source and for all."""
    examples = prepared.examples
    sources = examples.sources()[examples.row_starts()[is_counted]]
    counts = np.bincount(sources, minlength=len(prepared.by_source)).tolist()
    by_source = [change(stats, count) for stats, count in zip(prepared.by_source, counts, strict=True)]
    return replace(prepared, stats=change(prepared.stats, sum(counts)), by_source=by_source)


def trained_rows(folder: RunFolder, report: Report) -> Digests | None:
    """Returns the digests of a finished run's training rows, if it has kept them."""
    with storage_errors(folder.path):
        content = folder.row_digests.read_bytes() if folder.row_digests.exists() else b""
    if not content or len(content) % 8:
        report(Notice("The run has no record of its training rows, so any leaks are scored; try raytrain audit."))
        return None
    return np.frombuffer(content, "<u8")
