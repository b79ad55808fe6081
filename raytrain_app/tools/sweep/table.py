"""The table with which a sweep ends."""

import shlex
from collections.abc import Iterator, Sequence

from rich.cells import cell_len, set_cell_size

from raytrain_app.errors import printable
from raytrain_app.reporting.amounts import metric_figure
from raytrain_app.tools.sweep.names import shown
from raytrain_app.tools.sweep.results import SweepResult, TrialResult, why_not_comparable

_WIDEST_VALUE = 40


def as_text(result: SweepResult) -> str:
    """Formats the trials as aligned columns, followed by the best run and the comparison page."""
    metrics = list(dict.fromkeys(trial.metric for trial in result.trials if trial.metric))
    header = ("RANK", *result.trials[0].values, *(f"eval_{name}" for name in metrics), "STEP", "STATE", "RUN")
    rows = [[printable(cell) for cell in row] for row in (header, *(_cells(each, metrics) for each in result.trials))]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(set_cell_size, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, "", *map(printable, _conclusions(result))])


def _cells(trial: TrialResult, metrics: Sequence[str]) -> tuple[str, ...]:
    return (
        str(trial.rank or ""),
        *(_shortened(shown(value)) for value in trial.values.values()),
        *(metric_figure(name, trial.score) if name == trial.metric else "" for name in metrics),
        f"{trial.step:,}" if trial.step else "",
        trial.state,
        trial.name,
    )


def _shortened(text: str) -> str:
    half = _WIDEST_VALUE // 2
    return text if len(text) <= _WIDEST_VALUE else f"{text[: half - 3]}...{text[-half:]}"


def _conclusions(result: SweepResult) -> Iterator[str]:
    for trial in result.trials:
        if trial.state == "failed":
            yield f"{trial.name} failed: {trial.reason}"
    if result.not_comparable:
        yield f"{why_not_comparable(result.not_comparable)} Each rank is among the trials that can be compared."
    if result.best:
        yield f"Best: {result.best}"
        best = result.trials[0]
        if best.step != best.exported_step:
            yield (
                f"Its export is of step {best.exported_step:,}. For the step that scored best, run: "
                f"raytrain export {shlex.quote(result.best)} --checkpoint best"
            )
    if result.page:
        yield f"Comparison: {result.page}"
