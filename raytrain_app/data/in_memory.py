"""Saves rows that are given in Python as a file, so that the run's job names its data like any other job."""

import hashlib
import json
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from raytrain_app.errors import JobError, first_line
from raytrain_app.storage.location import Location, storage_errors

FOLDER = ".raytrain-rows"

Rows = Iterable[Mapping[str, Any]]
"""A `datasets.Dataset`, or a list of dicts."""


def saved(key: str, rows: Rows, storage: Location) -> str:
    """Writes the rows to the storage, under a name made from their content, and returns the file's location."""
    if isinstance(rows, Mapping | str | bytes):
        raise JobError(f"{key}: give a Dataset or a list of rows; of a DatasetDict, give one split.")
    is_arrow = hasattr(rows, "with_format") and hasattr(rows, "data")
    with tempfile.TemporaryDirectory() as scratch:
        local = Path(scratch, "rows")
        with local.open("wb") as file:
            if is_arrow:
                _write_arrow(rows, file)
            else:
                _write_json(key, rows, file)
        with local.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        suffix = "arrow" if is_arrow else "jsonl"
        target = storage / FOLDER / f"{digest[:32]}.{suffix}"
        with storage_errors(storage):
            if not target.exists():
                target.upload(local)
    return str(target)


def _write_arrow(dataset: Any, file: BinaryIO) -> None:
    """Writes a `datasets.Dataset`. It is known by its methods, so that raytrain does not depend on that library."""
    tables = dataset.with_format("arrow")  # this follows any `select` or `shuffle`
    with pa.ipc.new_stream(file, tables[:0].schema) as writer:
        for table in tables.iter(1000):
            writer.write_table(table)


def _write_json(key: str, rows: Rows, file: BinaryIO) -> None:
    for number, row in enumerate(rows):
        try:
            line = json.dumps(row, default=lambda value: value.tolist())  # for NumPy's and torch's values
            file.write(line.encode() + b"\n")
        except (AttributeError, TypeError, ValueError) as error:
            raise JobError(
                f"{key}[{number}]: not JSON ({first_line(error)}); use text, numbers, lists and dicts."
            ) from None
