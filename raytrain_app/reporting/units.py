"""What each of a job's metrics means: its unit, and whether lower or higher is better."""

import math
from dataclasses import dataclass
from typing import Literal

from raytrain_app.config.schema.data import listed
from raytrain_app.config.schema.job import Job, built_in_metrics
from raytrain_app.reporting.amounts import metric_figure

Direction = Literal["min", "max"]


@dataclass(frozen=True)
class Unit:
    suffix: str = ""  # written after each value
    factor: float = 1  # converts a stored value to this unit
    name: str = ""  # written beside the metric's name, if it is too long to follow each value

    def show(self, metric: str, value: float | None) -> str:
        if value is None or not math.isfinite(value) or not self.suffix:
            return metric_figure(metric, value)
        return f"{value * self.factor:.1f}{self.suffix}"


_PERCENT = Unit("%")
_SHARE = Unit("%", 100)
_POINTS = Unit("/100")
_UNITS = {
    **dict.fromkeys(("exact_match", "tool_calls"), _PERCENT),
    **dict.fromkeys(("rouge1", "rouge2", "rougeL", "bleu"), _POINTS),
    **dict.fromkeys(("accuracy", "rewards/accuracies", "macro_f1", "micro_f1"), _SHARE),
    **dict.fromkeys(("completions/clipped_ratio", "episodes/broken_ratio", "tools/failure_frequency"), _SHARE),
    "completions/mean_length": Unit(name="tokens"),
    "nll_loss": Unit(name="nats per token"),
}
# These explain a score, and are no score themselves.
_DIAGNOSTICS = ("perplexity", "mean_reward", "rewards/chosen", "rewards/rejected")
_DIAGNOSTIC_PREFIXES = ("logps/", "log_odds", "completions/", "episodes/", "tools/")


@dataclass(frozen=True)
class Meaning:
    """The meaning of a metric. One of the user's own has no unit, and a direction only if `eval.best` names it."""

    name: str  # without `eval_`, and without the name of an eval source
    source: str | None
    unit: Unit
    direction: Direction | None
    is_diagnostic: bool

    @classmethod
    def of(cls, job: Job, metric: str) -> "Meaning":
        """Explains a field of metrics.jsonl. The job decides, since the user may have an `accuracy` of their own."""
        full_name = metric.removeprefix("eval_")
        source, name = _source_and_name(job, full_name)
        is_built_in = _is_built_in(job, name)
        is_diagnostic = is_built_in and _is_diagnostic(job, name)
        direction: Direction | None = None
        if full_name == job.eval.best and job.eval.direction != "auto":
            direction = job.eval.direction
            is_diagnostic = False
        elif is_built_in and not is_diagnostic:
            direction = "min" if name in ("loss", *job.objective_settings.lower_is_better) else "max"
        return cls(name, source, _unit(job, name) if is_built_in else Unit(), direction, is_diagnostic)

    def show(self, value: float | None) -> str:
        return self.unit.show(self.name, value)

    def gain(self, before: float | None, after: float | None) -> float | None:
        """Returns a number that is above 0 if the score improved and below 0 if it worsened, or None if unknown."""
        if self.direction is None or before is None or after is None:
            return None
        return after - before if self.direction == "max" else before - after


def _source_and_name(job: Job, metric: str) -> tuple[str | None, str]:
    if _is_built_in(job, metric):
        return None, metric
    sources = [source.name for source in listed(job.data.eval or job.data.train) if source.name]
    source = max((name for name in sources if metric.startswith(f"{name}_")), key=len, default=None)
    return source, metric.removeprefix(f"{source}_") if source else metric


def _is_built_in(job: Job, name: str) -> bool:
    if job.online and name.startswith(("rewards/", *_DIAGNOSTIC_PREFIXES)):
        return True
    return name in built_in_metrics(job)


def _is_diagnostic(job: Job, name: str) -> bool:
    if name == "kl":  # training moves a model away from its reference, but towards its teacher
        return job.objective_settings.uses_reference
    is_part_of_the_reward = name.startswith("rewards/") and name.endswith("/mean")  # and its weight may be negative
    return is_part_of_the_reward or name in _DIAGNOSTICS or name.startswith(_DIAGNOSTIC_PREFIXES)


def _unit(job: Job, name: str) -> Unit:
    objective = job.objective_settings
    if name == "loss" and objective.is_cross_entropy and objective.generates:
        return Unit(name="nats per token")
    return _PERCENT if name in job.eval.pass_at else _UNITS.get(name, Unit())
