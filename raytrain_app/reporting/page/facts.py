"""The plain facts on a run's page: its data, speed, workers and settings."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from raytrain_app.config.schema.model import describe_method
from raytrain_app.errors import counted
from raytrain_app.parallel.layout import group_by_rank
from raytrain_app.reporting.amounts import duration, figure, size
from raytrain_app.reporting.online.learning import reward_trend
from raytrain_app.reporting.stored_run import SHARES, STAGES, StoredRun, speed
from raytrain_app.run.identity import flat
from raytrain_app.run.status import reason_for_stop

_MOST_RANKS = 64
# The columns of the data table, each with the counts that it adds up.
_DATA_COLUMNS = {
    "Rows": ("rows",),
    "Used": ("used",),
    "Skipped": ("skipped", "dropped", "left_out", "equal"),
    "Cut": ("truncated",),
    "Exact copies": ("copies",),
    "Also in training": ("leaked",),
}
_COUNTED_ONLY_IN = {"Exact copies": "train", "Also in training": "eval"}

Table = dict[str, list[str]]  # the cells of each row, by the row's name


@dataclass(frozen=True)
class ShownLayout:
    settings: str
    nodes: dict[str, list[tuple[int, int, int]]]  # (rank, shard group, context group) for the ranks of each node
    more: int  # ranks that are not shown


def progress(run: StoredRun) -> str:
    return f"{run.state.capitalize()}, {len(run.lines):,} of {counted(run.job.train.steps or 0, 'step')}"


def outline(run: StoredRun) -> list[str]:
    """Returns the few facts that follow the run's name."""
    job = run.job
    return [progress(run), job.objective_settings.describe(), job.model.path, describe_method(job.model)]


def data_table(run: StoredRun) -> tuple[list[str], Table]:
    """Returns the columns that the run has counted, and a row each for its training and eval data."""
    rows = {}
    for name, title in (("train", "Training"), ("eval", "Eval")):
        summary = run.data.get(name)
        if summary:
            rows[title] = {
                column: f"{sum(summary.get(key, 0) for key in keys):,}"
                for column, keys in _DATA_COLUMNS.items()
                if keys[0] in summary and _COUNTED_ONLY_IN.get(column, name) == name
            }
    columns = [column for column in _DATA_COLUMNS if any(column in row for row in rows.values())]
    return columns, {title: [row.get(column, "") for column in columns] for title, row in rows.items()}


def training(runs: Sequence[StoredRun]) -> Table:
    return _table(list(map(_training, runs)))


def _training(run: StoredRun) -> dict[str, object]:
    lines = run.lines
    figures = speed(lines)
    exported = run.exported_step
    stops = sum(reason_for_stop(start.get("ended")) is not None for start in run.starts)
    restarts = sum(reason_for_stop(start.get("ended")) is None for start in run.starts[:-1])
    return {
        "Exported": f"Step {exported:,}" if exported else None,
        "Last loss": figure(lines[-1]["loss"]) if lines and not run.job.online else None,
        "Training reward": reward_trend(lines) if lines and run.job.online else None,
        "Tokens": f"{sum(line['tokens'] for line in lines):,}",
        "Time in steps": duration(sum(line["seconds"] for line in lines)),
        "Tokens per second": f"{figures['tokens_per_second']:,.0f}" if lines else None,
        "Model FLOPs utilisation": f"{figures['mfu']:.1%}" if "mfu" in figures else None,
        "Peak memory of a worker": size(figures["peak_memory_bytes"]) if lines else None,
        "Stops": stops or None,
        "Restarts after a failure": restarts or None,
    }


def endings(run: StoredRun) -> list[str]:
    """Says how each start of the workers ended."""
    described = []
    for number, start in enumerate(run.starts, 1):
        ended = start.get("ended")
        reason = reason_for_stop(ended)
        is_running = number == len(run.starts) and run.state == "running"
        if reason:
            described.append(f"stopped: {reason}")
        else:
            described.append(ended or ("still running" if is_running else "failed, or was killed"))
    return described


def time_shares(run: StoredRun) -> list[dict[str, float]]:
    """Returns each way in which the run's time is divided."""
    figures = speed(run.lines)
    ways = ({name: figures[f"{name}_share"] for name in way if f"{name}_share" in figures} for way in (STAGES, SHARES))
    return list(filter(None, ways))


def layout(run: StoredRun) -> ShownLayout | None:
    """Returns the layout of the latest start."""
    if not run.starts:
        return None
    start = run.starts[-1]
    shard = group_by_rank(start["shard_groups"])
    context = group_by_rank(start["context_groups"])
    nodes: dict[str, list[tuple[int, int, int]]] = {}
    for rank, node in enumerate(start["nodes"][:_MOST_RANKS]):
        nodes.setdefault(node, []).append((rank, shard[rank], context[rank]))
    return ShownLayout(start["settings"], nodes, max(0, len(start["nodes"]) - _MOST_RANKS))


def settings(runs: Sequence[StoredRun]) -> Table:
    return _table([dict(flat(run.job.model_dump(exclude={"cluster"}))) for run in runs])


def _table(columns: list[dict[str, object]]) -> Table:
    """Returns a row of texts for each key that has a value in some column."""
    every_key = dict.fromkeys(key for column in columns for key in column)
    keys = [key for key in every_key if any(column.get(key) not in (None, [], "") for column in columns)]
    return {key: [_as_text(column.get(key)) for column in columns] for key in keys}


def _as_text(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
