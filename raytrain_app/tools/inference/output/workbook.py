"""Writes rows as an Excel workbook, in which a text is always a text cell, and so never a formula or a number."""

import math
import re
from datetime import date, datetime
from typing import TYPE_CHECKING

from pyarrow import types

from raytrain_app.data.readers.cells import ArrowCell
from raytrain_app.data.rows import is_null
from raytrain_app.errors import JobError
from raytrain_app.storage.upload import BinaryWriter
from raytrain_app.tools.inference.output.rows import Rows, Unclosed, as_text, encoded, heading_of, plain

if TYPE_CHECKING:
    from openpyxl.cell import Cell

MAX_ROWS = 1_048_575  # below the header
MAX_COLUMNS = 16_384
MAX_CELL_CHARACTERS = 32_767  # in UTF-16
_EXACT_BELOW = 10**15  # Excel keeps 15 digits
_FIRST_YEAR = 1900
# What XML can't hold or would change, and the underscore of a text that already looks like an escape.
_TO_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")

_Value = str | float | date | None


class TooLargeForExcel(JobError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"--output: {problem}; end the name in .csv, .jsonl or .parquet.")


def write_workbook(rows: Rows, stream: BinaryWriter) -> list[str]:
    """Writes one sheet. openpyxl passes its rows through a temporary file, so they are never all in memory."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    def cell(value: _Value) -> "Cell | _Value":
        if not isinstance(value, str):
            return value
        text = WriteOnlyCell(sheet, value)
        text.data_type = "s"  # openpyxl takes `=1+1` for a formula, and `#N/A` for an error
        text.number_format = "@"  # so that it is still text after an edit
        return text

    names = _checked_names(rows)
    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("Predictions")
    sheet.freeze_panes = "A2"
    sheet.append([cell(_value_of(heading_of(name))) for name in names])
    for row in rows():
        sheet.append([cell(_value_of(row.get(name))) for name in names])
    workbook.save(Unclosed(stream))
    return []


def _checked_names(rows: Rows) -> list[str]:
    """Returns the columns' names. Raises if Excel would cut anything off."""
    names: dict[str, None] = {}
    for number, row in enumerate(rows(), 1):
        if number > MAX_ROWS:
            raise TooLargeForExcel(f"a sheet holds {MAX_ROWS:,} rows at most")
        for name, value in row.items():
            names[name] = None
            text = _value_of(value)
            length = len(text.encode("utf-16-le")) // 2 if isinstance(text, str) else 0
            if length > MAX_CELL_CHARACTERS:
                raise TooLargeForExcel(
                    f"the {name} of row {number:,} has {length:,} characters, and a cell holds {MAX_CELL_CHARACTERS:,}"
                )
        if len(names) > MAX_COLUMNS:
            raise TooLargeForExcel(f"a sheet holds {MAX_COLUMNS:,} columns at most")
    return list(names)


def _value_of(cell: object) -> _Value:
    """Returns a number or a date if Excel holds it exactly, and otherwise escaped text."""
    value = plain(cell)
    if is_null(value) or value == "":
        return None
    if isinstance(cell, ArrowCell) and (types.is_date(cell.array.type) or types.is_timestamp(cell.array.type)):
        moment: date = cell.array[0].as_py()
        is_too_fine = isinstance(moment, datetime) and (moment.tzinfo is not None or "." in str(moment))
        if moment.year >= _FIRST_YEAR and not is_too_fine:
            return moment
    if isinstance(value, int) and abs(value) < _EXACT_BELOW:
        return value if isinstance(value, bool) else int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    text = encoded(as_text(value)).decode()
    return _TO_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
