"""Compares a reply's text with its references, for rewards and for evaluation. Each score runs from 0 to 1."""

import re
from collections.abc import Collection, Sequence
from importlib.util import find_spec

from raytrain_app.errors import JobError

ROUGE_KINDS = ("rouge1", "rouge2", "rougeL")
_LIBRARIES = {
    "rouge": ("rouge_score", "rouge-score"),
    "bleu": ("sacrebleu", "sacrebleu"),
    "number": ("math_verify", "math-verify"),
}
# Each character of a script without spaces (Thai to Myanmar, Khmer, kana, Han) is a word. `\w` lacks Indic vowel signs.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff])+")


class _AnyScript:
    """ROUGE's tokenizer, which by itself drops all but ASCII, so that a right reply in Russian would score 0."""

    def __init__(self) -> None:
        from rouge_score.tokenizers import DefaultTokenizer

        self._english = DefaultTokenizer(use_stemmer=True)

    def tokenize(self, text: str) -> list[str]:
        words = _WORD.findall(text.lower())
        return [token for word in words for token in (self._english.tokenize(word) if word.isascii() else [word])]


def needs_libraries(names: Collection[str | None]) -> bool:
    """Tells whether any of these metrics or rewards needs the `metrics` extra."""
    return any(name in _LIBRARIES for name in names)


def require_libraries(names: Collection[str], key: str = "eval.metrics") -> None:
    for name, (module, package) in _LIBRARIES.items():
        if name in names and find_spec(module) is None:
            raise JobError(f"{key}: {name} needs the metrics extra; pip install {package}, on every node.")


def matches_exactly(text: str, references: Sequence[str]) -> bool:
    return text.strip() in map(str.strip, references)


def rouge_scores(text: str, references: Sequence[str]) -> dict[str, float]:
    """Returns each kind's F1 score against the best reference."""
    from rouge_score.rouge_scorer import RougeScorer

    best = RougeScorer(ROUGE_KINDS, tokenizer=_AnyScript()).score_multi(references, text)
    return {kind: best[kind].fmeasure for kind in ROUGE_KINDS}
