"""`raytrain generate`: a trained model's answer to each of some prompts, on the terminal."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from raytrain_app.data.examples import Example
from raytrain_app.data.tokenize.stats import DataStats
from raytrain_app.errors import JobError, printable
from raytrain_app.generation import Prompt
from raytrain_app.objectives.base import PREDICTION, Columns
from raytrain_app.reporting.preview import data_warnings
from raytrain_app.tools.inference.local_model import LocalModel
from raytrain_app.tools.inference.local_scores import LocalScorer
from raytrain_app.tools.inference.output.rows import as_json, as_text
from raytrain_app.tools.inference.task import columns_of

Batches = Iterable[Sequence[str]]
EncodedT = TypeVar("EncodedT", covariant=True)


class _Encode(Protocol[EncodedT]):
    def __call__(self, text: str, place: str, /) -> tuple[dict[str, Any], EncodedT]:
        """Returns the row that a prompt stands for, and its tokens."""


class _Asked(NamedTuple):
    place: str
    row: dict[str, Any]


def print_replies(model: LocalModel, batches: Batches, max_new_tokens: int, as_rows: bool) -> None:
    """Prints a language model's replies in order, and says on stderr which were cut."""
    prompts: list[Prompt]
    for asked, prompts in _encoded(batches, model.read_line):
        for (place, row), reply in zip(asked, model.replies(prompts, max_new_tokens), strict=True):
            _print(row | columns_of(reply.parsed) if as_rows else reply.parsed.answer)
            if reply.cut:
                print(f"{place}: {reply.cut}", file=sys.stderr)


def print_predictions(scorer: LocalScorer, batches: Batches, as_rows: bool) -> None:
    """Prints the predictions of a model that generates nothing, in order."""
    stats = DataStats()
    examples: list[list[Example]]
    for asked, examples in _encoded(batches, lambda text, place: scorer.encode(text, place, stats)):
        for (_, row), columns in zip(asked, scorer.predict(examples), strict=True):
            _print(row | columns if as_rows else as_text(columns[PREDICTION]))
    for line in data_warnings(stats):
        print(printable(line), file=sys.stderr)


def _encoded(batches: Batches, encode: _Encode[EncodedT]) -> Iterator[tuple[list[_Asked], list[EncodedT]]]:
    """Yields each batch's rows and their tokens. The prompts before a bad one are still yielded."""
    number = 0
    for texts in batches:
        asked = []
        encoded = []
        try:
            for text in texts:
                number += 1
                place = f"PROMPT {number}"
                row, tokens = encode(text, place)
                asked.append(_Asked(place, row))
                encoded.append(tokens)
        except JobError:
            if asked:
                yield asked, encoded
            raise
        yield asked, encoded


def _print(answer: str | Columns) -> None:
    text = answer if isinstance(answer, str) else as_json(answer)
    print(printable(text) if sys.stdout.isatty() else text, flush=True)
