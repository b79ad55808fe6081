"""Scores generated text against its references, with the usual libraries. All scores run from 0 to 100."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import zip_longest
from statistics import fmean

from raytrain_app.errors import JobError

_LIBRARIES = {"rouge": ("rouge_score", "rouge-score"), "bleu": ("sacrebleu", "sacrebleu")}
# Each character of a script without spaces (Thai to Myanmar, Khmer, kana, Han) is a word. `\w` lacks Indic vowel signs.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff])+")


@dataclass(frozen=True)
class Generation:
    prompt: str
    text: str
    references: list[str]


class _AnyScript:
    """ROUGE's tokenizer, which by itself drops all but ASCII, so that a right reply in Russian would score 0."""

    def __init__(self) -> None:
        from rouge_score.tokenizers import DefaultTokenizer

        self._english = DefaultTokenizer(use_stemmer=True)

    def tokenize(self, text: str) -> list[str]:
        words = _WORD.findall(text.lower())
        return [token for word in words for token in (self._english.tokenize(word) if word.isascii() else [word])]


def require_libraries(metrics: Sequence[str]) -> None:
    for metric, (module, package) in _LIBRARIES.items():
        if metric in metrics and find_spec(module) is None:
            raise JobError(f"eval.metrics: {metric} needs the metrics extra; pip install {package}, on every node.")


def score(metrics: Sequence[str], generations: Sequence[Generation]) -> dict[str, float]:
    scores = {}
    if "exact_match" in metrics:
        hits = (each.text.strip() in map(str.strip, each.references) for each in generations)
        scores["exact_match"] = 100 * fmean(hits)
    if "rouge" in metrics:
        from rouge_score.rouge_scorer import RougeScorer

        kinds = ["rouge1", "rouge2", "rougeL"]
        scorer = RougeScorer(kinds, tokenizer=_AnyScript())
        best = [scorer.score_multi(each.references, each.text) for each in generations]
        scores |= {kind: 100 * fmean(each[kind].fmeasure for each in best) for kind in kinds}
    if "bleu" in metrics:
        from sacrebleu import corpus_bleu

        streams = list(zip_longest(*(each.references for each in generations)))  # None where a prompt has fewer
        scores["bleu"] = corpus_bleu([each.text for each in generations], streams).score
    return scores
