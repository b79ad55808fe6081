"""All that an audit has found, for each row that gave an example."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raytrain_app.data.copies.exact import NONE, RowIndices
from raytrain_app.data.copies.search import Matches, Overlaps, find_overlaps
from raytrain_app.data.examples import Examples
from raytrain_app.prepare.leaks import rows_are_comparable
from raytrain_app.reporting.events import Predicted, Report
from raytrain_app.tools.audit.preparing import PreparedAudit

COLUMNS = ("source_row", "loss", "likely_label", "duplicate_of", "conflicts_with", "in_eval")


@dataclass(frozen=True)
class Findings:
    """Each array has a value for each of `rows`."""

    rows: Examples
    eval_rows: Examples | None
    overlaps: Overlaps
    losses: NDArray[np.float64] | None  # infinite where a loss is not finite
    likely_labels: dict[int, object]  # of the rows whose own label the model disagrees with

    @classmethod
    def of(cls, audit: PreparedAudit, report: Report) -> "Findings":
        def progress(done: int, total: int) -> None:
            report(Predicted(done, total, "compared"))

        rows = audit.rows
        held_out = audit.inputs.examples.get("eval")
        count = len(rows.row_starts())
        if rows_are_comparable(audit.model.job):
            train = audit.inputs.examples["train"]
            positions = np.searchsorted(_numbers(rows), _numbers(train))
            overlaps = _spread(find_overlaps(train, held_out, audit.model.tokenizer, progress), positions, count)
        else:
            nothing = np.full(count, NONE)
            overlaps = Overlaps(Matches.of(nothing, nothing), nothing, Matches.of(nothing, nothing))
        if audit.loss_pass is None:
            return cls(rows, held_out, overlaps, None, {})
        losses = np.zeros(count)
        labels = {}
        for row, judged in audit.loss_pass.parts.read():
            losses[row] = math.inf if judged["loss"] is None else judged["loss"]
            if judged["likelier_label"] is not None:
                labels[row] = judged["likelier_label"]
        return cls(rows, held_out, overlaps, losses, labels)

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
            "likely_label": self.likely_labels.get(row),
            "duplicate_of": place_of(self.rows, overlaps.copies.rows[row]),
            "conflicts_with": place_of(self.rows, overlaps.conflicts[row]),
            "in_eval": place_of(self.eval_rows, overlaps.leaks.rows[row]),
        }

    def to_drop(self, max_loss: float | None) -> NDArray[np.bool_]:
        """Marks the copies, the leaks and the rows whose loss is above the limit, or is not finite."""
        is_dropped = self.overlaps.copies.is_found | self.overlaps.leaks.is_found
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


def _spread(overlaps: Overlaps, positions: RowIndices, count: int) -> Overlaps:
    """Renumbers the findings of the rows that train as rows of the whole file, given each one's position there."""

    def spread(values: np.ndarray, blank: object) -> np.ndarray:
        whole = np.full(count, blank, values.dtype)
        whole[positions] = values
        return whole

    def renumbered(rows: RowIndices) -> RowIndices:
        return spread(np.where(rows == NONE, NONE, positions[rows]), NONE)

    copies = Matches(renumbered(overlaps.copies.rows), spread(overlaps.copies.is_exact, False))
    leaks = Matches(spread(overlaps.leaks.rows, NONE), spread(overlaps.leaks.is_exact, False))
    return Overlaps(copies, renumbered(overlaps.conflicts), leaks)
