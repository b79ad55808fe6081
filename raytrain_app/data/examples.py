"""An example, which is a row as tokens, and its columns in the token cache."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

IGNORED = -100
_OPENING_TOKENS = 3

Tokens = NDArray[np.int32]
ImageFile: TypeAlias = bytes | pa.Buffer
Length = TypeVar("Length", int, NDArray[np.int64])

SCHEMA = pa.schema(
    [
        ("input_ids", pa.large_list(pa.int32())),
        ("labels", pa.large_list(pa.int32())),
        ("references", pa.large_list(pa.large_string())),
        ("reply_start", pa.int32()),
        ("calls", pa.large_string()),
        ("role", pa.int8()),
        ("images", pa.large_list(pa.large_binary())),  # each as the bytes of its file
        ("token_type_ids", pa.large_list(pa.int32())),
        ("class_set", pa.large_list(pa.int32())),
        ("scores", pa.large_list(pa.float32())),
        ("task", pa.large_string()),
        ("place", pa.large_string()),
        ("targets", pa.int32()),
        ("row", pa.int64()),  # a document's windows share a row number, as do the examples of a split chat
        ("joins_previous", pa.bool_()),  # whether it is sampled together with the example before it
        ("source", pa.int32()),
    ]
)


_CLASSIFIER_COLUMNS = ("token_type_ids", "class_set", "scores")  # these are null for any other example


class Role(IntEnum):
    """What an example is to its row. The fingerprints of stored runs depend on these numbers."""

    PLAIN = 0
    CHOSEN = 1
    REJECTED = 2  # follows its pair's chosen reply
    DESIRABLE = 3
    UNDESIRABLE = 4
    CONTINUED = 5  # a later turn of the reply before it, which the chat template made an example of its own


JOINING_ROLES = (Role.REJECTED, Role.CONTINUED)  # such an example belongs with the one before it


@dataclass(eq=False)
class Sampled:
    """What an online objective knows of an example's targets. Each tensor covers those in this rank's slice."""

    advantage: float
    never_drawn: tuple[int, ...] = ()  # the tokens that sampling left out
    by_sampler: NDArray[np.float64] | None = None  # all targets' log-probabilities, if another model drew them
    at_start: "torch.Tensor | None" = None  # the log-probabilities under the model as the run began
    before_updates: "torch.Tensor | None" = None  # and as this step began


@dataclass(frozen=True, eq=False)
class Example:
    """A decoder's example. As in `transformers`, `labels` is as long as `input_ids` and is not shifted.

    `EncoderDecoderExample` overrides whatever differs when the target is a sequence of its own.
    """

    input_ids: Tokens
    labels: Tokens
    # What the last reply should say. None means its own tokens, and an empty list that it is not scored.
    references: list[str] | None = field(default=None, repr=False)
    reply_start: int = 0  # the index of the last reply's first token, or 0 if the labels tell
    # For the tool_calls metric, as JSON: each calling turn's `start`, its `calls`, and the template's `text` for them.
    calls: str | None = field(default=None, repr=False)
    role: int = Role.PLAIN
    images: tuple[ImageFile, ...] = field(default=(), repr=False)
    draw: tuple[int, ...] = ()  # in a training step, the seed, the epoch and the row, on which augmentation depends
    token_type_ids: Tokens | None = None  # which text of a classifier's pair each token is from
    class_set: NDArray[np.int32] | None = None  # the indices of a multi-label row's classes
    scores: NDArray[np.float32] | None = None  # a regression's targets
    task: str | None = field(default=None, repr=False)  # for a prompt that rewards will judge, its row as JSON
    place: str | None = None  # of its row, such as "train.jsonl, line 3"
    sampled: Sampled | None = field(default=None, repr=False)  # if the targets were sampled in this step

    @classmethod
    def from_reply(cls, prompt: Tokens, reply: Tokens) -> Self:
        return cls(np.append(prompt, reply), np.append(np.full_like(prompt, IGNORED), reply))

    @classmethod
    def synthetic(cls, source: Tokens, target: Tokens) -> Self:
        """Returns an example for trying out a model, with all possible targets. A decoder reads only `source`."""
        return cls(source, source)

    @classmethod
    def without_targets(cls) -> Self:
        return cls(np.zeros(2, np.int32), np.full(2, IGNORED, np.int32))

    @staticmethod
    def count_tokens(input_length: Length, label_length: Length) -> Length:
        return input_length

    @property
    def tokens(self) -> int:
        return self.count_tokens(len(self.input_ids), len(self.labels))

    @property
    def decoder_tokens(self) -> int:
        """Returns the length of an encoder-decoder's target, or 0 for a decoder."""
        return self.tokens - len(self.input_ids)

    @property
    def targets(self) -> int:
        """Returns the number of tokens that count in the loss. A decoder's first token never counts."""
        return int(np.count_nonzero(self.labels[1:] != IGNORED))

    @property
    def needed_tokens(self) -> Tokens:
        """Returns the tokens that the loss depends on: a decoder's up to the position of its last target."""
        return self.input_ids[: np.flatnonzero(self.labels != IGNORED).max(initial=1)]

    @cached_property
    def image_digest(self) -> bytes:
        """Equal only for examples with the same images, and empty without any."""
        return _digest_of(self.images)

    def content(self) -> bytes:
        """Returns bytes that are equal only for examples with the same tokens, targets and images."""
        tokens = len(self.input_ids).to_bytes(8, "little") + self.input_ids.tobytes() + self.labels.tobytes()
        optional = (getattr(self, name) for name in _CLASSIFIER_COLUMNS)
        return tokens + self.image_digest + b"".join(values.tobytes() for values in optional if values is not None)

    def without_prompt(self) -> Self | None:
        """Returns the same targets after only the prompt's last tokens, which in a chat open the assistant's turn."""
        start = int(np.flatnonzero(self.labels != IGNORED).min(initial=len(self.labels))) - _OPENING_TOKENS
        if start <= 0 or self.images:
            return None
        return replace(self, input_ids=self.input_ids[start:], labels=self.labels[start:], reply_start=0)

    def label_content(self) -> bytes:
        """Returns bytes that are equal only for examples with the same label, if that is no part of their text."""
        return b""

    def read_and_learned(self) -> tuple[Tokens, Tokens]:
        """Returns the tokens of the text that are no targets, and those that are."""
        is_target = self.labels != IGNORED
        return self.input_ids[~is_target], self.labels[is_target]

    def model_inputs(self) -> dict[str, Tokens]:
        """Returns the keyword arguments of the model's own forward pass."""
        return {"input_ids": self.input_ids}

    def next_tokens(self) -> Tokens:
        """Returns the target, or IGNORED, of each position that the model gives logits for."""
        return np.append(self.labels[1:], np.int32(IGNORED))

    def last_turn(self) -> tuple[Tokens, Tokens]:
        """Returns the prompt of the last reply, and that reply."""
        targets = np.flatnonzero(self.labels != IGNORED)
        reply_starts = targets[np.diff(targets, prepend=-2) > 1]
        start = self.reply_start or max(1, reply_starts[-1])
        reply = self.labels[start:]
        return self.input_ids[:start], reply[reply != IGNORED]

    def question(self) -> bytes | None:
        """Returns bytes that are equal only for examples that ask the same, or None for a text with no prompt."""
        prompt, _ = self.last_turn()
        return prompt.tobytes() + self.image_digest if len(prompt) > 1 else None

    def prompt(self, tokens: Sequence[int]) -> tuple[int, ...]:
        """Returns a prompt of these tokens, which come after all of the example's images."""
        return prompt_with(tokens, self.images)

    def marked_tokens(self) -> list[tuple[int, bool]]:
        """Returns each token in reading order, with whether it is a target."""
        labels = [IGNORED, *self.labels[1:].tolist()]
        tokens = zip(self.input_ids.tolist(), labels, strict=True)
        return [(token, False) if label == IGNORED else (label, True) for token, label in tokens]


