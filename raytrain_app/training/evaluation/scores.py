"""Scores generated text against its references, with the usual libraries. All scores run from 0 to 100."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from math import comb
from statistics import fmean

from raytrain_app.rewards import Message, Scores
from raytrain_app.rewards.text_metrics import ROUGE_KINDS, matches_exactly, rouge_scores


@dataclass(frozen=True)
class Generation:
    prompt: str
    text: str
    references: list[str]
    finish: str = "stop"
    sample: int | None = None  # None for the greedy reply
    reward: float | None = None
    messages: list[Message] | None = None  # of an episode
    right: bool | None = None  # None unless exact_match, tool_calls or pass@k judges the reply


def score(metrics: Sequence[str], generations: Sequence[Generation]) -> dict[str, float]:
    scores = {}
    if "exact_match" in metrics:
        scores["exact_match"] = 100 * fmean(matches_exactly(each.text, each.references) for each in generations)
    if "rouge" in metrics:
        best = [rouge_scores(each.text, each.references) for each in generations]
        scores |= {kind: 100 * fmean(each[kind] for each in best) for kind in ROUGE_KINDS}
    if "bleu" in metrics:
        from sacrebleu import corpus_bleu

        streams = list(zip_longest(*(each.references for each in generations)))  # None where a prompt has fewer
        scores["bleu"] = corpus_bleu([each.text for each in generations], streams).score
    return scores


def is_exact_match(metrics: Sequence[str], text: str, references: Sequence[str]) -> bool | None:
    """Tells whether a reply is right by exact_match, or returns None if that metric does not judge it."""
    return matches_exactly(text, references) if "exact_match" in metrics and references else None


def pass_at(k: int, passed: Sequence[bool]) -> float:
    """Returns the chance that any of k samples passes, without bias, from k or more (Chen et al., 2021)."""
    failed = len(passed) - sum(passed)
    return 100 * (1 - comb(failed, k) / comb(len(passed), k))


def pass_rates(ks: Mapping[str, int], outcomes: Iterable[list[bool]]) -> dict[str, float]:
    """Returns each pass@k metric, by name, over the prompts whose samples have been judged."""
    judged = list(filter(None, outcomes))
    return {name: fmean(pass_at(k, passed) for passed in judged) for name, k in ks.items() if judged}


def passed_by_first_reward(scores: Scores) -> list[bool]:
    """Tells which samples pass. The list is empty if the first reward applies to none."""
    values = next(iter(scores.values.values()))
    if all(value is None for value in values):
        return []
    return [value is not None and value >= 1 for value in values]
