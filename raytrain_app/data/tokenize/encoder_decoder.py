"""Encodes rows for an encoder-decoder: the prompt is the source, and each reply is a target sequence of its own."""

import json
from dataclasses import replace
from datetime import date
from typing import ClassVar, Self

import numpy as np

from raytrain_app.config.schema.data import DataSection
from raytrain_app.data.chat.renderer import Rendered
from raytrain_app.data.examples import IGNORED, Example, Length, Tokens
from raytrain_app.data.formats.forms import TOKENISED, Segments, TokenisedRow
from raytrain_app.data.rows import BadRow, UnfitJob
from raytrain_app.data.tokenize.encoder import Encoded, Lengths, RowEncoder, checked_masks
from raytrain_app.data.tokenize.vocabulary import Vocabulary
from raytrain_app.errors import JobError
from raytrain_app.run.migrations.rules import checks_the_tokens_of_targets

_MOST_NAMED = 40  # characters


class EncoderDecoderExample(Example):
    """An example whose `input_ids` are the source and whose `labels` are the target."""

    @classmethod
    def from_reply(cls, prompt: Tokens, reply: Tokens) -> Self:
        return cls(prompt, reply)

    @classmethod
    def synthetic(cls, source: Tokens, target: Tokens) -> Self:
        return cls(source, target)

    @staticmethod
    def count_tokens(input_length: Length, label_length: Length) -> Length:
        return input_length + label_length

    @property
    def targets(self) -> int:
        return int(np.count_nonzero(self.labels != IGNORED))

    def model_inputs(self) -> dict[str, Tokens]:
        return {"input_ids": self.input_ids, "labels": self.labels}  # the model makes its decoder's input from labels

    def next_tokens(self) -> Tokens:
        return self.labels

    def last_turn(self) -> tuple[Tokens, Tokens]:
        return self.input_ids, self.labels[self.labels != IGNORED]

    def question(self) -> bytes | None:
        return self.input_ids.tobytes()

    def without_prompt(self) -> Self | None:
        return replace(self, input_ids=self.input_ids[-1:])  # the end token

    def read_and_learned(self) -> tuple[Tokens, Tokens]:
        return self.last_turn()

    def marked_tokens(self) -> list[tuple[int, bool]]:
        source, target = self.last_turn()
        return [(token, False) for token in source.tolist()] + [(token, True) for token in target.tolist()]


class EncoderDecoderRows(RowEncoder):
    example_class = EncoderDecoderExample
    length_keys: ClassVar[tuple[str, ...]] = ("max_length", "max_target_length")
    uses_own_template = False
    can_spell_tokens = False
    masks_parts = False

    def __init__(self, data: DataSection, vocabulary: Vocabulary, today: date) -> None:
        if data.targets == "all":
            raise JobError("data.targets: an encoder-decoder does not predict its source; use replies or last.")
        if data.special_tokens == "text":
            raise JobError("data.special_tokens: text is only for decoder-only models; leave this key out.")
        super().__init__(data, vocabulary, today)

    def truncate(self, example: Example, encoded: Encoded, lengths: Lengths) -> Example | None:
        source = example.input_ids
        if len(source) > lengths.max_length and encoded.form != TOKENISED:
            if encoded.is_chat:  # truncation would cut off the question that the target answers
                return None
            if source[-1] == self.vocabulary.needed_tokenizer.eos_token_id:
                example = replace(example, input_ids=np.append(source[: lengths.max_length - 1], source[-1]))
        return super().truncate(example, encoded, lengths)

    def tokens_read(self, input_ids: Tokens, labels: Tokens) -> Tokens:
        return np.concatenate([input_ids, labels[labels != IGNORED]])

    def _from_tokens(self, row: TokenisedRow) -> Example:
        if row.labels is None:
            raise BadRow("an encoder-decoder needs labels; give the source as input_ids and the target as labels.")
        source = self._checked_tokens("input_ids", row.input_ids)
        target = self._checked_tokens("labels", row.labels)
        is_kept, _ = checked_masks(row, len(source))
        return EncoderDecoderExample(source[is_kept], target)

    def _from_chat(self, rendered: Rendered) -> Encoded:
        replies = [(reply, transcript) for transcript in rendered.transcripts for reply in transcript.replies]
        examples = []
        for reply, transcript in sorted(replies, key=lambda item: item[0].turn):
            text = transcript.text[reply.start : reply.stop].removesuffix(reply.stop_string)
            target = text.removesuffix(rendered.format.stop_string.removesuffix(reply.stop_string))
            example = self._example(transcript.text[: reply.start], target, rendered.answer(transcript, reply))
            examples.append(replace(example, calls=rendered.calls(transcript, [(reply, None)])))
        return Encoded(examples, warnings=rendered.warnings, is_chat=True)

    def _from_completion(self, prompt: str, completion: str) -> Encoded:
        return Encoded([self._example(prompt, completion, completion)], {self.vocabulary.needed_tokenizer.eos_token})

    def _from_templated(self, prompt: str, completion: str) -> Encoded:
        assert self.renderer
        reply, stop_string = self.renderer.markup.through_stop(completion)
        return self._from_completion(prompt, reply.removesuffix(stop_string))  # the tokenizer adds its own end token

    def _from_text(self, text: str | Segments) -> Encoded:
        raise UnfitJob("an encoder-decoder can't learn from text alone; set data.prompt and data.completion.")

    def _prompt_tokens(self, prompt: str, is_chat: bool) -> list[int]:
        return self.vocabulary.tokens(prompt).tolist()

    def _example(self, source: str, target: str, reference: str) -> Example:
        labels = self.vocabulary.ended(self.vocabulary.tokens(target, is_target=True))
        if checks_the_tokens_of_targets(self.vocabulary.tokenisation):
            self._refuse_unknown_tokens(target, labels)
        return EncoderDecoderExample(self.vocabulary.tokens(source), labels, [reference])

    def _refuse_unknown_tokens(self, target: str, labels: Tokens) -> None:
        """Raises if the model would be taught to write the unknown token where the text has something else."""
        tokenizer = self.vocabulary.needed_tokenizer
        unknown = tokenizer.unk_token_id
        if unknown in (None, tokenizer.eos_token_id, tokenizer.bos_token_id):
            return
        count = np.count_nonzero(labels == unknown)
        if not count or count <= target.count(tokenizer.unk_token):
            return
        pieces = self.vocabulary.unknown_pieces(target)
        named = json.dumps(pieces[:_MOST_NAMED], ensure_ascii=False)
        more = f" and {len(pieces) - _MOST_NAMED:,} more" if len(pieces) > _MOST_NAMED else ""
        raise BadRow(
            f"the tokenizer has no token for {named}{more} in the target, so the model would learn to write "
            f"{tokenizer.unk_token} there; list them in model.add_tokens, or use a model whose tokenizer has them."
        )
