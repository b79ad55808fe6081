"""How each score has changed from the base to the run, with a paired confidence interval."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from raytrain_app.data.copies.search import question_digests
from raytrain_app.data.dataset import Examples
from raytrain_app.errors import printable
from raytrain_app.reporting.amounts import metric_figure
from raytrain_app.training.evaluation.evaluator import Evaluation
from raytrain_app.training.evaluation.jackknife import Groups, dealt, margin_of_error


@dataclass(frozen=True)
class Change:
    base: float
    run: float
    margin: float | None  # half the width of the difference's 95% interval, if there is one

    @property
    def difference(self) -> float:
        return self.run - self.base

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.margin is None else (self.difference - self.margin, self.difference + self.margin)

    @property
    def verdict(self) -> str:
        if self.margin is None:
            return ""
        if abs(self.difference) <= self.margin:
            return "no clear change"
        return "higher" if self.difference > 0 else "lower"


@dataclass(frozen=True)
class Comparison(Evaluation):
    """A model's evaluation, and how each of its metrics differs from the base's, if that was scored too."""

    changes: dict[str, Change] = field(default_factory=dict)

    @classmethod
    def of(cls, run: Evaluation, base: Evaluation | None) -> "Comparison":
        if base is None:
            return cls(run.metrics, run.generations, run.details)
        changes = {}
        pairs = list(zip(run.left_out, base.left_out, strict=False))
        for name in filter(base.metrics.__contains__, run.metrics):
            differences = [ours[name] - theirs[name] for ours, theirs in pairs if name in ours and name in theirs]
            margin = margin_of_error(differences) if len(differences) == len(pairs) else None
            changes[name] = Change(base.metrics[name], run.metrics[name], margin)
        return cls(run.metrics, run.generations, run.details, changes=changes)

    def with_more(self, other: "Comparison") -> "Comparison":
        return replace(self, metrics=self.metrics | other.metrics, changes=self.changes | other.changes)

    def as_json(self) -> dict[str, float | None]:
        """Returns the metrics, and then four more values for each that was compared."""
        values: dict[str, float | None] = dict(self.metrics)
        for name, change in self.changes.items():
            low, high = change.interval or (None, None)
            values[f"base_{name}"] = change.base
            values[f"change_{name}"] = change.difference
            values[f"change_low_{name}"] = low
            values[f"change_high_{name}"] = high
        return values

    def as_table(self) -> str:
        rows = [("SCORE", "BASE", "RUN", "CHANGE", "95% INTERVAL", ""), *self._cells()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return printable("\n".join(lines))

    def _cells(self) -> Iterator[tuple[str, ...]]:
        for name, change in self.changes.items():
            interval = " to ".join(_signed(name, end) for end in change.interval or ()) or "unknown"
            scores = (metric_figure(name, change.base), metric_figure(name, change.run))
            yield name, *scores, _signed(name, change.difference), interval, change.verdict


def _signed(name: str, value: float) -> str:
    return f"{'-' if value < 0 else '+'}{metric_figure(name, abs(value))}"


def groups_of(examples: Examples) -> Groups:
    """Returns each example's group for the jackknife. Rows that ask the same are not independent, and share one."""
    return np.repeat(dealt(question_digests(examples)), np.diff(examples.row_starts(), append=len(examples)))
