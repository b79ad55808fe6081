"""Reads a sheet of an Excel workbook as rows, with openpyxl. Every cell is the text that Excel shows."""

import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, repeat
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from raytrain_app.data.readers.expansion import LONG_ROW_BYTES, ExpansionLimit
from raytrain_app.data.readers.file import DataFile, check_size
from raytrain_app.data.readers.tables.cell_formats import format_cell
from raytrain_app.data.readers.tables.delimited import columns_to_drop
from raytrain_app.data.readers.tables.header import TITLE_LINES
from raytrain_app.data.readers.tables.workbook_limits import check_workbook
from raytrain_app.data.rows import Row, folded
from raytrain_app.errors import JobError, RaytrainError, either, first_line, suggest

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell import Cell
    from openpyxl.worksheet.worksheet import Worksheet

_UNCOMPUTED = "holds a formula whose result was not saved; open the workbook in Excel, and save it again."


class _SheetRow(NamedTuple):
    number: int
    texts: list[str]
    problems: dict[int, str]  # what is wrong with a cell, by the cell's index


def is_workbook(file: DataFile, has_workbook_suffix: bool) -> bool:
    """Tells a workbook from any other zip file. A damaged file is what its name says."""
    try:
        with zipfile.ZipFile(file.path) as archive:
            return "xl/workbook.xml" in archive.namelist()
    except zipfile.BadZipFile:
        return has_workbook_suffix


def read_workbook(file: DataFile) -> Iterator[Row]:
    """Yields the rows of one sheet of the workbook."""
    try:
        check_workbook(file)
        with _opened(file, as_values=True) as values, _opened(file, as_values=False) as formulas:
            sheet = _chosen_sheet(file, values)
            formula_sheet = formulas[sheet.title]
            sheet_rows = _sheet_rows(file, sheet, formula_sheet, formula_sheet.max_row or 0)
            yield from _rows(file, f"{file.name}, sheet {sheet.title}", sheet_rows)
    except (RaytrainError, OSError):
        raise
    except Exception as error:  # the zip file, its XML and openpyxl each have errors of their own
        raise JobError(
            f"{file.name}: cut short, damaged or not an Excel workbook ({first_line(error)}); save or copy it again."
        ) from None


@contextmanager
def _opened(file: DataFile, as_values: bool) -> Iterator["Workbook"]:
    from openpyxl import load_workbook

    warnings.filterwarnings("ignore", module="openpyxl")  # it warns of every feature that it would not write back
    with file.path.open("rb") as stream:  # given a path, openpyxl would go by its suffix
        yield load_workbook(stream, read_only=True, data_only=as_values, keep_links=False)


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


def _sheet_rows(file: DataFile, sheet: "Worksheet", formulas: "Worksheet", stated_rows: int = 0) -> Iterator[_SheetRow]:
    """Yields the rows that are not empty. `formulas` is the same sheet, opened to show its formulas."""
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some programs state the wrong dimensions
    formulas.reset_dimensions()
    expansion = ExpansionLimit(file)  # many cells may share one long text
    for number, (cells, sources) in enumerate(zip(sheet.iter_rows(), formulas.iter_rows(), strict=True), 1):
        file.progress = min(number / max(stated_rows, 1), 0.99)
        size = sum(len(cell.value) for cell in cells if isinstance(cell.value, str))
        if size > LONG_ROW_BYTES:
            check_size(size, f"{file.name}, sheet {sheet.title}, row {number}", "shorten it")
            expansion.check(np.array([size]), number - 1)
        texts = [
            unescape(cell.value).replace("\r\n", "\n").replace("\r", "\n")
            if isinstance(cell.value, str)
            else format_cell(cell.value, cell.number_format or "General")
            for cell in cells
        ]
        problems = _cell_problems(cells, sources)
        if problems or any(map(str.strip, texts)):
            yield _SheetRow(number, texts, problems)


def _cell_problems(cells: Sequence["Cell"], sources: Sequence["Cell"]) -> dict[int, str]:
    """Finds the errors and the formulas without a result. `sources` are the same cells, as formulas."""
    problems = {}
    for index, (cell, source) in enumerate(zip(cells, sources, strict=True)):
        if cell.data_type == "e":
            problems[index] = f"the cell {source.coordinate} shows {cell.value}; mend it or remove the row."
        elif source.data_type == "f" and cell.value is None and cell.data_type == "n":
            problems[index] = f"the cell {source.coordinate} {_UNCOMPUTED}"
    return problems


def _header_index(file: DataFile, head: list[_SheetRow]) -> int:
    """Returns the index of the first row with the job's columns, or else with several filled cells."""

    def score(index: int) -> tuple[int, bool]:
        texts = head[index].texts
        filled = [text for text in texts if text]
        return file.request.count_matching_columns(texts), len(filled) > 1

    return max(range(len(head)), key=score)


def _rows(file: DataFile, place: str, sheet_rows: Iterator[_SheetRow]) -> Iterator[Row]:
    """Yields the rows below the header, with their cells named. A title may stand above the header."""
    head = list(islice(sheet_rows, TITLE_LINES))
    if not head:
        return
    names = file.request.source.columns
    header_number = 1
    if names is None:
        index = _header_index(file, head)
        header_number = head[index].number
        if index:
            file.note(f"the header is taken from row {header_number}; what is above it is passed over.", "title")
        names = [name.strip() for name in head[index].texts]
        head = head[index + 1 :]
    unused = columns_to_drop(file, names, f"{place}, row {header_number}")
    usable = file.request.usable_columns()
    usable_indices = [index for index, name in enumerate(names) if folded(name) in usable]
    for number, texts, problems in chain(head, sheet_rows):
        here = f"{place}, row {number}"
        size = sum(map(len, texts))
        check_size(size, here, "shorten it")
        columns = dict(zip(names, chain(texts, repeat("")), strict=False))
        problem = next((problems[index] for index in usable_indices if index in problems), None)
        if problem:
            yield Row(here, {}, size, problem)
        elif any(map(str.strip, columns.values())):
            yield Row(here, {name: text for name, text in columns.items() if name not in unused}, size)