class ImagePrompt(tuple[int, ...]):
    """A prompt's tokens with its images. Two prompts with the same tokens differ if their images do."""

    images: tuple[ImageFile, ...]
    digest: bytes

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) and self.digest == getattr(other, "digest", None)

    def __hash__(self) -> int:
        return hash((*self, self.digest))


def prompt_with(tokens: Sequence[int], images: Sequence[ImageFile]) -> tuple[int, ...]:
    if not images:
        return tuple(tokens)
    prompt = ImagePrompt(tokens)
    prompt.images = tuple(images)
    prompt.digest = _digest_of(images)
    return prompt


def _digest_of(images: Sequence[ImageFile]) -> bytes:
    return b"".join(hashlib.sha256(image).digest() for image in images)


def micro_batch_groups(examples: Iterable[Example]) -> list[list[Example]]:
    """Groups the examples that have to be in one micro-batch, since their loss is not a sum over them."""
    return _grouped(examples, JOINING_ROLES)


def by_reply(examples: Iterable[Example]) -> list[list[Example]]:
    """Groups the examples of each reply. The first of a group has the reply's role."""
    return _grouped(examples, (Role.CONTINUED,))


def _grouped(examples: Iterable[Example], joining: tuple[Role, ...]) -> list[list[Example]]:
    groups: list[list[Example]] = []
    for example in examples:
        if groups and example.role in joining:
            groups[-1].append(example)
        else:
            groups.append([example])
    return groups


class Origin(NamedTuple):
    """Where an example comes from. These are the last columns of `SCHEMA`."""

    row: int
    joins_previous: bool
    source: int


def record_batch(examples: Sequence[Example], origins: Sequence[Origin]) -> pa.RecordBatch:
    columns = {}
    for name in SCHEMA.names:
        items = origins if name in Origin._fields else examples
        columns[name] = [getattr(item, name) for item in items]
    return pa.record_batch(columns, schema=SCHEMA)


def filled_classifier_columns(table: pa.RecordBatch) -> dict[str, pa.Array]:
    present = (name for name in _CLASSIFIER_COLUMNS if name in table.schema.names)
    return {name: table[name] for name in present if table[name].null_count < table.num_rows}


def arrays_at(columns: dict[str, pa.Array], index: int) -> dict[str, Any]:
    return {name: column[index].values.to_numpy() for name, column in columns.items() if column[index].is_valid}
