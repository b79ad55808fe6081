"""Reads a sheet of an Excel workbook as rows, with openpyxl. Every cell is the text that Excel shows."""

import warnings
import zipfile
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, TYPE_CHECKING

import numpy as np

from raytrain_app.data.readers.cells import distinct_names
from raytrain_app.data.readers.expansion import LONG_ROW_BYTES, ExpansionLimit
from raytrain_app.data.readers.file import DataFile, check_size
from raytrain_app.data.readers.tables.cell_formats import format_cell
from raytrain_app.data.readers.tables.delimited import columns_to_drop
from raytrain_app.data.readers.tables.header import TITLE_LINES
from raytrain_app.data.readers.tables.sheet_layout import SheetLayout, SheetRow, with_merged_cells_filled
from raytrain_app.data.readers.tables.workbook_archive import WORKBOOK, has_a_workbook, in_usual_form, part_key
from raytrain_app.data.readers.tables.workbook_limits import check_workbook
from raytrain_app.data.rows import BadCell, Row, folded
from raytrain_app.errors import JobError, RaytrainError, counted, either, first_line, suggest
from raytrain_app.run.migrations.rules import reads_workbooks_as_shown

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell import Cell
    from openpyxl.worksheet.worksheet import Worksheet

_UNCOMPUTED = "holds a formula whose result was not saved; open the workbook in Excel, and save it again."
_MOST_NAMED = 5


def is_workbook(file: DataFile, has_workbook_suffix: bool) -> bool:
    """Tells a workbook from any other zip file. A damaged file is what its name says."""
    try:
        with zipfile.ZipFile(file.path) as archive:
            return has_a_workbook(archive)
    except zipfile.BadZipFile:
        return has_workbook_suffix


def read_workbook(file: DataFile) -> Iterator[Row]:
    """Yields the rows of one sheet of the workbook."""
    try:
        layouts = check_workbook(file)
        with in_usual_form(file.path) as stream:
            sheet = _chosen_sheet(file, _opened(stream, as_values=True))
            formulas = _opened(stream, as_values=False)[sheet.title]
            sheet_rows = _sheet_rows(file, sheet, formulas, formulas.max_row or 0)
            yield from _rows(file, sheet.title, sheet_rows, layouts[_part_of(stream, sheet.title)])
    except (RaytrainError, OSError):
        raise
    except Exception as error:  # the zip file, its XML and openpyxl each have errors of their own
        raise JobError(
            f"{file.name}: cut short, damaged or not an Excel workbook ({first_line(error)}); save or copy it again."
        ) from None


def _opened(stream: IO[bytes], as_values: bool) -> "Workbook":
    from openpyxl import load_workbook

    warnings.filterwarnings("ignore", module="openpyxl")  # it warns of every feature that it would not write back
    return load_workbook(stream, read_only=True, data_only=as_values, keep_links=False)


def _part_of(stream: IO[bytes], title: str) -> str:
    """Returns the `part_key` of the sheet's XML."""
    from openpyxl.reader.workbook import WorkbookParser

    with zipfile.ZipFile(stream) as archive:
        parser = WorkbookParser(archive, WORKBOOK, keep_links=False)
        parser.parse()
        return next(part_key(relation.target) for sheet, relation in parser.find_sheets() if sheet.name == title)


def _chosen_sheet(file: DataFile, workbook: "Workbook") -> "Worksheet":
    """Returns the sheet that the source names, or else the first visible sheet that has the job's columns."""
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    asked = file.request.source.sheet
    if asked in sheets:
        return sheets[asked]
    if asked:
        for name, sheet in sheets.items():
            if folded(name) == folded(asked):
                return sheet
        raise JobError(f"{file.request.key}.sheet: {file.name} has no sheet {asked}; {suggest(asked, sheets)}")

    visible = [sheet for sheet in sheets.values() if sheet.sheet_state == "visible"] or list(sheets.values())
    heads = {sheet: list(islice(_sheet_rows(file, sheet, sheet), TITLE_LINES)) for sheet in visible}

    def has_job_columns(sheet: "Worksheet") -> bool:
        return any(file.request.count_matching_columns(row.texts) for row in heads[sheet])

    filled = [sheet for sheet in visible if heads[sheet]] or visible
    chosen = next(filter(has_job_columns, filled), filled[0])
    others = [sheet.title for sheet in filled if sheet is not chosen]
    if others:
        file.note(f"only the sheet {chosen.title} is read; set sheet to read {either(others[:5])}.", "other sheets")
    return chosen


def _sheet_rows(file: DataFile, sheet: "Worksheet", formulas: "Worksheet", stated_rows: int = 0) -> Iterator[SheetRow]:
    """Yields the rows that are not empty. `formulas` is the same sheet, opened to show its formulas."""
    sheet.reset_dimensions()  # some programs state the wrong dimensions
    formulas.reset_dimensions()
    expansion = ExpansionLimit(file)  # many cells may share one long text
    for number, (cells, sources) in enumerate(zip(sheet.iter_rows(), formulas.iter_rows(), strict=True), 1):
        file.progress = min(number / max(stated_rows, 1), 0.99)
        size = sum(len(cell.value) for cell in cells if isinstance(cell.value, str))
        _check_long_row(size, expansion, f"{file.name}, sheet {sheet.title}", number)
        texts = [_text_of(cell, source) for cell, source in zip(cells, sources, strict=True)]
        if any(map(str.strip, texts)):
            yield SheetRow(number, texts)


