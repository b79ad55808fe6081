"""Splits a CSV or TSV file into records with `csv`, and keeps each record's line number."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from raytrain_app.data.readers.decoding import NOT_UTF8, TextStream
from raytrain_app.data.readers.file import DataFile, check_size, check_value_count
from raytrain_app.data.rows import MAX_ROW_CHARACTERS
from raytrain_app.errors import JobError

ADVICE = "check its line ends, and close any open quote"
QUOTE_FIX = 'put the whole cell in quotes, and write each quote inside it twice ("")'
_CELL = r'(?:"(?:[^"]++|"")*+"|[^"\t]*+)'
_WELL_QUOTED = re.compile(rf"{_CELL}(?:\t{_CELL})*+")
_MAX_LINES = 1_000_000


@dataclass(frozen=True)
class Dialect:
    """How a table's lines are split into cells."""

    delimiter: str
    spaced: bool = False  # a space after each delimiter belongs to no cell
    quoted: bool = True


class CsvRecord(NamedTuple):
    """The cells of one row of a table, and the lines of text that they came from."""

    line: int  # the number of the first line
    lines: list[str]
    cells: list[str]
    problem: str | None = None

    def joins_rows(self, delimiter: str, width: int) -> bool:
        """Tells whether the record spans lines that would each be a full row if quotes were plain text."""
        return len(self.lines) > 1 and all(line.count(delimiter) == width - 1 for line in self.lines)


def records(file: DataFile, dialect: Dialect, skip: int, track_progress: bool = True) -> Iterator[CsvRecord]:
    """Yields the records after the first `skip` lines."""
    text = TextStream(file, track_progress)
    record_lines: list[str] = []
    start = skip + 1

    def feed() -> Iterator[str]:
        size = delimiters = 0
        for line in islice(text.lines(ADVICE), skip, None):
            if not record_lines:  # files joined with `cat` keep a byte-order mark where each began
                line = line.lstrip("\ufeff")
                size = delimiters = 0
            record_lines.append(line)
            size += len(line) + 1
            if size > 1 << 16:
                check_size(size, file.place(start), ADVICE)
                delimiters += line.count(dialect.delimiter)
                check_value_count(delimiters, file.place(start), ADVICE)
                if len(record_lines) > _MAX_LINES:
                    raise JobError(f"{file.place(start)}: a row may span {_MAX_LINES:,} lines at most; {ADVICE}.")
            yield line + "\n"

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))  # the limit is global to the process
    quote = '"' if dialect.quoted else None
    reader = csv.reader(
        feed(), delimiter=dialect.delimiter, skipinitialspace=dialect.spaced, quotechar=quote, strict=True
    )
    while True:
        try:
            cells = next(reader)
            problem = NOT_UTF8 if any(map(text.is_damaged, record_lines)) else None
        except StopIteration:
            return
        except csv.Error:
            cells = []
            problem = f"a quote is left open, or text follows a closing quote; {QUOTE_FIX}."
        yield CsvRecord(start, record_lines, cells, problem)
        start += len(record_lines)
        record_lines = []


def detect_tsv_quoting(file: DataFile, dialect: Dialect, skip: int, width: int) -> Dialect:
    """Decides whether a TSV file quotes cells as CSV does, or uses quotes as plain text, by counting each use."""
    needed = 0  # rows whose quotes protect a quote, a tab or a line break
    needless = 0  # rows with well-formed quotes around plain cells
    stray = 0  # rows whose quotes are not valid in CSV
    doubtful = None  # the first record that joins lines which each look like a row
    for record in records(file, dialect, skip, track_progress=False):
        raw = "\n".join(record.lines)
        if '"' not in raw:
            continue
        swallows_cells = len(record.lines) > 1 and len(record.cells) < width
        if not record.cells or not _WELL_QUOTED.fullmatch(raw) or swallows_cells:
            stray += 1
        elif record.joins_rows("\t", width):
            doubtful = doubtful or record
        elif any(mark in cell for cell in record.cells for mark in '"\t\n'):
            needed += 1
        else:
            needless += 1
        if needed + stray > 1000:
            break
    if stray > needed and needless <= 10 * stray:
        file.note("its quotes are read as text, since they are not used as in CSV.")
        return replace(dialect, quoted=False)
    if doubtful and not needed:
        raise JobError(
            f"{file.place(doubtful.line)}: a quote joins {len(doubtful.lines)} lines that each look like a row; "
            f"{QUOTE_FIX}, or save the file as JSONL."
        )
    if needless and not needed:
        file.note("quotes around a whole cell are taken off, as in CSV.")
    return dialect
