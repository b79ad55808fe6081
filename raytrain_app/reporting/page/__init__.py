"""Renders report.html, a single file with no scripts and nothing to fetch."""

import json
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import jinja2

from raytrain_app.config.schema.model import describe_method
from raytrain_app.errors import counted
from raytrain_app.parallel.layout import group_by_rank
from raytrain_app.reporting.amounts import duration, figure, metric_figure, size
from raytrain_app.reporting.online.chats import turns_of
from raytrain_app.reporting.online.learning import lack_of_learning, reward_trend
from raytrain_app.reporting.online.samples import eval_episodes
from raytrain_app.reporting.page import charts
from raytrain_app.reporting.page.curves import charts_of, title_of
from raytrain_app.reporting.stored_run import SHARES, STAGES, Line, StoredRun, speed
from raytrain_app.run.identity import flat

_MOST_RANKS = 64
_LONGEST_TEXT = 2000


def report_html(stored_runs: Sequence[StoredRun]) -> bytes:
    """Renders the report of one run, or the comparison of several."""
    loader = jinja2.FunctionLoader(lambda name: resources.files(__name__).joinpath(name).read_text("utf-8"))
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"cut": _cut, "figure": figure, "turns": turns_of, "counted": counted}
    template = environment.get_template("report.html.jinja")
    names = [stored_run.job.name for stored_run in stored_runs]
    speeds = [speed(stored_run.lines) for stored_run in stored_runs]
    settings = _table([dict(flat(stored_run.job.model_dump(exclude={"cluster"}))) for stored_run in stored_runs])
    html = template.render(
        names=[name if names.count(name) == 1 else f"{name} ({at + 1})" for at, name in enumerate(names)],
        stored_runs=stored_runs,
        summary=_table([_summary(*each) for each in zip(stored_runs, speeds, strict=True)], str),
        charts=charts_of(stored_runs),
        frame=charts,
        warnings=list(map(_warning, stored_runs)),
        shares=list(map(_shares, speeds)),
        episodes=[eval_episodes(each.generations, each.initial_replies) for each in stored_runs],
        layouts=[_layout(stored_run) for stored_run in stored_runs],
        settings=settings,
        differences={key: values for key, values in settings.items() if len(set(values)) > 1 and key != "name"},
    )
    return html.encode(errors="replace")


def _cut(text: object) -> str:
    """Cuts out the middle of a long text, since a prompt matters most at its ends."""
    text = str(text)
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} […] {text[-half:]}"


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _table(columns: list[dict[str, Any]], show: Callable[[Any], str] = _as_text) -> dict[str, list[str]]:
    """Returns a row of texts for each key that has a value in some column."""
    every_key = dict.fromkeys(key for column in columns for key in column)
    keys = [key for key in every_key if any(column.get(key) not in (None, [], "") for column in columns)]
    return {key: ["" if column.get(key) is None else show(column[key]) for column in columns] for key in keys}


def _summary(stored_run: StoredRun, figures: dict[str, float]) -> dict[str, Any]:
    job = stored_run.job
    lines = stored_run.lines
    done = f"{len(lines):,} of {counted(job.train.steps or 0, 'step')}"
    exported = stored_run.exported_step or len(lines)
    latest = stored_run.evaluation
    return {
        "State": f"{stored_run.state.capitalize()}, {done}",
        "Exported": f"Step {exported:,}" if exported != len(lines) else None,
        "Model": job.model.path,
        "Objective": job.objective_settings.describe(),
        "Method": f"{describe_method(job.model)}, {job.train.precision}",
        "Last loss": figure(lines[-1]["loss"]) if lines and not job.online else None,
        "Training reward": reward_trend(lines) if lines and job.online else None,
        **{
            title_of(name): _before_and_after(name, stored_run.initial, latest)
            for name in {**stored_run.initial, **latest}
            if name.startswith("eval_")
        },
        "Tokens": f"{sum(line['tokens'] for line in lines):,}",
        "Time in steps": duration(sum(line["seconds"] for line in lines)),
        "Tokens per second": f"{figures['tokens_per_second']:,.0f}" if lines else None,
        "Model FLOPs utilisation": f"{figures['mfu']:.1%}" if "mfu" in figures else None,
        "Peak memory of a worker": size(figures["peak_memory_bytes"]) if lines else None,
        "Restarts": len(stored_run.starts) - 1 if stored_run.starts else None,
    }


def _before_and_after(metric: str, initial: Line, latest: Line) -> str:
    """Returns a metric before training and at its latest, each with its step, since runs differ in that."""
    evaluations = ({"step": 0} | initial, latest)
    measured = [each for each in evaluations if metric in each]
    return " → ".join(f"{metric_figure(metric, each[metric])} (step {each['step']:,})" for each in measured)


def _shares(figures: dict[str, float]) -> list[dict[str, float]]:
    """Returns each way in which the run's time is divided."""
    ways = ({name: figures[f"{name}_share"] for name in way if f"{name}_share" in figures} for way in (STAGES, SHARES))
    return list(filter(None, ways))


def _warning(stored_run: StoredRun) -> str | None:
    if not stored_run.job.online:
        return None
    return lack_of_learning(stored_run.lines, stored_run.initial, stored_run.evaluation)


def _layout(stored_run: StoredRun) -> dict[str, Any] | None:
    """Returns the layout of the latest start, with (rank, shard group, context group) for the ranks of each node."""
    if not stored_run.starts:
        return None
    start = stored_run.starts[-1]
    shard = group_by_rank(start["shard_groups"])
    context = group_by_rank(start["context_groups"])
    nodes: dict[str, list[tuple[int, int, int]]] = {}
    for rank, node in enumerate(start["nodes"][:_MOST_RANKS]):
        nodes.setdefault(node, []).append((rank, shard[rank], context[rank]))
    return {"settings": start["settings"], "nodes": nodes, "more": max(0, len(start["nodes"]) - _MOST_RANKS)}
