"""Reads Parquet and Arrow files as rows of JSON-like values and bytes."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet, types

from raytrain_app.data.readers import expansion
from raytrain_app.data.readers.cells import ArrowCell
from raytrain_app.data.readers.file import DataFile
from raytrain_app.data.rows import ClassIndex, Number, Row, Struct
from raytrain_app.errors import JobError, first_line

Convert = Callable[[Any], Any]


def read_columnar(file: DataFile) -> Iterator[Row]:
    """Yields the rows of a Parquet or Arrow file."""
    number = 0
    limit = expansion.ExpansionLimit(file)
    batches = _parquet_batches(file) if file.format == "parquet" else _arrow_batches(file)
    try:
        schema = parquet.read_schema(file.path) if file.format == "parquet" and file.request.keeps_cells else None
        for batch in batches:
            _refuse_repeated_names(file, batch.schema.names)
            sizes = sum(map(expansion.decoded_sizes, batch.columns), np.zeros(len(batch), np.int64))
            limit.check(sizes, number)
            rows_at_once = len(batch) if sizes.sum() <= expansion.BATCH_BYTES else 1
            stored = _stored_rows(batch, schema or batch.schema, rows_at_once)
            for columns, size in zip(_converted_rows(batch, rows_at_once), sizes.tolist(), strict=True):
                number += 1
                cells = _cells(columns, *next(stored)) if file.request.keeps_cells else None
                yield Row(f"{file.name}, row {number}", columns, size, cells=cells)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise JobError(
            f"{file.name}, row {number + 1}: cut short, damaged or not {file.format.title()} "
            f"({first_line(error)}); copy or write the file again."
        ) from None


def _refuse_repeated_names(file: DataFile, names: list[str]) -> None:
    repeated = [name for name in names if names.count(name) > 1]
    if repeated:
        raise JobError(f"{file.name}: two columns are named {repeated[0]!r}; rename one.")


def _converted_rows(batch: pa.RecordBatch, rows_at_once: int) -> Iterator[dict[str, Any]]:
    """Yields each row as Python values by column name, converting `rows_at_once` rows at a time."""
    names = batch.schema.names
    metadata = batch.schema.metadata or {}
    class_names = _class_names(metadata.get(b"huggingface", b""))
    for start in range(0, len(batch), rows_at_once):
        piece = batch.slice(start, rows_at_once)
        columns = {name: _values(piece[name], class_names.get(name)) for name in names}
        for index in range(len(piece)):
            yield {name: values[index] for name, values in columns.items()}


def _stored_rows(
    batch: pa.RecordBatch, schema: pa.Schema, rows_at_once: int
) -> Iterator[tuple[list[pa.Array], dict[bytes, bytes] | None]]:
    """Yields each row's cells in the types of the file's `schema`, with its metadata.

    The batch's own types may differ, since a column of long repeated texts is read as a dictionary.
    """
    metadata = schema.metadata
    for start in range(0, len(batch), rows_at_once):
        piece = batch.slice(start, rows_at_once)
        columns = [column.cast(kind) for column, kind in zip(piece.columns, schema.types, strict=True)]
        for index in range(len(piece)):
            yield [column.slice(index, 1) for column in columns], metadata


def _cells(
    columns: dict[str, Any], arrays: list[pa.Array], metadata: dict[bytes, bytes] | None
) -> dict[str, ArrowCell]:
    values = zip(columns.items(), arrays, strict=True)
    return {name: ArrowCell(value, array, metadata) for (name, value), array in values}


def _parquet_batches(file: DataFile) -> Iterator[pa.RecordBatch]:
    metadata = parquet.read_metadata(file.path)

    def opened(as_dictionaries: Iterable[int]) -> parquet.ParquetFile:
        return parquet.ParquetFile(
            file.path, metadata=metadata, read_dictionary=list(as_dictionaries), buffer_size=1 << 20, pre_buffer=False
        )

    done = 0
    for index in range(metadata.num_row_groups):
        with opened(range(metadata.num_columns)) as encoded:
            rows, as_dictionaries = expansion.plan_row_group(encoded, index, f"{file.name}, row {done + 1}")
        with opened(as_dictionaries) as reader:
            for batch in filter(len, reader.iter_batches(rows, row_groups=[index], use_threads=False)):
                done += len(batch)
                file.progress = done / metadata.num_rows
                yield batch


def _arrow_batches(file: DataFile) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(str(file.path)) as stream:
        is_stream = stream.read(6) != b"ARROW1"
        stream.seek(0)
        reader = pa.ipc.open_stream(stream) if is_stream else pa.ipc.open_file(stream)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        for index, batch in enumerate(batches, 1):
            file.progress = stream.tell() / stream.size() if is_stream else index / reader.num_record_batches
            for start in range(0, len(batch), expansion.BATCH_ROWS):
                yield batch.slice(start, expansion.BATCH_ROWS)


@lru_cache(1)
def _class_names(description: bytes) -> dict[str, list[str]]:
    """Returns the names of each `ClassLabel` column's classes, from the description that `datasets` adds to a file."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        features = json.loads(description)["info"]["features"].items()
        items = {name: each.get("feature", each) for name, each in features if isinstance(each, dict)}  # of lists
        return {name: list(item["names"]) for name, item in items.items() if "names" in item}
    return {}


def _class_index(names: list[str], value: int) -> ClassIndex:
    index = ClassIndex(value)
    index.name = str(names[value]) if 0 <= value < len(names) else ""  # -1 marks a row without a label
    return index


def _class_indices(names: list[str], values: list[int | None]) -> list[ClassIndex | None]:
    return [_apply(partial(_class_index, names), value) for value in values]


def _values(column: pa.Array, class_names: list[str] | None) -> list[Any]:
    convert: Convert | None
    if class_names and types.is_integer(column.type):
        convert = partial(_class_index, class_names)
    elif class_names and isinstance(column.type, expansion.LISTS) and types.is_integer(column.type.value_type):
        convert = partial(_class_indices, class_names)
    else:
        convert = _converter(column.type)
    values = column.to_pylist()
    return [_apply(convert, value) for value in values] if convert else values


def _apply(convert: Convert | None, value: Any) -> Any:
    return convert(value) if convert and value is not None else value


def _converter(kind: pa.DataType) -> Convert | None:
    """Returns the conversion for non-null values of this type, or None if they need none."""
    if types.is_struct(kind):
        fields = {field.name: _converter(field.type) for field in kind}
        return lambda value: Struct({name: _apply(fields[name], item) for name, item in value.items()})
    if types.is_map(kind):
        of_item = _converter(kind.item_type)
        return lambda pairs: {str(key): _apply(of_item, item) for key, item in pairs}
    if isinstance(kind, expansion.LISTS):
        of_item = _converter(kind.value_type)
        return (lambda items: [_apply(of_item, item) for item in items]) if of_item else None
    if types.is_dictionary(kind):
        return _converter(kind.value_type)
    if isinstance(kind, pa.JsonType):  # how `datasets` stores a column of mixed types
        return lambda text: json.loads(text, parse_float=Number)
    if types.is_float32(kind):  # 0.1, not 0.10000000149
        return lambda value: float(str(np.float32(value)))
    if types.is_decimal(kind):
        return lambda value: format(value, "f")
    if types.is_temporal(kind) or isinstance(kind, pa.UuidType):
        return str
    return None
