"""Writes rows as JSONL, CSV or Parquet, one batch at a time."""

import base64
import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from raytrain_app.data.rows import Number, is_null
from raytrain_app.storage.upload import BinaryWriter

Rows = Callable[[], Iterable[dict[str, Any]]]  # reads the rows from their start, each time that it is called

_BATCH_ROWS = 512
_FORMULA = re.compile(r"\s*[=@]|\s*[-+](?![\d.,]+(e[-+]?\d+)?%?\Z)|[\t\r]", re.IGNORECASE)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=lambda binary: base64.b64encode(binary).decode())


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # half of a surrogate pair becomes its JSON escape


def _batches(rows: Rows) -> Iterator[list[dict[str, Any]]]:
    remaining = iter(rows())
    while batch := list(islice(remaining, _BATCH_ROWS)):
        yield batch


def write_jsonl(rows: Rows, stream: BinaryWriter) -> None:
    for batch in _batches(rows):
        stream.write(_encoded("".join(f"{as_json(row)}\n" for row in batch)))


def write_csv(rows: Rows, stream: BinaryWriter) -> None:
    def write(lines: Iterable[Iterable[Any]]) -> None:
        text = io.StringIO()
        csv.writer(text).writerows(map(_cell, line) for line in lines)
        stream.write(_encoded(text.getvalue()))

    names = list({name: None for row in rows() for name in row})
    write([names])
    for batch in _batches(rows):
        write(map(row.get, names) for row in batch)


def _cell(value: Any) -> str:
    """Returns a cell's text. An apostrophe keeps a spreadsheet from running text that looks like a formula."""
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    if is_null(value):
        return ""
    return value.text if isinstance(value, Number) else as_json(value)


def _as_text(value: Any) -> bytes | None:
    """Returns a value of a Parquet column whose values have no type in common."""
    if value is None:
        return None
    return _encoded(value if isinstance(value, str) else as_json(value))


def write_parquet(rows: Rows, stream: BinaryWriter) -> None:
    types = _column_types(rows)
    schema = pa.schema({name: pa.string() if kind is None else kind for name, kind in types.items()})

    def column(name: str, batch: list[dict[str, Any]]) -> list[Any]:
        values = [row.get(name) for row in batch]
        if types[name] is not None:
            return values
        return [_as_text(value) for value in values]

    with parquet.ParquetWriter(pa.PythonFile(_Unclosed(stream), "w"), schema) as writer:
        for batch in _batches(rows):
            writer.write_table(pa.table({name: column(name, batch) for name in types}, schema))


def _column_types(rows: Rows) -> dict[str, pa.DataType | None]:
    """Returns a type that fits each column's values, or None for a column that has to be written as JSON text."""
    types: dict[str, pa.DataType | None] = {}
    for batch in _batches(rows):
        for name in {name: None for row in batch for name in row}:
            if types.setdefault(name, pa.null()) is None:
                continue
            try:
                batch_type = pa.array([row.get(name) for row in batch]).type
                both = [pa.schema({name: types[name]}), pa.schema({name: batch_type})]
                types[name] = pa.unify_schemas(both, promote_options="permissive").field(0).type
            except (pa.ArrowException, OverflowError, UnicodeError):
                types[name] = None
    return {name: None if kind is None or "struct<>" in str(kind) else kind for name, kind in types.items()}


class _Unclosed(io.RawIOBase):
    """Gives pyarrow a stream to write to, and leaves closing the stream to its owner."""

    def __init__(self, stream: BinaryWriter) -> None:
        self._stream = stream

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        self._stream.write(content)
        return len(content)


WRITERS: dict[str, Callable[[Rows, BinaryWriter], None]] = {
    ".jsonl": write_jsonl,
    ".csv": write_csv,
    ".parquet": write_parquet,
}
