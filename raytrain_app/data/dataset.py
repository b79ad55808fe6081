"""A tokenised data set, in a memory-mapped Arrow file."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raytrain_app.data.cache.checksummed import open_sealed, release_pages
from raytrain_app.data.examples import Example, arrays_at, filled_classifier_columns
from raytrain_app.data.rows import with_new_name
from raytrain_app.errors import RunError
from raytrain_app.storage.location import Location, storage_errors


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
