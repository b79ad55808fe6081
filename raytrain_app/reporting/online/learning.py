"""Reads from an online run's metrics how far it has learned."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, Literal

from raytrain_app.errors import counted
from raytrain_app.reporting.amounts import figure, metric_figure

Metrics = Mapping[str, Any]  # a line of metrics.jsonl, or an evaluation

_STEPS_TO_JUDGE = 10  # fewer steps may lack an advantage, or a rise, by chance
_MOST_AVERAGED = 20  # steps at each end of a run


def main_metric_of(line: Metrics) -> Literal["loss", "reward"]:
    """Returns the metric by which a step's progress is shown. Only an online step has a reward."""
    return "reward" if "reward" in line else "loss"


def reward_names(lines: Sequence[Metrics]) -> list[str]:
    """Returns the names of the rewards whose weighted sum is the run's reward."""
    keys = dict.fromkeys(key for line in lines for key in line)
    means = [key for key in keys if key.startswith("rewards/") and key.endswith("/mean")]
    return [key.removeprefix("rewards/").removesuffix("/mean") for key in means]


def reward_trend(lines: Sequence[Metrics]) -> str:
    """Describes the mean reward of the first and of the last steps. One step's depends too much on its prompts."""
    count = _steps_to_average(lines)
    ends = [lines[:count], lines[-count:]] if len(lines) > 1 else [lines]
    return " → ".join(f"{metric_figure('reward', _mean_reward(end))} ({_steps_of(end)})" for end in ends)


def lack_of_learning(lines: Sequence[Metrics], initial: Metrics, latest: Metrics) -> str | None:
    """Says that the run has learned nothing, if its steps or its evaluations show that."""
    if not lines:
        return None
    idle = _last_steps_without_advantage(lines)
    cause = "no reply scored above another to the same prompt"
    if idle == len(lines):
        return f"This run has learned nothing: in {counted(idle, 'step')}, {cause}. {_advice(lines[-1])}"
    if idle >= _STEPS_TO_JUDGE:
        since = f"since step {len(lines) - idle:,}"
        return f"This run has learned nothing {since}: in the last {idle:,} steps, {cause}. {_advice(lines[-1])}"
    return _lack_of_a_rise(lines, initial.get("eval_reward"), latest.get("eval_reward"))


def _lack_of_a_rise(lines: Sequence[Metrics], before: float | None, after: float | None) -> str | None:
    """Goes by the held-out reward, or without one by the training reward."""
    measure = "held-out reward"
    if before is None or after is None:
        if len(lines) < 2 * _STEPS_TO_JUDGE:
            return None
        measure = "training reward"
        count = _steps_to_average(lines)
        before = _mean_reward(lines[:count])
        after = _mean_reward(lines[-count:])
    if before is None or after is None or after > before:
        return None
    return (
        f"This run shows no gain: its {measure} went from {figure(before)} to {figure(after)}. "
        "Check that the best samples are the replies that you want, then try more steps or another train.learning_rate."
    )


def _last_steps_without_advantage(lines: Sequence[Metrics]) -> int:
    with_advantage = (count for count, line in enumerate(reversed(lines)) if line.get("frac_reward_zero_std") != 1)
    return next(with_advantage, len(lines))


def _advice(line: Metrics) -> str:
    if line.get("reward") is None:
        return "Every reward is None; check the rewards with raytrain data."
    if line.get("completions/clipped_ratio", 0) > 0.5:
        return "Most replies are cut short; raise sampling.max_new_tokens, or train with sft first."
    return (
        "If the samples are all wrong, train with sft first, use easier prompts or give partial credit. "
        "If they are all right, use harder prompts."
    )


def _steps_to_average(lines: Sequence[Metrics]) -> int:
    return max(1, min(len(lines) // 4, _MOST_AVERAGED))


def _mean_reward(lines: Sequence[Metrics]) -> float | None:
    rewards = [line["reward"] for line in lines if line.get("reward") is not None]
    return fmean(rewards) if rewards else None


def _steps_of(lines: Sequence[Metrics]) -> str:
    first = lines[0]["step"]
    last = lines[-1]["step"]
    return f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
