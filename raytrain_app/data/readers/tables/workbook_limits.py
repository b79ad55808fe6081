"""Checks a workbook's limits in one streaming pass over its XML, before openpyxl builds anything from it.

openpyxl holds a whole row in memory, and makes an object for each row and cell that the file leaves out, so a file of
a few kilobytes can cost it gigabytes or hours. The same pass finds each sheet's merged cells and hidden rows.
"""

import zipfile
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, NoReturn
from xml.parsers import expat

from raytrain_app.data.readers.file import BLOCK_BYTES, DataFile, check_size
from raytrain_app.data.readers.tables.sheet_layout import Merged, SheetLayout
from raytrain_app.data.readers.tables.workbook_archive import part_key
from raytrain_app.errors import JobError

MAX_UNPACKED_BYTES = 512 << 20  # a workbook's texts are all held in memory
MAX_ROWS = 1_048_576  # as in Excel
MAX_COLUMNS = 16_384  # as in Excel
MAX_CELLS = 100_000_000  # of a sheet, with the blank ones before each row's last
MAX_TEXTS = 10_000_000
MAX_ELEMENTS = 1_000_000  # that are parsed together: a row, a shared text, or the whole of another part

_ADVICE = "save the sheet as CSV"
_TRUE = ("1", "true")
_PARTS_READ = {"worksheet", "sst", "styleSheet", "workbook", "Types", "Relationships", "coreProperties", "Properties"}


def check_workbook(file: DataFile) -> dict[str, SheetLayout]:
    """Raises if the workbook is past any limit. Returns each sheet's layout, by its `part_key`."""
    return _check_once(file.path, file.name, file.initial_stat.st_size, file.initial_stat.st_mtime_ns)


@lru_cache
def _check_once(path: Path, name: str, size: int, mtime_ns: int) -> dict[str, SheetLayout]:
    """Scans the workbook. `size` and `mtime_ns` only key the cache, so that a changed file is scanned again."""
    layouts = {}
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise JobError(f"{name}: a workbook may unpack to {MAX_UNPACKED_BYTES >> 20} MiB at most; {_ADVICE}.")
        for entry in archive.infolist():
            scanner = _XmlPartScanner(f"{name}, {entry.filename}")
            layouts[part_key(entry.filename)] = scanner.layout
            # A part that is not XML is a picture or the like, or else damage that openpyxl will report.
            with archive.open(entry) as stream, suppress(expat.ExpatError, _NotRead):
                scanner.scan(stream)
    return layouts


class _NotRead(Exception):
    """Ends the scan of a part that openpyxl does not parse, such as a pivot table's cache."""


class _XmlPartScanner:
    """Counts the elements of one XML part."""

    def __init__(self, place: str) -> None:
        self.layout = SheetLayout()
        self._place = place
        self._is_hiding = False  # whether the current row is hidden, and has shown no value yet
        self._merged_cells = 0
        self._row = self._rows = self._column = self._cells = self._texts = 0
        self._elements = self._first_byte = 0  # of the current row or shared text
        self._parser = expat.ParserCreate()
        self._parser.StartElementHandler = self._on_root
        self._parser.StartDoctypeDeclHandler = lambda *_: self._refuse("a workbook may not declare XML entities")

    def scan(self, stream: IO[bytes]) -> None:
        for block in iter(lambda: stream.read(BLOCK_BYTES), b""):
            self._parser.Parse(block)
            check_size(stream.tell() - len(block) - self._first_byte, self._place, "shorten it")

    def _on_root(self, tag: str, attributes: dict[str, str]) -> None:
        if tag.rpartition(":")[2] not in _PARTS_READ:
            raise _NotRead
        self._parser.StartElementHandler = self._on_element

    def _on_element(self, tag: str, attributes: dict[str, str]) -> None:
        tag = tag.rpartition(":")[2]
        self._elements += 1
        if tag == "c":
            self._on_cell(attributes.get("r"))
        elif tag == "row":
            self._on_row(attributes.get("r"))
            self._is_hiding = attributes.get("hidden") in _TRUE
        elif self._is_hiding and tag in ("v", "t"):
            self.layout.hidden_rows.append(self._row)
            self._is_hiding = False
        elif tag == "col" and attributes.get("hidden") in _TRUE:
            self.layout.hidden_columns.append(range(int(attributes["min"]) - 1, int(attributes["max"])))
        elif tag == "mergeCell":
            self._on_merged(attributes["ref"])
        elif tag == "si":
            self._on_text()
        if self._elements > MAX_ELEMENTS:
            self._refuse(f"a row, a text or a workbook's settings may hold {MAX_ELEMENTS:,} XML elements at most")

    def _on_row(self, number: str | None) -> None:
        self._row = int(float(number)) if number else self._row + 1
        self._rows += 1
        if max(self._row, self._rows) > MAX_ROWS:
            self._refuse(f"a sheet may have {MAX_ROWS:,} rows at most, and this one has a row {self._row:,}")
        self._cells += self._column
        if self._cells > MAX_CELLS:
            self._refuse(f"a sheet may have {MAX_CELLS:,} cells at most, counting blank ones before a row's last")
        self._column = self._elements = 0
        self._first_byte = self._parser.CurrentByteIndex

    def _on_cell(self, reference: str | None) -> None:
        stated = _column_number(reference.rstrip("0123456789")) if reference else self._column + 1
        self._column = max(self._column, stated)
        if self._column > MAX_COLUMNS:
            self._refuse(f"a sheet may have {MAX_COLUMNS:,} columns at most, and row {self._row:,} has more")

    def _on_merged(self, reference: str) -> None:
        from openpyxl.utils import range_boundaries

        left, top, right, bottom = range_boundaries(reference)  # None for the ends of a whole row or column
        merged = Merged(range(top or 1, (bottom or MAX_ROWS) + 1), range((left or 1) - 1, right or MAX_COLUMNS))
        self.layout.merged.append(merged)
        self._merged_cells += len(merged.columns)
        if self._merged_cells > MAX_CELLS:
            self._refuse(f"a sheet may have {MAX_CELLS:,} cells at most, counting each that is merged")

    def _on_text(self) -> None:
        self._texts += 1
        if self._texts > MAX_TEXTS:
            self._refuse(f"a workbook may hold {MAX_TEXTS:,} different texts at most")
        self._elements = 0
        self._first_byte = self._parser.CurrentByteIndex

    def _refuse(self, limit: str) -> NoReturn:
        raise JobError(f"{self._place}: {limit}; {_ADVICE}.")


@lru_cache(MAX_COLUMNS)
def _column_number(letters: str) -> int:
    from openpyxl.utils import column_index_from_string

    return int(column_index_from_string(letters.strip("$")))