def _check_long_row(size: int, expansion: ExpansionLimit, place: str, number: int) -> None:
    check_size(size, f"{place}, row {number}", "shorten it")
    if size > LONG_ROW_BYTES:
        expansion.check(np.array([size]), number - 1)


def _text_of(cell: "Cell", source: "Cell") -> str:
    """Returns what the cell shows, as a `BadCell` if that is no value. `source` is the same cell, as a formula."""
    if cell.data_type == "e":
        shown = str(cell.value)
        return BadCell.of(shown, f"the cell {source.coordinate} shows {shown}; mend it or remove the row.")
    if source.data_type == "f" and cell.value is None and cell.data_type == "n":
        formula = source.value if isinstance(source.value, str) else "="
        return BadCell.of(formula, f"the cell {source.coordinate} {_UNCOMPUTED}")
    if isinstance(cell.value, str):
        return _unescaped(cell.value).replace("\r\n", "\n").replace("\r", "\n")
    return format_cell(cell.value, cell.number_format or "General")


def _unescaped(text: str) -> str:
    if "_x" not in text:
        return text
    from openpyxl.utils.escape import unescape

    return str(unescape(text))


def _header_index(file: DataFile, head: list[SheetRow]) -> int:
    """Returns the index of the first row with the job's columns, or else with several filled cells."""

    def score(index: int) -> tuple[int, bool]:
        texts = head[index].texts
        filled = [text for text in texts if text]
        return file.request.count_matching_columns(texts), len(filled) > 1

    return max(range(len(head)), key=score)


def _rows(file: DataFile, title: str, sheet_rows: Iterator[SheetRow], layout: SheetLayout) -> Iterator[Row]:
    """Yields the rows below the header, with their cells named. A title may stand above the header."""
    place = f"{file.name}, sheet {title}"
    head = list(islice(sheet_rows, TITLE_LINES))
    if not head:
        return
    names = file.request.source.columns
    header_number = 0
    if names is None:
        index = _header_index(file, head)
        header_number = head[index].number
        if index:
            file.note(f"the header is taken from row {header_number}; what is above it is passed over.", "title")
        names = [name.strip() for name in head[index].texts]
        head = head[index + 1 :]
    unused = columns_to_drop(file, names, f"{place}, row {max(header_number, 1)}")
    _note_what_is_hidden(file, layout, names, header_number)
    distinct = distinct_names(names)
    usable = file.request.usable_columns()
    usable_names = [name for name in names if folded(name) in usable]
    expansion = ExpansionLimit(file)  # many rows may share one long merged cell
    body = _noting_unnamed_cells(file, chain(head, sheet_rows), names)
    is_as_shown = reads_workbooks_as_shown(file.request.tokenisation)
    for number, texts in with_merged_cells_filled(body, layout.merged if is_as_shown else [], len(names)):
        here = f"{place}, row {number}"
        size = sum(map(len, texts))
        _check_long_row(size, expansion, place, number)
        columns = dict(zip(names, texts, strict=False))
        # Any other column's `BadCell` makes a bad row only if the job reads it.
        bad = [cell for cell in map(columns.get, usable_names) if isinstance(cell, BadCell)]
        if not is_as_shown:
            columns = {name: str(text) for name, text in columns.items()}
        cells = dict(zip(distinct, map(str, texts), strict=False)) if file.request.keeps_cells else None
        if bad:
            yield Row(here, {}, size, bad[0].problem, cells)
        elif any(map(str.strip, columns.values())):
            yield Row(here, {name: text for name, text in columns.items() if name not in unused}, size, cells=cells)


def _note_what_is_hidden(file: DataFile, layout: SheetLayout, names: list[str], header_number: int) -> None:
    rows = [str(number) for number in layout.hidden_rows if number > header_number]
    columns = [name for hidden in layout.hidden_columns[: len(names)] for name in names[hidden.start : hidden.stop]]
    for kind, found in (("row", rows), ("column", list(filter(None, columns)))):
        if found:
            listed = ", ".join(found[:_MOST_NAMED]) + (", ..." if len(found) > _MOST_NAMED else "")
            sentence = f"the sheet has {counted(len(found), f'hidden {kind}')} ({listed}), read like any other"
            file.note(f"{sentence}; to leave out a {kind}, delete it.", f"hidden {kind}s")


def _noting_unnamed_cells(file: DataFile, rows: Iterator[SheetRow], names: list[str]) -> Iterator[SheetRow]:
    """Yields the rows, with a note on the first cell that holds something and has no header."""
    from openpyxl.utils import get_column_letter

    named = {index for index, name in enumerate(names) if name}
    for row in rows:
        unnamed = [index for index, text in enumerate(row.texts) if index not in named and text.strip()]
        if unnamed:
            cell = f"{get_column_letter(unnamed[0] + 1)}{row.number}"
            file.note(
                f"cells with no header, such as {cell}, are passed over; name their column to read them.", "unnamed"
            )
        yield row
        if unnamed:
            break
    yield from rows
