"""Shows the progress of many trials as that of one command."""

from typing import TextIO, cast

from raytrain_app.reporting.events import Event, Notice, Report
from raytrain_app.reporting.progress import ProgressView


class TrialBegins(Notice):
    """Announces a trial. From the first one on, an interruption lets the trials save."""


def without_repeats(report: Report) -> Report:
    """Returns a wrapper of `report` that passes each notice on once, since most are the same for all trials."""
    seen: set[Notice] = set()

    def filtered(event: Event) -> None:
        if isinstance(event, Notice):
            if event in seen:
                return
            seen.add(event)
        report(event)

    return filtered


def as_labelled_lines(label: str, report: Report) -> Report:
    """Returns a wrapper of `report` that turns events into lines that start with `label`, for concurrent trials."""
    return ProgressView(cast(TextIO, _LabelledLines(label, report))).show


class _LabelledLines:
    def __init__(self, label: str, report: Report) -> None:
        self._label = label
        self._report = report

    def write(self, text: str) -> None:
        for line in text.splitlines():
            self._report(Notice(f"{self._label} {line}"))

    def flush(self) -> None:
        pass
