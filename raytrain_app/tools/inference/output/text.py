"""Writes rows as JSONL or CSV."""

import csv
import io
import re
from collections.abc import Iterable

from raytrain_app.data.rows import is_null
from raytrain_app.errors import counted
from raytrain_app.storage.upload import BinaryWriter
from raytrain_app.tools.inference.output.rows import Rows, as_json, as_text, batches, encoded, heading_of, plain

_FORMULA = re.compile(r"\s*[=@]|\s*[-+](?![\d.,]+(e[-+]?\d+)?%?\Z)|[\t\r]", re.IGNORECASE)


def write_jsonl(rows: Rows, stream: BinaryWriter) -> list[str]:
    for batch in batches(rows):
        stream.write(encoded("".join(f"{as_json(row)}\n" for row in batch)))
    return []


def write_csv(rows: Rows, stream: BinaryWriter) -> list[str]:
    """CSV can't mark a cell as text, so an apostrophe keeps a spreadsheet from running one as a formula.

    The input's own cells get one too, since they may have been written by anybody, as a ticket or a review is.
    """
    guarded = 0

    def cell(value: object) -> str:
        nonlocal guarded
        value = plain(value)
        if is_null(value):
            return ""
        text = as_text(value)
        if isinstance(value, int | float) or not _FORMULA.match(text):
            return text
        guarded += 1
        return f"'{text}"

    def write(lines: Iterable[Iterable[object]]) -> None:
        text = io.StringIO()
        csv.writer(text).writerows(map(cell, line) for line in lines)
        stream.write(encoded(text.getvalue()))

    names = list({name: None for row in rows() for name in row})
    write([map(heading_of, names)])
    for batch in batches(rows):
        write(map(row.get, names) for row in batch)
    if not guarded:
        return []
    return [
        f"An apostrophe is put before {counted(guarded, 'cell')} that a spreadsheet would run as a formula. "
        "For the exact text, end --output in .xlsx, .jsonl or .parquet."
    ]
