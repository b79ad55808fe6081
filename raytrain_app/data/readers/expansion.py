"""Limits the decoded size of Parquet and Arrow rows, where dictionary encoding can repeat a value many times."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import parquet, types

from raytrain_app.data.readers.file import DataFile, check_size, check_value_count
from raytrain_app.data.rows import MAX_ROW_CHARACTERS
from raytrain_app.errors import JobError

BATCH_ROWS = 256
BATCH_BYTES = 8 << 20
LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)

_ADVICE = "split it up"
# Short rows are exempt, since an ordinary file that repeats a system prompt in each row may expand as much.
LONG_ROW_BYTES = 1 << 20
_MAX_EXPANSION = 1000
_EXPANSION_FLOOR = 256 << 20
_LARGEST_CHUNK_TO_PEEK = 256 << 20


def decoded_sizes(array: pa.Array) -> NDArray[np.int64]:
    """Returns about how many bytes each item takes once dictionaries are looked up."""
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return decoded_sizes(array.storage)
    if types.is_dictionary(kind):
        value_sizes = pa.array(decoded_sizes(array.dictionary))
        return value_sizes.take(array.indices).fill_null(0).to_numpy()
    if types.is_struct(kind):
        return sum(map(decoded_sizes, array.flatten()), np.zeros(len(array), np.int64))
    if types.is_map(kind):
        return decoded_sizes(pa.ListArray.from_arrays(array.offsets, array.values))
    if isinstance(kind, LISTS):
        running = np.concatenate([[0], decoded_sizes(array.flatten()).cumsum()])
        ends = pc.list_value_length(array).fill_null(0).to_numpy().cumsum()
        return np.diff(running[ends], prepend=0)
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return pc.binary_length(array).fill_null(0).to_numpy().astype(np.int64)
    if kind in (pa.string_view(), pa.binary_view()) and len(array):
        views = np.frombuffer(array.buffers()[1], np.int32)  # four for each item, of which the first is its length
        lengths = views[::4][array.offset : array.offset + len(array)]
        return np.where(array.is_valid().to_numpy(zero_copy_only=False), lengths, 0).astype(np.int64)
    mean_size = array.nbytes // max(len(array), 1)
    return np.full(len(array), max(mean_size, 1), np.int64)


class ExpansionLimit:
    """Refuses a row that is too long, and a small file whose long rows add up to far more than the file."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        self._bytes_left = max(_EXPANSION_FLOOR, _MAX_EXPANSION * file.initial_stat.st_size)

    def check(self, sizes: NDArray[np.int64], rows_before: int) -> None:
        """Checks the decoded sizes of consecutive rows, and counts the long rows against the file's limit."""
        place = f"{self._file.name}, row {rows_before + sizes.argmax() + 1}"
        check_size(int(sizes.max()), place, _ADVICE)
        self._bytes_left -= int(sizes[sizes > LONG_ROW_BYTES].sum())
        if self._bytes_left < 0:
            raise JobError(
                f"{place}: rows of over {LONG_ROW_BYTES >> 20} MiB may add up to {_EXPANSION_FLOOR >> 20} MiB, or "
                f"{_MAX_EXPANSION:,} times the file's size, at most; take out the rows that repeat a long value."
            )


def plan_row_group(encoded: parquet.ParquetFile, index: int, place: str) -> tuple[int, list[int]]:
    """Chooses how to read a row group in bounded memory. `encoded` reads text as dictionaries.

    Returns the rows in a batch, and the columns that have to stay dictionaries until a row's size is checked.
    """
    group = encoded.metadata.row_group(index)
    chunks = [group.column(column) for column in range(group.num_columns)]
    rows = max(group.num_rows, 1)
    values = sum(chunk.num_values for chunk in chunks) // rows
    check_size(group.total_byte_size // rows, place, _ADVICE)
    check_value_count(values, place, _ADVICE)

    # The metadata counts each dictionary value once. The first row comes with the whole dictionary.
    values_in_a_row = {
        column: chunk.num_values // rows
        for column, chunk in enumerate(chunks)
        if chunk.physical_type == "BYTE_ARRAY"
        and chunk.has_dictionary_page
        and chunk.total_uncompressed_size <= _LARGEST_CHUNK_TO_PEEK
    }
    longest = 0
    if values_in_a_row and group.num_rows:
        first = next(encoded.iter_batches(1, row_groups=[index], use_threads=False))
        longest = max(map(_longest_in_dictionaries, first.columns))
    dictionary_bytes = longest * max(values_in_a_row.values(), default=0)
    row_bytes = group.total_byte_size // rows + 4 * values + dictionary_bytes
    batch_rows = max(BATCH_BYTES // max(row_bytes, 1), 1)
    as_dictionaries = [column for column, count in values_in_a_row.items() if longest * count > MAX_ROW_CHARACTERS]
    return min(batch_rows, BATCH_ROWS), as_dictionaries


def _longest_in_dictionaries(array: pa.Array) -> int:
    """Returns the bytes of the longest value that the array could hold, whether or not an item has that value."""
    if isinstance(array, pa.ExtensionArray):
        return _longest_in_dictionaries(array.storage)
    if types.is_struct(array.type):
        return max(map(_longest_in_dictionaries, array.flatten()), default=0)
    if isinstance(array.type, LISTS):
        return _longest_in_dictionaries(array.values)
    values = array.dictionary if types.is_dictionary(array.type) else array
    return int(decoded_sizes(values).max(initial=0))
