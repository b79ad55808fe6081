"""The model's tokenizer, classes and image processor, which are all that the data pipeline needs of the model."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from raytrain_app.data.examples import Tokens
from raytrain_app.data.images.processor import ImageProcessor
from raytrain_app.data.rows import BadRow
from raytrain_app.errors import JobError
from raytrain_app.run.record import TOKENISATION

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedTokenizerBase

MAX_TEXT_CHARACTERS = 8 << 20  # the tokenizer uses about 150 bytes of memory per character
_PIECE_CHARACTERS = 1 << 20
_MOST_TAILS = 1024
_PLAIN = re.compile("\ufdd0(.*?)\ufdd1")  # Unicode reserves these two characters for a program's internal use


def as_plain_text(token: str) -> str:
    """Marks a special token in a chat's text, so that `chat_tokens` spells it out."""
    return f"\ufdd0{token}\ufdd1"


def unmarked(text: str) -> str:
    return _PLAIN.sub(r"\1", text)


def _check_text(text: str) -> None:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise BadRow(f"an example may have {MAX_TEXT_CHARACTERS >> 20} MiB of text at most; split the row.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRow("the text holds half of a \\uXXXX surrogate pair; complete or remove it.") from None


class Located(NamedTuple):
    """Tokens, with the character offsets at which each starts and ends."""

    ids: Tokens
    starts: Tokens
    ends: Tokens

    @classmethod
    def empty(cls) -> "Located":
        return cls(*np.zeros((3, 0), np.int32))

    def first(self, count: int) -> "Located":
        return Located(self.ids[:count], self.starts[:count], self.ends[:count])

    def then(self, other: "Located", offset: int) -> "Located":
        """Appends the tokens of a text that begins at `offset`."""
        if not offset and not len(self.ids):
            return other
        shifted = (other.ids, other.starts + offset, other.ends + offset)
        return Located(*(np.concatenate(arrays) for arrays in zip(self, shifted, strict=True)))

    def within(self, start: int, stop: int) -> slice:
        """Returns the tokens that have a character in the range. The offsets must ascend."""
        # Some tokenizers trim spaces from offsets, which leaves a token of spaces empty, at its end.
        last = max(self.starts.searchsorted(stop), self.ends.searchsorted(stop, "right"))
        return slice(int(self.ends.searchsorted(start, "right")), int(last))


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: "PreTrainedTokenizerBase | None"  # a model without a tokenizer can train only on tokenised rows
    size: int
    stop_ids: tuple[int, ...] = ()  # as in the base's generation_config.json
    pad_id: int | None = None  # as in the model's config
    labels: tuple[str, ...] = ()  # the names of the head's classes, if it has any
    token_types: int = field(default=0, kw_only=True)  # how many the model tells apart, or 0 if it takes none
    images: ImageProcessor | None = None
    tokenisation: int = TOKENISATION  # the rules that the run began under
    leaves_out_images: bool = False  # whether the job has chosen the text alone, with `model.vision: none`
    _tails: dict[str, Located] = field(default_factory=dict, compare=False)

    @cached_property
    def added_ids(self) -> frozenset[int]:
        return frozenset(self.needed_tokenizer.get_added_vocab().values())

    @cached_property
    def stop_tokens(self) -> frozenset[str]:
        """The tokens at which a server stops the base model."""
        tokenizer = self.needed_tokenizer
        ids = [token for token in (*self.stop_ids, tokenizer.eos_token_id) if token in self.added_ids]
        return frozenset(filter(str.strip, tokenizer.convert_ids_to_tokens(ids)))

    @property
    def needed_tokenizer(self) -> "PreTrainedTokenizerBase":
        if self.tokenizer is None:
            raise JobError("model.path: the model has no tokenizer files; add them, or give tokenised rows.")
        return self.tokenizer

    def tokens(self, text: str, add_special_tokens: bool = True, is_target: bool = False) -> Tokens:
        encoded = self._encode(text, is_target, add_special_tokens=add_special_tokens)
        return np.array(encoded["input_ids"], np.int32)

    def typed_tokens(self, *texts: str, max_length: int | None = None) -> tuple[Tokens, Tokens | None]:
        """Tokenises a text or a pair as a pipeline does. Returns the token types too, if the tokenizer gives them."""
        for text in texts:
            _check_text(text)
        options = {"truncation": True, "max_length": max_length} if max_length else {}
        encoded = self.needed_tokenizer(*texts, verbose=False, return_attention_mask=False, **options)
        types = encoded.get("token_type_ids")
        return np.array(encoded["input_ids"], np.int32), None if types is None else np.array(types, np.int32)

    def document_tokens(self, text: str) -> Tokens:
        """Tokenises a document. A very long text is cut at line ends, with no special tokens between the pieces."""
        if len(text) <= MAX_TEXT_CHARACTERS // 2:
            return self.tokens(text)
        bos = self.needed_tokenizer.bos_token_id
        pieces = []
        if self.tokens("a")[0] == bos:
            pieces.append(np.array([bos], np.int32))
        start = 0
        while start < len(text):
            stop = start + _PIECE_CHARACTERS
            line_end = text.rfind("\n", stop - _PIECE_CHARACTERS // 2, stop)
            if line_end >= 0:
                stop = line_end + 1
            pieces.append(self.tokens(text[start:stop], add_special_tokens=False))
            start = stop
        return np.concatenate(pieces)

    def located_tokens(self, text: str, add_special_tokens: bool, **options: Any) -> Located:
        if not self.needed_tokenizer.is_fast:
            raise JobError("model.path: the tokenizer can't tell where its tokens lie; give tokenised rows.")
        encoded = self._encode(text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, **options)
        offsets = np.fromiter(chain.from_iterable(encoded["offset_mapping"]), np.int32)
        return Located(np.array(encoded["input_ids"], np.int32), offsets[0::2], offsets[1::2])

    def chat_tokens(self, text: str, **options: Any) -> Located:
        """Tokenises text from a chat template, which has written any special tokens that it wants."""
        marked = list(_PLAIN.finditer(text))
        tokens = self.located_tokens(text[: marked[0].start()] if marked else text, False, **options)
        for token, following in zip(marked, [*marked[1:], None], strict=False):
            tokens = tokens.then(self.continued_tokens(token[1], split_special_tokens=True), token.start(1))
            after = text[token.end() : following.start() if following else None]
            tokens = tokens.then(self.continued_tokens(after), token.end())
        return tokens

    def completion_tokens(self, text: str) -> Located:
        """Tokenises a prompt and its completion, between the tokens that the tokenizer puts around any text."""
        if not _PLAIN.search(text):
            return self.located_tokens(text, add_special_tokens=True)
        around = self.located_tokens("a", add_special_tokens=True)
        own = np.flatnonzero(around.ends)  # an added token has no characters
        after = Located(*(values[own[-1] + 1 :] for values in around))
        return around.first(own[0]).then(self.chat_tokens(text), 0).then(after, 0)

    def unknown_pieces(self, target: str) -> list[str]:
        """Returns the characters of a target that have no token, or its words if the tokenizer takes whole words."""
        unknown = self.needed_tokenizer.unk_token_id
        text = target.replace(self.needed_tokenizer.unk_token, " ")
        for pieces in (text, text.split()):
            found = [piece for piece in dict.fromkeys(pieces) if unknown in self.tokens(piece, False, is_target=True)]
            if found:
                return found
        return []

    def tail_tokens(self, text: str) -> Located:
        """Returns `continued_tokens` of the end of a prompt, which is remembered."""
        if text not in self._tails:
            if len(self._tails) == _MOST_TAILS:
                self._tails.clear()
            self._tails[text] = self.continued_tokens(text)
        return self._tails[text]

    def continued_tokens(self, text: str, **options: Any) -> Located:
        """Tokenises text that follows other tokens, without the space that SentencePiece puts at a text's start."""
        before = "a" if text[:1].isspace() else "\n"  # a character that does not merge with the text's first
        ids, starts, ends = self.chat_tokens(before + text, **options)
        first = ends.searchsorted(1, "right")
        return Located(ids[first:], np.maximum(starts[first:] - 1, 0), ends[first:] - 1)

    def spelled(self, tokens: Tokens) -> str:
        """Joins the tokens' own spellings, which is enough to compare two texts, and much faster than decoding."""
        return "".join(map(self.needed_tokenizer.backend_tokenizer.id_to_token, tokens.tolist()))

    def ended(self, tokens: Tokens) -> Tokens:
        end = self.needed_tokenizer.eos_token_id
        if end is None:
            raise JobError("model.path: the tokenizer has no end token; set eos_token in tokenizer_config.json.")
        return tokens if tokens[-1:].tolist() == [end] else np.append(tokens, np.int32(end))

    def repeats_bos(self, tokens: Tokens, text: str) -> int:
        """Returns 1 if the tokenizer added a BOS token to a text that began with its own, or else 0."""
        bos = self.needed_tokenizer.bos_token
        is_doubled = tokens[:2].tolist() == [self.needed_tokenizer.bos_token_id] * 2
        return int(is_doubled and text.startswith(bos) and not text.startswith(bos * 2))

    def check(self, *tokens: int) -> None:
        for token in tokens:
            if not 0 <= token < self.size:
                raise BadRow(
                    f"the token id {token} is outside the model's vocabulary (0 to {self.size - 1}); "
                    "tokenise with the model's own tokenizer."
                )

    def description(self) -> list[Any]:
        """Returns everything that determines how a text is tokenised, but not where the tokenizer's files are."""
        ids = [self.size, self.stop_ids, self.pad_id, self.labels, self.images and self.images.description()]
        ids.append(self.tokenisation)
        if self.leaves_out_images:
            ids.append("without images")
        if self.token_types:
            ids.append(self.token_types)
        tokenizer = self.tokenizer
        if tokenizer is None:
            return ids
        if tokenizer.is_fast:  # truncation and padding are left out, since each call sets them
            rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        else:
            rules = tokenizer.get_vocab()
        options = {name: value for name, value in tokenizer.init_kwargs.items() if isinstance(value, bool)}
        options = {name: value for name, value in options.items() if "local" not in name}
        return [*ids, type(tokenizer).__name__, rules, tokenizer.special_tokens_map, options]

    def _encode(self, text: str, is_target: bool = False, **options: Any) -> "BatchEncoding":
        _check_text(text)
        given = {"text_target" if is_target else "text": text}
        return self.needed_tokenizer(**given, verbose=False, return_attention_mask=False, **options)
