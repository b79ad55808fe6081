"""Examples: rows as tokens, in a memory-mapped Arrow file."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raytrain_app.data.cache.checksummed import open_sealed, release_pages
from raytrain_app.data.rows import with_new_name
from raytrain_app.errors import RunError
from raytrain_app.storage.location import Location, storage_errors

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


@dataclass(frozen=True)
class Examples:
    """A tokenised data set. Only its fields are pickled; each process maps the file, so a node holds one copy.

    A sampler draws rows, and the examples of a split chat are one row. Each window of a long document is a row here.
    """

    file: Location
    example_class: type[Example]
    subset: bytes | None = field(
        default=None, repr=False
    )  # the examples that are used, as a bit for each example of the file
    joins_rows: bool = True  # false for a stored run that began by sampling every example alone
    renamed: tuple[tuple[str, str], ...] = ()  # the old and the new name of each file that has moved since

    def __reduce__(self) -> tuple[object, ...]:
        return Examples, (self.file, self.example_class, self.subset, self.joins_rows, self.renamed)

    def __len__(self) -> int:
        return len(self._indices)

    def only(self, is_kept: NDArray[np.bool_]) -> "Examples":
        """Returns the marked examples."""
        in_file = np.zeros(self._table.num_rows, bool)
        in_file[self._indices[is_kept]] = True
        return replace(self, subset=np.packbits(in_file).tobytes())

    def of_subset(self, values: NDArray[Any]) -> NDArray[Any]:
        """Returns these examples' values, given one for each example of the file."""
        return values[self._indices]

    def take(self, numbers: Iterable[int]) -> list[Example]:
        if self.has_images:  # or the resident memory would grow to the size of all the images
            release_pages()
        indices = self._indices[np.fromiter(numbers, np.intp)]
        batches = np.searchsorted(self._batch_starts, indices, side="right") - 1
        positions = indices - self._batch_starts[batches]
        return [self._example_at(*each) for each in zip(batches.tolist(), positions.tolist(), strict=True)]

    def _example_at(self, batch: int, at: int) -> Example:
        columns, optional = self._columns_by_batch[batch]
        place = columns["place"][at].as_py() or f"row {columns['row'][at].as_py() + 1:,} of the data"
        return self.example_class(
            columns["input_ids"][at].values.to_numpy(),
            columns["labels"][at].values.to_numpy(),
            columns["references"][at].as_py(),
            columns["reply_start"][at].as_py(),
            columns["calls"][at].as_py(),
            columns["role"][at].as_py(),
            tuple(image.as_buffer() for image in columns["images"][at]) if self.has_images else (),
            task=columns["task"][at].as_py(),
            place=with_new_name(place, self.renamed),
            **arrays_at(optional, at),
        )

    def take_whole_rows(self, rows: Iterable[int]) -> list[list[Example]]:
        """Returns the examples of these rows, as `row_starts` counts them."""
        bounds = self._whole_row_bounds
        spans = [range(bounds[row], bounds[row + 1]) for row in rows]
        examples = iter(self.take(chain.from_iterable(spans)))
        return [list(islice(examples, len(span))) for span in spans]

    def row_starts(self) -> NDArray[np.intp]:
        """Returns the first example of each row of the files, of which a document with all its windows is one."""
        return self._whole_row_bounds[:-1]

    def take_rows(self, rows: Iterable[int]) -> list[Example]:
        return self.take(number for row in rows for number in range(*self._row_bounds[row : row + 2]))

    def record_batches(self) -> list[pa.RecordBatch]:
        """Returns all of the file's examples, whatever the `subset`."""
        return self._table.to_batches()

    def sum_by_row(self, values: NDArray[np.int64]) -> NDArray[np.int64]:
        """Sums a value for each example over the examples of each row."""
        return np.add.reduceat(values, self._row_bounds[:-1])

    def sources(self) -> NDArray[np.int32]:
        """Returns the position of each example's source in the job's list. The positions ascend."""
        return self._table["source"].to_numpy()[self._indices]

    def row_numbers(self) -> NDArray[np.int64]:
        """Returns the position of each example's row among all rows of the sources, including those left out."""
        return self._table["row"].to_numpy()[self._indices]

    def roles(self) -> NDArray[np.int8]:
        return self._table["role"].to_numpy()[self._indices]

    def classes(self) -> NDArray[np.int32]:
        """Returns each of a classifier's examples' class. It is 0 for all that have a `class_set` or `scores`."""
        return pc.list_flatten(self._table["labels"]).to_numpy()[self._indices]

    def flattened(self, column: str) -> tuple[NDArray[np.intp], NDArray[Any]]:
        """Returns the items of all the examples' lists in a column, after the example that each item belongs to."""
        lists = self._table[column].take(self._indices)
        return pc.list_parent_indices(lists).to_numpy(), pc.list_flatten(lists).to_numpy()

    def has_calls(self) -> bool:
        return bool(self._table["calls"].is_valid().to_numpy()[self._indices].any())

    def rows_by_source(self) -> tuple[int, ...]:
        return tuple(np.bincount(self.sources()[self._row_bounds[:-1]]).tolist())

    def lengths(self, column: str = "input_ids") -> NDArray[np.int64]:
        return pc.list_value_length(self._table[column]).to_numpy()[self._indices]

    def token_counts(self) -> NDArray[np.int64]:
        return self.example_class.count_tokens(self.lengths(), self.lengths("labels"))

    def target_counts(self) -> NDArray[np.int64]:
        return self._table["targets"].to_numpy()[self._indices].astype(np.int64)

    @cached_property
    def has_tasks(self) -> bool:
        """Whether the examples are prompts, whose one target only reserves room for a reply."""
        return "task" in self._table.schema.names and self._table["task"].null_count < self._table.num_rows

    def tasks(self) -> Iterator[str]:
        column = self._table["task"]
        return (column[at].as_py() for at in self._indices.tolist())

    @cached_property
    def has_images(self) -> bool:
        return any(len(chunk.values) for chunk in self._table["images"].chunks)

    @cached_property
    def _row_bounds(self) -> NDArray[np.intp]:
        """Each row's first example, followed by the number of examples."""
        joins = self._table["joins_previous"].to_numpy()[self._indices] & self.joins_rows
        return np.append(np.flatnonzero(~joins), len(self))

    @cached_property
    def _whole_row_bounds(self) -> NDArray[np.intp]:
        return np.append(np.flatnonzero(np.diff(self.row_numbers(), prepend=-1)), len(self))

    @cached_property
    def _columns_by_batch(self) -> list[tuple[dict[str, pa.Array], dict[str, pa.Array]]]:
        """Each batch's columns, and its classifier's. A whole table's cell takes a search through all its batches."""
        return [
            (dict(zip(batch.schema.names, batch.columns, strict=True)), filled_classifier_columns(batch))
            for batch in self.record_batches()
        ]

    @cached_property
    def _batch_starts(self) -> NDArray[np.intp]:
        return np.cumsum([0, *(batch.num_rows for batch in self.record_batches())])[:-1]

    @cached_property
    def _table(self) -> pa.Table:
        with storage_errors(self.file):
            reader = open_sealed(self.file)
        if reader is None:
            raise RunError(
                f"storage: the token cache {self.file} is damaged. "
                "Delete that file, and run the same command, which tokenises the data again and continues the run."
            )
        return reader.read_all()

    @cached_property
    def _indices(self) -> NDArray[np.intp]:
        if self.subset is None:
            return np.arange(self._table.num_rows)
        return np.flatnonzero(np.unpackbits(np.frombuffer(self.subset, np.uint8)))
