"""All that an audit has found, for each row that gave an example."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raytrain_app.data.copies.exact import NONE
from raytrain_app.data.copies.search import Matches, Overlaps, find_overlaps
from raytrain_app.data.dataset import Examples
from raytrain_app.prepare.leaks import rows_are_comparable
from raytrain_app.reporting.events import Predicted, Report
from raytrain_app.tools.audit.preparing import PreparedAudit

COLUMNS = ("source_row", "loss", "ifd", "likely_label", "duplicate_of", "conflicts_with", "in_eval")


@dataclass(frozen=True)
class Findings:
    """Each array has a value for each of `rows`."""

    rows: Examples
    eval_rows: Examples | None  # `rows` itself under data.eval_fraction
    overlaps: Overlaps
    losses: NDArray[np.float64] | None  # infinite where a loss is not finite
    ifds: NDArray[np.float64]  # NaN where a row has none
    likely_labels: dict[int, object]  # of the rows whose own label the model disagrees with

    @classmethod
    def of(cls, audit: PreparedAudit, report: Report) -> "Findings":
        def progress(done: int, total: int) -> None:
            report(Predicted(done, total, "compared"))

        rows = audit.rows
        job = audit.model.job
        count = len(rows.row_starts())
        held_out = audit.inputs.examples.get("eval")
        if rows_are_comparable(job):
            others = None if job.data.eval_fraction else held_out
            overlaps = find_overlaps(rows, others, audit.model.tokenizer, job.has_reward_functions, progress)
        else:
            nothing = np.full(count, NONE)
            overlaps = Overlaps(Matches.of(nothing, nothing), nothing, Matches.of(nothing, nothing))
        if held_out is not None and job.data.eval_fraction:
            leaks = _across_the_split(overlaps.copies, np.isin(_numbers(rows), _numbers(held_out)))
            overlaps = replace(overlaps, leaks=leaks)
            held_out = rows
        ifds = np.full(count, np.nan)
        if audit.loss_pass is None:
            return cls(rows, held_out, overlaps, None, ifds, {})
        losses = np.zeros(count)
        labels = {}
        for row, judged in audit.loss_pass.parts.read():
            losses[row] = math.inf if judged["loss"] is None else judged["loss"]
            if judged["ifd"] is not None:
                ifds[row] = judged["ifd"]
            if judged["likelier_label"] is not None:
                labels[row] = judged["likelier_label"]
        return cls(rows, held_out, overlaps, losses, ifds, labels)

    @cached_property
    def numbers(self) -> NDArray[np.int64]:
        """Each row's position among all rows of the files, including those that gave no example."""
        return _numbers(self.rows)

    def columns(self, row: int) -> dict[str, Any]:
        """Returns the values of `COLUMNS` for a row, except `source_row`."""
        overlaps = self.overlaps
        loss = None if self.losses is None else float(self.losses[row])
        return {
            "loss": loss if loss is not None and math.isfinite(loss) else None,
            "ifd": None if np.isnan(self.ifds[row]) else float(self.ifds[row]),
            "likely_label": self.likely_labels.get(row),
            "duplicate_of": place_of(self.rows, overlaps.copies.rows[row]),
            "conflicts_with": place_of(self.rows, overlaps.conflicts[row]),
            "in_eval": place_of(self.eval_rows, overlaps.leaks.rows[row]),
        }

    def to_drop(self, max_loss: float | None, max_ifd: float | None) -> NDArray[np.bool_]:
        """Marks the copies, the leaks and the rows whose loss is not finite or that are above a limit."""
        is_dropped = self.overlaps.copies.is_found
        if self.eval_rows is not self.rows:  # otherwise one row of each leak is a copy, and the other may stay
            is_dropped |= self.overlaps.leaks.is_found
        if max_ifd is not None:
            is_dropped |= self.ifds > max_ifd
        if self.losses is None:
            return is_dropped
        return is_dropped | np.isinf(self.losses) | (self.losses > (math.inf if max_loss is None else max_loss))


def place_of(examples: Examples | None, row: int) -> str | None:
    if examples is None or row == NONE:
        return None
    (first,) = examples.take([examples.row_starts()[row]])
    return first.place


def _numbers(examples: Examples) -> NDArray[np.int64]:
    return examples.row_numbers()[examples.row_starts()]


def _across_the_split(copies: Matches, is_held_out: NDArray[np.bool_]) -> Matches:
    """Returns the held-out row that each training row nearly equals. Exact copies are on one side."""
    leaks = np.full(len(is_held_out), NONE)
    later = np.flatnonzero(copies.is_found)
    for row, other in ((later, copies.rows[later]), (copies.rows[later], later)):
        crosses = is_held_out[other] & ~is_held_out[row]
        leaks[row[crosses]] = other[crosses]
    return Matches.of(np.full_like(leaks, NONE), np.where(copies.is_exact, leaks[copies.rows], leaks))
