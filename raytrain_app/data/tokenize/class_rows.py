"""Encodes rows for a classifier: an input, and its label."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from raytrain_app.data.chat.reading import unpacked
from raytrain_app.data.examples import IGNORED, Example, Tokens
from raytrain_app.data.formats.class_names import label_of
from raytrain_app.data.rows import BadRow, Cells, UnfitJob
from raytrain_app.data.tokenize.decoder import DecoderRows
from raytrain_app.data.tokenize.encoder import Encoded, Lengths, RowEncoder
from raytrain_app.errors import suggest


class ClassExample(Example):
    """An example whose only label is the index of its class."""

    @classmethod
    def from_reply(cls, prompt: Tokens, reply: Tokens) -> Self:
        return cls.synthetic(prompt, reply)

    @classmethod
    def synthetic(cls, source: Tokens, target: Tokens) -> Self:
        return cls(source, np.array([len(source) % 2], np.int32))

    @classmethod
    def without_targets(cls) -> Self:
        return cls(np.full(2, 2, np.int32), np.array([IGNORED], np.int32))

    @property
    def targets(self) -> int:
        return int(self.labels[0] != IGNORED)

    @property
    def needed_tokens(self) -> Tokens:
        return self.input_ids

    def marked_tokens(self) -> list[tuple[int, bool]]:
        return [(token, False) for token in self.input_ids.tolist()]


class ClassRows(DecoderRows):
    """Encodes a text and its label. As in a `transformers` pipeline, no chat template applies."""

    example_class: ClassVar[type[Example]] = ClassExample
    uses_own_template = False
    form = "text and label"

    def encode(self, columns: Mapping[str, Any]) -> Encoded:
        name = label_of(self.forms, columns)
        if name not in self._indices:
            known = self.vocabulary.labels
            advice = suggest(name, known)
            if len(known) > 20 and "?" not in advice:  # no name is close, and there are too many to list
                advice = "mend it."
            raise UnfitJob(
                f"the label {name!r} is not one of the {len(known):,} classes of the training data; {advice}"
            )
        return Encoded([self.example(columns, self._indices[name])], form=self.form)

    def example(self, columns: Mapping[str, Any], index: int) -> Example:
        cells = Cells(columns)
        if cells["input_ids"] is not None and not self.forms.data.text:
            tokens = self._checked_tokens("input_ids", unpacked("input_ids", cells["input_ids"]))
        else:
            tokens = self.vocabulary.tokens(self.forms.text.fill(columns))
        if not len(tokens):
            raise BadRow("the text has no tokens; fill it in or remove the row.")
        self.vocabulary.check(int(tokens.max()))
        return ClassExample(self._read_by_model(tokens), np.array([index], np.int32))

    def truncate(self, example: Example, encoded: Encoded, lengths: Lengths) -> Example | None:
        """Cuts the text, but keeps any end token that the tokenizer adds, as the tokenizer's own truncation does."""
        tokens = example.input_ids
        tokenizer = self.vocabulary.tokenizer
        if tokenizer is not None and self.vocabulary.tokens("a")[-1] in tokenizer.all_special_ids:
            kept = np.append(tokens[: lengths.max_length - 1], tokens[-1:])
        else:
            kept = tokens[: lengths.max_length]
        return ClassExample(self._read_by_model(kept), example.labels)

    def _read_by_model(self, tokens: Tokens) -> Tokens:
        return tokens

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.vocabulary.labels)}


class DecoderClassRows(ClassRows):
    def _read_by_model(self, tokens: Tokens) -> Tokens:
        """Drops trailing pad tokens, since `transformers` classifies at the last token that is not one."""
        return tokens[: np.flatnonzero(tokens != self.vocabulary.pad_id).max(initial=0) + 1]


def encode_unlabelled(encoder: RowEncoder, columns: Mapping[str, Any]) -> Encoded:
    """Encodes a row whose class is to be predicted. Any label is ignored."""
    assert isinstance(encoder, ClassRows)
    return Encoded([encoder.example(columns, 0)], form=encoder.form)
