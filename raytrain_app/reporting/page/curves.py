"""Chooses the metrics that a report charts, with their order and titles."""

from collections.abc import Sequence
from dataclasses import dataclass

from raytrain_app.reporting.online.learning import reward_names
from raytrain_app.reporting.page import charts
from raytrain_app.reporting.page.scores import words_for
from raytrain_app.reporting.stored_run import Line, StoredRun
from raytrain_app.reporting.units import Meaning


@dataclass(frozen=True)
class _Axis:
    title: str
    factor: float = 1  # converts the metric to the unit shown
    from_zero: bool = True
    is_main: bool = False


_ONLINE = {
    "completions/mean_length": _Axis("Mean reply length, tokens", is_main=True),
    "completions/max_length": _Axis("Longest reply, tokens"),
    "completions/clipped_ratio": _Axis("Replies cut short, %", 100),
    "entropy": _Axis("Entropy, nats per token"),
    "frac_reward_zero_std": _Axis("Groups without an advantage, %", 100),
    "episodes/mean_turns": _Axis("Turns per episode"),
    "tools/call_frequency": _Axis("Tool calls per episode", is_main=True),
    "tools/failure_frequency": _Axis("Tool calls that failed, %", 100),
    "episodes/broken_ratio": _Axis("Episodes that broke, %", 100),
    "kl": _Axis("KL divergence from the starting model"),
    "sampling/sampling_logp_difference/mean": _Axis("Difference from the server's log-probabilities"),
}
_CLIPPING = {
    "clip_ratio/region_mean": _Axis("Probability ratios clipped, %", 100),
    "cispo_clip_ratio": _Axis("Token weights capped, %", 100),
}
_COMMON = {
    "grad_norm": _Axis("Gradient norm"),
    "learning_rate": _Axis("Learning rate"),
    "balancing_loss": _Axis("Load-balancing loss"),
    "expert_load": _Axis("Busiest expert's load over the mean load, averaged over layers"),
    "expert_load_worst_layer": _Axis("Busiest expert's load over the mean load, in the worst layer"),
    "idle_experts": _Axis("Experts without a token, %", 100),
    "tokens_per_second": _Axis("Tokens per second"),
    "mfu": _Axis("Model FLOPs utilisation, %", 100),
    "peak_memory_bytes": _Axis("Peak memory of a worker, GiB", 2**-30),
}
_FEWEST_POINTS = 3  # two points say no more than the table of before and after


@dataclass(frozen=True)
class Charts:
    main: list[charts.Chart]  # of the loss or the reward, and of the scores
    others: list[charts.Chart]


def charts_of(stored_runs: Sequence[StoredRun]) -> Charts:
    runs = [_lines_to_chart(each) for each in stored_runs]
    resumed = [[start["after_step"] for start in each.starts[1:]] for each in stored_runs]
    wanted: dict[tuple[str, _Axis], list[charts.Points]] = {}  # a metric with another unit gets another chart
    for position, (stored_run, lines) in enumerate(zip(stored_runs, runs, strict=True)):
        for name, axis in _axes(stored_run, lines).items():
            series = wanted.setdefault((name, axis), [[] for _ in runs])
            series[position] = _points(lines, name, axis.factor)
    drawn = Charts([], [])
    for (_, axis), series in wanted.items():
        has_a_shape = max(map(len, series)) >= _FEWEST_POINTS
        chart = charts.chart(axis.title, series, resumed, axis.from_zero) if has_a_shape else None
        if chart:
            (drawn.main if axis.is_main else drawn.others).append(chart)
    return drawn


def _axes(stored_run: StoredRun, lines: list[Line]) -> dict[str, _Axis]:
    job = stored_run.job
    objective = job.objective_settings
    names = [objective.main_metric, f"eval_{objective.main_metric}"]
    rewards = [f"rewards/{name}/mean" for name in reward_names(stored_run.lines)]
    if len(rewards) > 1:
        names += rewards
    names += [name for line in lines for name in line if name.startswith("eval_")]
    names += objective.metrics
    axes = {}
    for name in dict.fromkeys(names):
        meaning = Meaning.of(job, name)
        is_eval = name.startswith("eval_")
        if is_eval and meaning.is_diagnostic:  # its curve would repeat that of the loss, or of the training steps
            continue
        unit = meaning.unit.name or {"%": "%", "/100": "out of 100"}.get(meaning.unit.suffix)
        title = f"{'Eval' if is_eval else 'Training'} {words_for(job, name)}" + (f", {unit}" if unit else "")
        is_main = name in rewards or not meaning.is_diagnostic
        axes[name] = _Axis(title, meaning.unit.factor, from_zero=False, is_main=is_main)
    if job.online:
        axes |= _ONLINE
    if job.online and objective.updates_per_step > 1:  # or every ratio is 1
        axes |= _CLIPPING
    return axes | _COMMON


def _lines_to_chart(stored_run: StoredRun) -> list[Line]:
    """Returns the evaluation before training as step 0, and then each step with its throughput."""
    left_out = {"loss": None} if stored_run.job.online else {}
    lines = [{"step": 0, **stored_run.initial}]
    for line in stored_run.lines:
        lines.append({"tokens_per_second": line["tokens"] / line["seconds"]} | line | left_out)
    return lines


def _points(lines: list[Line], metric: str, factor: float) -> charts.Points:
    return [(line["step"], line[metric] * factor) for line in lines if line.get(metric) is not None]
