"""Chooses the metrics that a report charts, with their order and titles."""

from collections.abc import Sequence
from dataclasses import dataclass

from raytrain_app.reporting.online.learning import reward_names
from raytrain_app.reporting.page import charts
from raytrain_app.reporting.stored_run import Line, StoredRun


@dataclass(frozen=True)
class _Axis:
    title: str
    factor: float = 1  # converts the metric to the unit shown
    from_zero: bool = True


_ONLINE = {
    "completions/mean_length": _Axis("Mean reply length, tokens"),
    "completions/max_length": _Axis("Longest reply, tokens"),
    "completions/clipped_ratio": _Axis("Share of replies cut short"),
    "entropy": _Axis("Entropy, nats per token"),
    "frac_reward_zero_std": _Axis("Share of groups without an advantage"),
    "episodes/mean_turns": _Axis("Turns per episode"),
    "tools/call_frequency": _Axis("Tool calls per episode"),
    "tools/failure_frequency": _Axis("Share of tool calls that failed"),
    "episodes/broken_ratio": _Axis("Share of episodes that broke"),
    "kl": _Axis("KL divergence from the starting model"),
    "sampling/sampling_logp_difference/mean": _Axis("Difference from the server's log-probabilities"),
}
_CLIPPING = {
    "clip_ratio/region_mean": _Axis("Share of probability ratios clipped"),
    "cispo_clip_ratio": _Axis("Share of token weights capped"),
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
# The eval metrics whose curves would repeat others: the loss, and the lengths and turns of the training steps.
_ONLY_IN_THE_SUMMARY = ("_perplexity", *(name for name in _ONLINE if "/" in name))


def charts_of(stored_runs: Sequence[StoredRun]) -> list[charts.Chart]:
    runs = [_lines_to_chart(each) for each in stored_runs]
    evaluated = dict.fromkeys(name for run in runs for line in run for name in line if name.startswith("eval_"))
    own = [name for each in stored_runs for name in each.job.objective_settings.metrics]
    online = _online_axes([each for each in stored_runs if each.job.online])
    wanted = online | {name: _Axis(title_of(name), from_zero=False) for name in ("loss", *own, *evaluated)} | _COMMON
    restarts = [[start["after_step"] for start in each.starts[1:]] for each in stored_runs]
    drawn = []
    for name, axis in wanted.items():
        if not (name.startswith("eval_") and name.endswith(_ONLY_IN_THE_SUMMARY)):
            series = [_points(run, name, axis.factor) for run in runs]
            drawn.append(charts.chart(axis.title, series, restarts, axis.from_zero))
    return list(filter(None, drawn))


def title_of(metric: str) -> str:
    name = metric.removeprefix("eval_")
    words = name.replace("_", " ").replace("/", ": ")
    if name.startswith("rewards/") and name.endswith("/mean"):
        words = f"reward: {name.removeprefix('rewards/').removesuffix('/mean')}"
    elif "/" in name and name in _ONLINE:
        words = _ONLINE[name].title.lower()
    return words[:1].upper() + words[1:] if name == metric else f"Eval {words}"


def _online_axes(stored_runs: Sequence[StoredRun]) -> dict[str, _Axis]:
    """Returns the total reward first, and then each of several rewards."""
    if not stored_runs:
        return {}
    names = dict.fromkeys(name for each in stored_runs for name in reward_names(each.lines))
    rewards = ["reward", "eval_reward"]
    if len(names) > 1:
        rewards += [f"rewards/{name}/mean" for name in names]
    axes = {name: _Axis(title_of(name), from_zero=False) for name in rewards} | _ONLINE
    can_clip = any(each.job.objective_settings.updates_per_step > 1 for each in stored_runs)  # or every ratio is 1
    return axes | _CLIPPING if can_clip else axes


def _lines_to_chart(stored_run: StoredRun) -> list[Line]:
    """Returns the evaluation before training as step 0, and then each step with its throughput."""
    left_out = {"loss": None} if stored_run.job.online else {}
    lines = [{"step": 0, **stored_run.initial}]
    for line in stored_run.lines:
        lines.append({"tokens_per_second": line["tokens"] / line["seconds"]} | line | left_out)
    return lines


def _points(lines: list[Line], metric: str, factor: float) -> charts.Points:
    return [(line["step"], line[metric] * factor) for line in lines if line.get(metric) is not None]
