"""What sampled groups say of the model, under TRL's names where it has them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev

from raytrain_app.training.online.rollouts import ScoredGroup

# A reward function may log a metric under any name, but these belong to the step's own line.
_TAKEN = ("step", "loss", "grad_norm", "learning_rate", "tokens", "target_tokens", "seconds", "kl", "mfu")


def of_evaluation(groups: Sequence[ScoredGroup]) -> dict[str, float]:
    metrics = {"reward": _mean(total for group in groups for total in group.scores.totals)}
    by_reward = _by_reward(groups)
    if len(by_reward) > 1:
        metrics |= {f"rewards/{name}/mean": _mean(values) for name, values in by_reward.items()}
    replies = [episode.reply for group in groups for episode in group.episodes]
    metrics["completions/mean_length"] = fmean(len(reply.ids) for reply in replies)
    metrics["completions/clipped_ratio"] = fmean(reply.finish == "length" for reply in replies)
    dialogues = [reply.dialogue for reply in replies if reply.dialogue]
    if dialogues:
        calls = sum(dialogue.calls for dialogue in dialogues)
        metrics["episodes/mean_turns"] = fmean(dialogue.turns for dialogue in dialogues)
        metrics["episodes/broken_ratio"] = fmean(dialogue.broken_by is not None for dialogue in dialogues)
        metrics["tools/call_frequency"] = calls / len(dialogues)
        metrics["tools/failure_frequency"] = sum(dialogue.failures for dialogue in dialogues) / max(1, calls)
    return metrics


def of_step(groups: Sequence[ScoredGroup]) -> dict[str, float]:
    metrics = of_evaluation(groups)
    metrics["reward_std"] = _deviation(total for group in groups for total in group.scores.totals)
    metrics["frac_reward_zero_std"] = fmean(len(set(_known(group.scores.totals))) < 2 for group in groups)
    for name, values in _by_reward(groups).items():
        metrics[f"rewards/{name}/mean"] = _mean(values)
        metrics[f"rewards/{name}/std"] = _deviation(values)
    episodes = [episode for group in groups for episode in group.episodes]
    metrics["completions/min_length"] = min(len(episode.reply.ids) for episode in episodes)
    metrics["completions/max_length"] = max(len(episode.reply.ids) for episode in episodes)
    # The mean surprise of the sampled tokens estimates the entropy without bias, and needs no pass over any logits.
    turns = (turn for episode in episodes for turn in episode.turns)
    metrics["entropy"] = -_mean(value for turn in turns for value in turn.completion.log_probabilities)
    return metrics | _logged(groups, taken={*_TAKEN, *metrics})


def _logged(groups: Sequence[ScoredGroup], taken: set[str]) -> dict[str, float]:
    logged = defaultdict(list)
    for group in groups:
        for name, value in group.scores.metrics.items():
            is_taken = name in taken or name.startswith("eval_") or name.endswith(("_share", "_seconds", "_bytes"))
            logged[f"logged/{name}" if is_taken else name].append(value)
    return {name: sum(values) / len(values) for name, values in logged.items()}


def _by_reward(groups: Sequence[ScoredGroup]) -> dict[str, list[float | None]]:
    names = groups[0].scores.values
    return {name: [value for group in groups for value in group.scores.values[name]] for name in names}


def _known(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def _mean(values: Iterable[float | None]) -> float:
    known = _known(values)
    return fmean(known) if known else math.nan


def _deviation(values: Iterable[float | None]) -> float:
    known = _known(values)
    return stdev(known) if len(known) > 1 else math.nan
