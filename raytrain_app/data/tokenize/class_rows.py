"""Encodes rows for a classifier: an input, and its class, its classes or its scores."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from raytrain_app.data.chat.reading import unpacked
from raytrain_app.data.examples import IGNORED, Example, Tokens
from raytrain_app.data.formats import class_labels
from raytrain_app.data.formats.class_columns import RowsToClassify, label_cell, texts_of
from raytrain_app.data.formats.class_names import Classes
from raytrain_app.data.formats.forms import TOKENISED, TokenisedRow
from raytrain_app.data.rows import BadRow, Cells, UnfitJob
from raytrain_app.data.tokenize.decoder import DecoderRows
from raytrain_app.data.tokenize.encoder import Encoded, Lengths, RowEncoder, checked_masks
from raytrain_app.errors import counted, suggest
from raytrain_app.run.migrations.rules import reads_every_kind_of_label

_TEXT_PAIR = "text pair"  # how the name of that form of row begins
_LARGE_SCORE = 100


class ClassExample(Example):
    """An example whose only label is the index of its class, or 0 if it has a `class_set` or `scores` instead."""

    @classmethod
    def of(cls, tokens: Tokens, token_types: Tokens | None = None) -> Self:
        return cls(tokens, np.zeros(1, np.int32), token_type_ids=token_types)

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

    def model_inputs(self) -> dict[str, Tokens]:
        if self.token_type_ids is None:
            return super().model_inputs()
        return super().model_inputs() | {"token_type_ids": self.token_type_ids}

    def question(self) -> bytes | None:
        return self.input_ids.tobytes() + token_types_of(self).tobytes() + self.image_digest

    def label_content(self) -> bytes:
        return b"".join(each.tobytes() for each in (self.labels, self.class_set, self.scores) if each is not None)

    def read_and_learned(self) -> tuple[Tokens, Tokens]:
        return self.input_ids, self.input_ids[:0]

    def marked_tokens(self) -> list[tuple[int, bool]]:
        return [(token, False) for token in self.input_ids.tolist()]


def token_types_of(example: Example) -> Tokens:
    """Returns the example's token types, or the zeros that an encoder assumes without them."""
    return np.zeros_like(example.input_ids) if example.token_type_ids is None else example.token_type_ids


@dataclass(frozen=True)
class EncodedTexts(Encoded):
    texts: tuple[str, ...] = ()  # from which the tokenizer truncates a pair


class ClassRows(DecoderRows):
    """Encodes a text or a pair of texts. As in a `transformers` pipeline, no chat template applies."""

    example_class: ClassVar[type[Example]] = ClassExample
    uses_own_template = False

    def encode(self, columns: Mapping[str, Any]) -> Encoded:
        """Encodes a row that has exactly one class."""
        if self._reads_every_kind:
            label = class_labels.only_class_in(label_cell(self.forms, columns), self.classes)
            index = self.index_of(class_labels.name_in(label))
        else:
            name = class_labels.earlier_name_in(self.forms.label.value(columns))
            if name not in self.classes.indices:
                raise self._unknown(name)
            index = self.classes.indices[name]
        return _labelled(self.encode_input(columns), "label", labels=np.array([index], np.int32))

    def encode_input(self, columns: Mapping[str, Any]) -> Encoded:
        """Returns the row's example, without its label."""
        if not self.forms.data.text and Cells(columns).has("input_ids"):
            return Encoded([self._from_token_columns(Cells(columns))], form=TOKENISED)
        texts = texts_of(self.forms, columns) if self._reads_every_kind else [self.forms.text.fill(columns)]
        example = self._example(*self.vocabulary.typed_tokens(*texts))
        if len(texts) == 1:
            return Encoded([example], form="text")
        warnings = set()
        if example.token_type_ids is None and not self._separates_pairs:
            warnings.add("two texts that this tokenizer joins with nothing between; start data.text_pair with a mark")
        return EncodedTexts([example], warnings=warnings, form=_TEXT_PAIR, texts=tuple(texts))

    def truncate(self, example: Example, encoded: Encoded, lengths: Lengths) -> Example | None:
        """Cuts as the tokenizer does: the longer text of a pair first, and never an end token that it adds."""
        limit = lengths.max_length
        if isinstance(encoded, EncodedTexts):
            if limit < self.vocabulary.needed_tokenizer.num_special_tokens_to_add(pair=True) + len(encoded.texts):
                return None
            cut = self._example(*self.vocabulary.typed_tokens(*encoded.texts, max_length=limit))
        else:
            tokenizer = self.vocabulary.tokenizer
            kept = np.arange(limit)
            if tokenizer is not None and self.vocabulary.tokens("a")[-1] in tokenizer.all_special_ids:
                kept[-1] = len(example.input_ids) - 1
            types = example.token_type_ids
            cut = self._example(example.input_ids[kept], None if types is None else types[kept])
        return replace(example, input_ids=cut.input_ids, token_type_ids=cut.token_type_ids)

    @cached_property
    def classes(self) -> Classes:
        return Classes(self.vocabulary.labels)

    def index_of(self, name: str) -> int:
        index = self.classes.index_of(name)
        if index is None:
            raise self._unknown(name)
        return index

    def _unknown(self, name: str) -> UnfitJob:
        known = self.vocabulary.labels
        advice = suggest(name, known)
        if len(known) > 20 and "?" not in advice:  # no name is close, and there are too many to list
            advice = "mend it."
        return UnfitJob(f"the label {name!r} is not one of the {len(known):,} classes of the training data; {advice}")

    def _from_token_columns(self, cells: Cells) -> Example:
        tokens = self._checked_tokens("input_ids", unpacked("input_ids", cells["input_ids"]))
        if not self._reads_every_kind:
            return self._example(tokens, None)
        mask = unpacked("attention_mask", cells["attention_mask"])
        masks = {} if mask is None else {"attention_mask": mask}
        is_kept, _ = checked_masks(TokenisedRow(tokens, None, masks), len(tokens))
        types = unpacked("token_type_ids", cells["token_type_ids"])
        if types is None:
            return self._example(tokens[is_kept], None)
        is_valid = isinstance(types, list) and all(type(each) is int and 0 <= each < 2**31 for each in types)
        if not is_valid or len(types) != len(tokens):
            raise BadRow(f"token_type_ids is not a type, such as 0 or 1, for each of the {len(tokens)} input_ids.")
        return self._example(tokens[is_kept], np.array(types, np.int32)[is_kept])

    def _example(self, tokens: Tokens, types: Tokens | None) -> Example:
        if not len(tokens):
            raise BadRow("the text has no tokens; fill it in or remove the row.")
        self.vocabulary.check(int(tokens.max()))
        known_types = self.vocabulary.token_types
        if types is None or not known_types or not self._reads_every_kind:
            return self._read_by_model(tokens, None)
        if types.max() >= known_types:
            raise UnfitJob(
                f"a token has the type {types.max()}, and the model has {counted(known_types, 'token type')}; "
                "tokenise with the model's own tokenizer, or join the texts in data.text."
            )
        return self._read_by_model(tokens, types)

    def _read_by_model(self, tokens: Tokens, types: Tokens | None) -> Example:
        """Leaves out token types that are all 0, which an encoder assumes."""
        return ClassExample.of(tokens, types if types is not None and types.any() else None)

    @property
    def _reads_every_kind(self) -> bool:
        return reads_every_kind_of_label(self.vocabulary.tokenisation)

    @cached_property
    def _separates_pairs(self) -> bool:
        added = self.vocabulary.needed_tokenizer.num_special_tokens_to_add
        return added(pair=True) > added(pair=False)


