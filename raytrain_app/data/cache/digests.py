"""Hashes of tokenised examples. Stored runs hold some of them, so none may change."""

import hashlib
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raytrain_app.data.cache.checksummed import release_pages
from raytrain_app.data.dataset import Examples
from raytrain_app.data.examples import Role, arrays_at, filled_classifier_columns

Digests = NDArray[np.uint64]


def digest_tokens(batch: pa.RecordBatch, digest: "hashlib._Hash") -> None:
    """Adds the batch's images, roles and tokens to `digest`. Stored runs depend on the order of the bytes."""
    if "images" in batch.schema.names:
        for image in batch["images"].values:
            digest.update(image.as_buffer())
    roles = batch["role"].to_pylist() if "role" in batch.schema.names else [Role.PLAIN] * batch.num_rows
    token_columns = (batch["input_ids"], batch["labels"])
    columns = [(column.offsets.to_pylist(), column.values.to_numpy()) for column in token_columns]
    optional = filled_classifier_columns(batch)
    tasks = batch["task"].to_pylist() if "task" in batch.schema.names else [None] * batch.num_rows
    for index, role in enumerate(roles):
        digest.update((tasks[index] or "").encode())
        for name, cell in arrays_at(optional, index).items():
            digest.update(name.encode() + len(cell).to_bytes(8, "little") + cell.tobytes())
        if role != Role.PLAIN:
            digest.update(bytes([role]))
        for offsets, values in columns:
            tokens = values[offsets[index] : offsets[index + 1]]
            digest.update(len(tokens).to_bytes(8, "little") + tokens.tobytes())


def fingerprint_of(examples: int, digest: "hashlib._Hash") -> str:
    """Returns what a run records of its tokens. Stored runs are compared by it, so its form must not change."""
    return f"{examples} examples, tokens {digest.hexdigest()[:16]}"


def example_digests(batch: pa.RecordBatch) -> Iterator[bytes]:
    """Yields 8 bytes for each example, which depend on its tokens, its labels and its images."""
    images = batch["images"].values
    columns = (_token_lists(batch["input_ids"]), _token_lists(batch["labels"]), _bounds(batch["images"]))
    for input_ids, labels, (first_image, end) in zip(*columns, strict=True):
        digest = hashlib.sha256(len(input_ids).to_bytes(8, "little"))
        digest.update(input_ids)
        digest.update(labels)
        for index in range(first_image, end):
            digest.update(images[index].as_buffer())
        yield digest.digest()[:8]


def row_digests(examples: Examples, with_columns: bool = False) -> Digests:
    """Returns a hash for each row. Rows have the same one if the model reads and learns the same from them.

    `with_columns` is for prompts whose rewards may depend on any column, all of which must then be equal.
    """
    by_batch = []
    for batch in examples.record_batches():
        digests = np.frombuffer(b"".join(example_digests(batch)), "<u8")
        by_batch.append(digests + _label_digests(batch, with_columns))
        release_pages()
    return combined_by_row(examples, examples.of_subset(np.concatenate(by_batch)))


def combined_by_row(examples: Examples, digests: Digests) -> Digests:
    """Combines the digests of each row's examples, so that their order matters."""
    starts = examples.row_starts()
    positions = np.arange(len(digests)) - np.repeat(starts, np.diff(starts, append=len(digests)))
    odd_weights = (2 * positions + 1).astype(np.uint64)
    return np.add.reduceat(digests * odd_weights, starts)


def digest_of(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def _label_digests(batch: pa.RecordBatch, with_columns: bool) -> Digests:
    """Hashes what `example_digests` leaves out: a reply's role, a classifier's columns and a prompt's answers."""
    columns = {"role": batch["role"]} if batch["role"].to_numpy().any() else {}
    columns |= filled_classifier_columns(batch)
    if batch["task"].null_count < batch.num_rows:
        columns["references"] = batch["references"]
    if with_columns:
        columns["task"] = batch["task"]
    digests = np.zeros(batch.num_rows, np.uint64)
    for name, column in columns.items():
        # An empty cell adds nothing, since a column may be empty in one batch and filled in the next.
        cells = (digest_of(f"{name}{cell!r}".encode()) if cell else 0 for cell in column.to_pylist())
        digests += np.fromiter(cells, np.uint64, batch.num_rows)
    return digests


def _token_lists(column: pa.LargeListArray) -> Iterator[memoryview]:
    tokens = memoryview(column.values.to_numpy())
    return (tokens[start:end] for start, end in _bounds(column))


def _bounds(column: pa.LargeListArray) -> Iterator[tuple[int, int]]:
    return pairwise(column.offsets.to_numpy().tolist())
