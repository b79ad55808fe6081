"""Encodes rows for a reward model, which reads a prompt with its reply and gives one score at the last token.

The tokens are those that a server scores: the whole chat as its template renders it, or else the plain texts.
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from raytrain_app.data.chat.messages import ChatImage
from raytrain_app.data.chat.renderer import Rendered
from raytrain_app.data.examples import IGNORED, Example, Role, Tokens
from raytrain_app.data.formats.forms import Content, Segments, TokenisedRow
from raytrain_app.data.formats.preferences import encode_replies, is_a_pair, read_pair, read_reply
from raytrain_app.data.images.chats import ImageChatRows
from raytrain_app.data.rows import Cells, UnfitJob
from raytrain_app.data.tokenize.decoder import DecoderRows
from raytrain_app.data.tokenize.encoder import Encoded, Lengths, RowEncoder, checked_masks
from raytrain_app.data.tokenize.encoder_decoder import EncoderDecoderExample, EncoderDecoderRows


def _only_last(tokens: Tokens) -> Tokens:
    return np.append(np.full(len(tokens) - 1, IGNORED, np.int32), tokens[-1])


class ScoredExample(Example):
    """A decoder's example whose one label marks the position that is scored."""

    @classmethod
    def from_reply(cls, prompt: Tokens, reply: Tokens) -> Self:
        return cls.synthetic(np.append(prompt, reply), reply)

    @classmethod
    def synthetic(cls, source: Tokens, target: Tokens) -> Self:
        return cls(source, _only_last(source))

    @property
    def targets(self) -> int:
        return int(self.labels[-1] != IGNORED)

    @property
    def needed_tokens(self) -> Tokens:
        return self.input_ids

    def next_tokens(self) -> Tokens:
        return self.labels


class ScoredEncoderDecoderExample(EncoderDecoderExample):
    """As in `T5ForSequenceClassification`, the encoder and the decoder both read the whole text."""

    @classmethod
    def from_reply(cls, prompt: Tokens, reply: Tokens) -> Self:
        return cls(np.append(prompt, reply), np.append(prompt, reply))

    @property
    def targets(self) -> int:
        return int(self.labels[-1] != IGNORED)

    def next_tokens(self) -> Tokens:
        return _only_last(self.labels)

    def marked_tokens(self) -> list[tuple[int, bool]]:
        return list(zip(self.input_ids.tolist(), (self.next_tokens() != IGNORED).tolist(), strict=True))


class _ScoredRows(RowEncoder):
    length_keys: ClassVar[tuple[str, ...]] = ("max_length",)
    masks_parts = False
    writes_replies = False

    def encode_content(self, form: str, content: Content) -> Encoded:
        encoded = super().encode_content(form, content)
        return replace(encoded, examples=[self._scored(encoded.examples[0].input_ids)])

    def truncate(self, example: Example, encoded: Encoded, lengths: Lengths) -> Example | None:
        cut = self._scored(example.input_ids, lengths.max_length)
        return replace(example, input_ids=cut.input_ids, labels=cut.labels)

    def _scored(self, tokens: Tokens, limit: int | None = None) -> Example:
        kept = self._until_scored(tokens, limit)
        return self.example_class.from_reply(kept[:0], kept)

    @abstractmethod
    def _until_scored(self, tokens: Tokens, limit: int | None) -> Tokens:
        """Returns at most `limit` tokens, the last of which is the one that `transformers` takes the score at."""

    def _from_tokens(self, row: TokenisedRow) -> Example:
        tokens = self._checked_tokens("input_ids", row.input_ids)
        is_kept, _ = checked_masks(row, len(tokens))
        return self._scored(tokens[is_kept])

    def _from_chat(self, rendered: Rendered) -> Encoded:
        text = self._needed_renderer().template.text(rendered.chat)
        return Encoded([self._scored(self.vocabulary.chat_tokens(text).ids)], warnings=rendered.warnings)

    def _from_templated(self, prompt: str, completion: str) -> Encoded:
        return Encoded([self._scored(self.vocabulary.chat_tokens(prompt + completion).ids)])

    def _from_text(self, text: str | Segments) -> Encoded:
        if isinstance(text, Segments):
            raise UnfitJob("a reward model does not read segments; give a chat, or a prompt and a completion.")
        tokens = self.vocabulary.tokens(text)
        return Encoded([self._scored(tokens[self.vocabulary.repeats_bos(tokens, text) :])])


class ScoredDecoderRows(_ScoredRows, DecoderRows):
    example_class = ScoredExample

    def _until_scored(self, tokens: Tokens, limit: int | None) -> Tokens:
        return tokens[: np.flatnonzero(tokens[:limit] != self.vocabulary.pad_id).max(initial=0) + 1]

    def _from_completion(self, prompt: str, completion: str) -> Encoded:
        return self._from_text(prompt + completion)


class ScoredImageChatRows(ImageChatRows, ScoredDecoderRows):
    def _holding(self, example: Example, images: list[ChatImage]) -> Example:
        """Takes all that follows the last image as the reply, since only that may be cut, or differ from a prefix."""
        image_tokens = np.flatnonzero(example.input_ids == self.processor.token_id)
        return replace(super()._holding(example, images), reply_start=int(image_tokens.max(initial=-1)) + 1)


class ScoredEncoderDecoderRows(_ScoredRows, EncoderDecoderRows):
    example_class = ScoredEncoderDecoderExample

    def _until_scored(self, tokens: Tokens, limit: int | None) -> Tokens:
        end = self.vocabulary.stop_ids[0]
        body = tokens[:-1] if tokens[-1] == end else tokens
        return np.append(body if limit is None else body[: limit - 1], np.int32(end))

    def _from_completion(self, prompt: str, completion: str) -> Encoded:
        """Tokenises the prompt and the completion separately, so that each has its end token."""
        tokens = np.append(self.vocabulary.tokens(prompt), self.vocabulary.tokens(completion))
        return Encoded([self._scored(tokens)])


def encode_for_scoring(encoder: RowEncoder, columns: Mapping[str, Any]) -> Encoded:
    """Encodes a row's one reply, or both replies of a pair. Each is scored alone, so a pair of equals is kept."""
    forms = encoder.forms
    cells = Cells(columns)
    if is_a_pair(forms, cells):
        form, replies = read_pair(forms, cells)
    else:
        form, reply = read_reply(forms, cells)
        replies = [reply]
    return encode_replies(encoder, form, replies, [Role.DESIRABLE] * len(replies), columns)
