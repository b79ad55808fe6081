"""Reads a sheet of an Excel workbook as rows, with openpyxl. Every cell is the text that Excel shows."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice, repeat
from typing import Any

import numpy as np

from raytrain_app.data.readers.expansion import LONG_ROW_BYTES, ExpansionLimit
from raytrain_app.data.readers.file import DataFile, check_size
from raytrain_app.data.readers.tables.cell_formats import shown
from raytrain_app.data.readers.tables.delimited import columns_to_drop
from raytrain_app.data.readers.tables.header import TITLE_LINES
from raytrain_app.data.readers.tables.workbook_limits import check_workbook
from raytrain_app.data.rows import Row, folded
from raytrain_app.errors import JobError, RaytrainError, either, first_line, suggest

_UNCOMPUTED = "holds a formula whose result was not saved; open the workbook in Excel, and save it again."

_Line = tuple[int, list[str], dict[int, str]]  # a row's number, its texts, and what is wrong with any of its cells


def is_workbook(file: DataFile, is_named_so: bool) -> bool:
    """Tells a workbook from any other zip file. A damaged file is what its name says."""
    try:
        with zipfile.ZipFile(file.path) as archive:
            return "xl/workbook.xml" in archive.namelist()
    except zipfile.BadZipFile:
        return is_named_so


def read_workbook(file: DataFile) -> Iterator[Row]:
    try:
        check_workbook(file)
        with _opened(file, as_values=True) as values, _opened(file, as_values=False) as formulas:
            sheet = _chosen_sheet(file, values)
            lines = _lines(file, sheet, formulas[sheet.title], formulas[sheet.title].max_row or 0)
            yield from _rows(file, f"{file.name}, sheet {sheet.title}", lines)
    except (RaytrainError, OSError):
        raise
    except Exception as error:  # the zip file, its XML and openpyxl each have errors of their own
        raise JobError(
            f"{file.name}: cut short, damaged or not an Excel workbook ({first_line(error)}); save or copy it again."
        ) from None


@contextmanager
def _opened(file: DataFile, as_values: bool) -> Iterator[Any]:
    from openpyxl import load_workbook

    warnings.filterwarnings("ignore", module="openpyxl")  # it warns of every feature that it would not write back
    with file.path.open("rb") as stream:  # given a path, openpyxl would go by its suffix
        yield load_workbook(stream, read_only=True, data_only=as_values, keep_links=False)


def _chosen_sheet(file: DataFile, workbook: Any) -> Any:
    """Returns the sheet that the source names, or else the first visible sheet that has the job's columns."""
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    if asked := file.request.source.sheet:
        name = asked if asked in sheets else next((name for name in sheets if folded(name) == folded(asked)), None)
        if name is None:
            raise JobError(f"{file.request.key}.sheet: {file.name} has no sheet {asked}; {suggest(asked, sheets)}")
        return sheets[name]
    visible = [sheet for sheet in sheets.values() if sheet.sheet_state == "visible"] or list(sheets.values())
    heads = {sheet: [texts for _, texts, _ in islice(_lines(file, sheet, sheet), TITLE_LINES)] for sheet in visible}
    filled = [sheet for sheet in visible if heads[sheet]] or visible
    chosen = next((sheet for sheet in filled if any(map(file.request.matched, heads[sheet]))), filled[0])
    if others := [sheet.title for sheet in filled if sheet is not chosen]:
        file.note(f"only the sheet {chosen.title} is read; set sheet to read {either(others[:5])}.", "other sheets")
    return chosen


def _lines(file: DataFile, sheet: Any, formulas: Any, stated_rows: int = 0) -> Iterator[_Line]:
    """Yields the rows that are not empty. `formulas` is the same sheet, opened to show its formulas."""
    from openpyxl.utils.escape import unescape

    for each in (sheet, formulas):
        each.reset_dimensions()  # some programs state the wrong ones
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
            else shown(cell.value, cell.number_format or "General")
            for cell in cells
        ]
        problems = {}
        for index, (cell, source) in enumerate(zip(cells, sources, strict=True)):
            if cell.data_type == "e":
                problems[index] = f"the cell {source.coordinate} shows {cell.value}; mend it or remove the row."
            elif source.data_type == "f" and cell.value is None and cell.data_type == "n":
                problems[index] = f"the cell {source.coordinate} {_UNCOMPUTED}"
        if problems or any(map(str.strip, texts)):
            yield number, texts, problems


def _rows(file: DataFile, place: str, lines: Iterator[_Line]) -> Iterator[Row]:
    head = list(islice(lines, TITLE_LINES))
    if not head:
        return
    names = file.request.source.columns
    if names is None:
        # A title may stand above the header, which is the first row with the job's columns, or else the fullest.
        at = max(range(len(head)), key=lambda i: (file.request.matched(head[i][1]), sum(map(bool, head[i][1])) > 1))
        if at:
            file.note(f"the header is taken from row {head[at][0]}; what is above it is passed over.", "title")
        line, names, head = head[at][0], [name.strip() for name in head[at][1]], head[at + 1 :]
    else:
        line = 1
    unused = columns_to_drop(file, names, f"{place}, row {line}")
    wanted = {folded(name) for form in file.request.wanted for name in form}
    for number, texts, problems in chain(head, lines):
        here, size = f"{place}, row {number}", sum(map(len, texts))
        check_size(size, here, "shorten it")
        columns = dict(zip(names, chain(texts, repeat("")), strict=False))
        problem = next((problems[i] for i, name in enumerate(names) if i in problems and folded(name) in wanted), None)
        if problem:
            yield Row(here, {}, size, problem)
        elif any(map(str.strip, columns.values())):
            yield Row(here, {name: text for name, text in columns.items() if name not in unused}, size)
