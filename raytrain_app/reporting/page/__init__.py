"""Renders report.html, a single file with no scripts and nothing to fetch."""

import json
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from typing import Any

import jinja2

from raytrain_app.config.schema.model import describe_method
from raytrain_app.errors import counted
from raytrain_app.parallel.layout import group_by_rank
from raytrain_app.reporting.amounts import duration, figure, size
from raytrain_app.reporting.page import charts
from raytrain_app.reporting.stored_run import SHARES, Line, StoredRun, speed
from raytrain_app.run.identity import flat

# The charts whose y axis starts at zero. Each metric has a title, and a factor that converts it to the unit shown.
_CHARTS = {
    "grad_norm": ("Gradient norm", 1),
    "learning_rate": ("Learning rate", 1),
    "balancing_loss": ("Load-balancing loss", 1),
    "expert_load": ("Busiest expert's load over the mean load, averaged over layers", 1),
    "expert_load_worst_layer": ("Busiest expert's load over the mean load, in the worst layer", 1),
    "idle_experts": ("Experts without a token, %", 100),
    "tokens_per_second": ("Tokens per second", 1),
    "mfu": ("Model FLOPs utilisation, %", 100),
    "peak_memory_bytes": ("Peak memory of a worker, GiB", 2**-30),
}
_MOST_RANKS = 64
_LONGEST_TEXT = 2000


def report_html(stored_runs: Sequence[StoredRun]) -> bytes:
    """Renders the report of one run, or the comparison of several."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["cut"] = _cut
    template = environment.from_string(resources.files(__name__).joinpath("report.html.jinja").read_text("utf-8"))
    names = [stored_run.job.name for stored_run in stored_runs]
    speeds = [speed(stored_run.lines) for stored_run in stored_runs]
    settings = _table([dict(flat(stored_run.job.model_dump(exclude={"cluster"}))) for stored_run in stored_runs])
    html = template.render(
        names=[name if names.count(name) == 1 else f"{name} ({at + 1})" for at, name in enumerate(names)],
        stored_runs=stored_runs,
        summary=_table([_summary(*each) for each in zip(stored_runs, speeds, strict=True)], str),
        charts=list(filter(None, _charts(stored_runs))),
        frame=charts,
        shares=[{name: run[f"{name}_share"] for name in SHARES if f"{name}_share" in run} for run in speeds],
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
    keys = dict.fromkeys(key for column in columns for key, value in column.items() if value not in (None, [], ""))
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
        "Last loss": figure(lines[-1]["loss"]) if lines else None,
        **{
            _title(name): _before_and_after(name, stored_run.initial, latest)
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
    return " → ".join(f"{figure(each[metric])} (step {each['step']:,})" for each in evaluations if metric in each)


def _title(metric: str) -> str:
    return f"Eval {_words(metric.removeprefix('eval_'))}"


def _words(metric: str) -> str:
    return metric.replace("_", " ").replace("/", ": ")


def _charts(stored_runs: Sequence[StoredRun]) -> Iterator[charts.Chart | None]:
    runs = [_lines_to_chart(each) for each in stored_runs]
    evaluated = dict.fromkeys(name for run in runs for line in run for name in line if name.startswith("eval_"))
    own = {name: (_words(name).capitalize(), 1) for each in stored_runs for name in each.job.objective_settings.metrics}
    wanted = {"loss": ("Loss", 1)} | own | {name: (_title(name), 1) for name in evaluated} | _CHARTS
    wanted = {name: chart for name, chart in wanted.items() if not name.endswith("_perplexity")}  # the loss again
    restarts = [[start["after_step"] for start in each.starts[1:]] for each in stored_runs]
    for name, (title, factor) in wanted.items():
        series = [[(line["step"], line[name] * factor) for line in run if line.get(name) is not None] for run in runs]
        yield charts.chart(title, series, restarts, from_zero=name in _CHARTS)


def _lines_to_chart(stored_run: StoredRun) -> list[Line]:
    """Returns the evaluation before training as step 0, and then each step with its throughput."""
    lines = [{"step": 0, **stored_run.initial}]
    for line in stored_run.lines:
        lines.append({"tokens_per_second": line["tokens"] / line["seconds"]} | line)
    return lines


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