class DecoderClassRows(ClassRows):
    def _read_by_model(self, tokens: Tokens, types: Tokens | None) -> Example:
        """Drops trailing pad tokens, since `transformers` classifies at the last token that is not one."""
        length = np.flatnonzero(tokens != self.vocabulary.pad_id).max(initial=0) + 1
        return ClassExample.of(tokens[:length], None if types is None else types[:length])


def _labelled(encoded: Encoded, what: str, warning: str = "", **label: Any) -> Encoded:
    (example,) = encoded.examples
    warnings = encoded.warnings | {warning} if warning else encoded.warnings
    form = TOKENISED if encoded.form == TOKENISED else f"{encoded.form} and {what}"
    return replace(encoded, examples=[replace(example, **label)], warnings=warnings, form=form)


def encode_multi_label(encoder: RowEncoder, columns: Mapping[str, Any]) -> Encoded:
    """Encodes a row that has any number of classes, which it names, or marks in a multi-hot vector."""
    assert isinstance(encoder, ClassRows)
    classes = encoder.classes
    cell = label_cell(encoder.forms, columns)
    names = list(map(class_labels.name_in, class_labels.items_in(cell, classes)))
    flags = class_labels.flags_in(names)
    are_names = len(set(names)) == len(names) and all(name in classes for name in names)
    if flags is None or are_names:
        indices = sorted(set(map(encoder.index_of, names)))
    elif len(flags) == len(classes):
        indices = np.flatnonzero(flags).tolist()
    else:
        raise BadRow(f"the label has {len(flags)} flags, for {len(classes)} classes; give a 0 or 1 for each class.")
    is_blank = not names and class_labels.list_in(cell) is None
    warning = "a blank label, and so no class" if is_blank else ""
    return _labelled(encoder.encode_input(columns), "labels", warning, class_set=np.array(indices, np.int32))


def encode_scored(encoder: RowEncoder, columns: Mapping[str, Any]) -> Encoded:
    """Encodes a regression's row."""
    assert isinstance(encoder, ClassRows)
    scores = class_labels.scores_in(label_cell(encoder.forms, columns))
    outputs = len(encoder.classes)
    if len(scores) != outputs:
        raise BadRow(f"the label has {counted(len(scores), 'score')}, and the model predicts {outputs}; mend it.")
    warning = ""
    if max(map(abs, scores)) > _LARGE_SCORE:
        warning = f"a score past {_LARGE_SCORE}, which a new head is slow to reach; scale the scores to about 1"
    return _labelled(encoder.encode_input(columns), "score", warning, scores=np.array(scores, np.float32))


def encode_unlabelled(encoder: RowEncoder, columns: Mapping[str, Any]) -> Encoded:
    """Encodes a row whose label is to be predicted. Any label is ignored."""
    assert isinstance(encoder, ClassRows)
    forms = encoder.forms
    assert isinstance(forms, RowsToClassify)
    encoded = encoder.encode_input(columns)
    is_pair = encoded.form == _TEXT_PAIR
    is_as_trained = is_pair == forms.trained_form.startswith(_TEXT_PAIR)
    if is_as_trained or forms.data.text or TOKENISED in (encoded.form, forms.trained_form):
        return encoded
    if is_pair:
        return replace(encoded, warnings=encoded.warnings | {"two texts, though most training rows had one"})
    raise UnfitJob(
        "the row has one text, and the model was trained on pairs; name both, as in "
        'data.text="{first}" data.text_pair="{second}".'
    )
