"""Finds a table's delimiter and header, which may be below a title."""

import csv
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from raytrain_app.data.readers.decoding import TextStream
from raytrain_app.data.readers.file import DataFile
from raytrain_app.data.readers.tables.records import ADVICE, Dialect
from raytrain_app.data.rows import folded
from raytrain_app.errors import JobError, counted

DELIMITERS = ",\t;|"
_HEAD_LINES = 100
TITLE_LINES = 20
_HEAD_WIDTH = 100_000  # characters of a line; below the csv module's own limit for a cell
_LOOKS_LIKE_PREAMBLE = re.compile(r"^```|^#|[:,;\t]")
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*', re.IGNORECASE)  # how Excel is told the delimiter
_LOOKS_LIKE_A_NAME = re.compile(r"\s*[^\W\d][\w ]{0,19}")
_NOT_A_NAME = re.compile(r".{60}|[.?!]\s*$|^[\d\s.,-]+$")


@dataclass(frozen=True)
class Header:
    dialect: Dialect
    names: list[str]
    skip: int  # lines before the first row
    usual_width: int  # cells in a typical row, which may end in empty cells that the header lacks


def find_header(file: DataFile) -> Header | None:
    """Finds the header in the file's first lines. Returns None if the file is blank."""
    source = file.request.source
    first_lines = islice(TextStream(file, track_progress=False).lines(ADVICE), _HEAD_LINES)
    lines = [line[:_HEAD_WIDTH].lstrip("\ufeff") for line in first_lines]
    delimiters = source.delimiter or ("\t,;|" if file.format == "tsv" else DELIMITERS)
    top = 0
    sep_line = _SEP_LINE.fullmatch(lines[0]) if lines else None
    if sep_line:
        delimiters = source.delimiter or sep_line[1]
        top = 1
    non_blank = [index for index in range(top, len(lines)) if lines[index].strip(delimiters + ' "')]
    if not non_blank and len(lines) < _HEAD_LINES:
        return None

    if source.columns:
        width = len(source.columns)
        delimiter = max(delimiters, key=lambda delimiter: _widths(lines[top:], delimiter)[width])
        if non_blank:
            first_row = cells_of(lines[non_blank[0]], delimiter)
            _note_if_like_a_header(file, first_row, non_blank[0] + 1, source.columns)
        return Header(Dialect(delimiter), source.columns, top, _usual_width(lines[top:], delimiter))
    if not non_blank:
        raise JobError(f"{file.name}: its first {_HEAD_LINES} lines are blank; start the file with its header.")

    by_names = _find_by_names(file, lines, non_blank, delimiters)
    index, delimiter = by_names or _find_by_shape(file, lines, non_blank, delimiters)
    title_lines = non_blank.index(index)
    if title_lines:
        file.note(f"{counted(title_lines, 'line')} above the header on line {index + 1} passed over.", "title")
    return _parse_header(file, lines, index, delimiter)


def _note_if_like_a_header(file: DataFile, cells: list[str], line: int, columns: list[str]) -> None:
    """Adds a note if a source sets `columns`, and its first row looks like a header of other names."""
    if cells and all(map(_LOOKS_LIKE_A_NAME.fullmatch, cells)) and set(cells) != set(columns):
        shown = f"line {line} ({', '.join(cells)})"
        file.note(f"{shown} is read as a row; if it is a header, drop columns.", "header as a row")


def _parse_header(file: DataFile, lines: list[str], index: int, delimiter: str) -> Header:
    """Parses the header that starts at `lines[index]`. A quoted name may span lines."""
    after_first = lines[index].rstrip(delimiter + " ").split(delimiter)[1:]
    spaced = bool(after_first) and all(cell.startswith(" ") for cell in after_first)
    reader = csv.reader((line + "\n" for line in lines[index:]), delimiter=delimiter, skipinitialspace=spaced)
    names = next(reader)
    skip = index + reader.line_num
    if any(line.count('"') % 2 for line in lines[index:skip]) and reader.line_num > 3:
        raise JobError(f"{file.place(index + 1)}: a quote in the header is left open; close it.")
    return Header(Dialect(delimiter, spaced), names, skip, _usual_width(lines[skip:], delimiter))


def cells_of(line: str, delimiter: str) -> list[str]:
    """Returns the line's cells that are not blank."""
    cells = next(csv.reader([line[:_HEAD_WIDTH]], delimiter=delimiter, skipinitialspace=True))
    return [cell for cell in cells if cell.strip()]


def _find_by_names(file: DataFile, lines: list[str], non_blank: list[int], delimiters: str) -> tuple[int, str] | None:
    """Returns the index and delimiter of the first line that names the columns which the job wants."""
    candidates = non_blank[:TITLE_LINES]
    splits = {index: {delimiter: cells_of(lines[index], delimiter) for delimiter in delimiters} for index in candidates}
    all_cells = [cells for split in splits.values() for cells in split.values()]
    some_line_names_several = any(file.request.count_matching_columns(cells) > 1 for cells in all_cells)
    for position, index in enumerate(candidates):
        above = candidates[:position]
        for delimiter, cells in sorted(splits[index].items(), key=lambda split: -len(split[1])):
            matched = file.request.count_matching_columns(cells)
            is_title = some_line_names_several and len(cells) == 1 and matched == 1  # such as "Conversation"
            if not matched or is_title:
                continue
            # A single name, such as "text", may be data. It counts only if the lines above look like a title.
            narrower = all(len(splits[i][delimiter]) < len(cells) for i in above)
            after_gap = non_blank[position - 1] < index - 1
            alone = delimiter not in lines[index] and any(_LOOKS_LIKE_PREAMBLE.search(lines[i]) for i in above)
            if matched > 1 or narrower or (position < 6 and (after_gap or alone)):
                return index, delimiter
    return None


def _find_by_shape(file: DataFile, lines: list[str], non_blank: list[int], delimiters: str) -> tuple[int, str]:
    """Picks the delimiter that gives the most rows of equal width, and the first line that has several cells."""
    body = lines[non_blank[0] :]

    def regularity(delimiter: str) -> int:
        width = _usual_width(body, delimiter)
        return _widths(body, delimiter)[width] if width > 1 else 0

    delimiter = max(delimiters, key=regularity)
    divided = (index for index in non_blank if len(cells_of(lines[index], delimiter)) > 1)
    index = next(divided, non_blank[0]) if _usual_width(body, delimiter) > 1 else non_blank[0]
    names = cells_of(lines[index], delimiter)
    usable = file.request.usable_columns()
    if usable and usable.isdisjoint(map(folded, names)):
        fix = "if the table has none, name its columns, as in {path: ..., columns: [prompt, completion]}"
        if any(map(_NOT_A_NAME.search, names)):
            raise JobError(
                f"{file.place(index + 1)}: this does not look like a header; {fix}, and set delimiter if it is unusual."
            )
        if not all(map(_LOOKS_LIKE_A_NAME.fullmatch, names)):
            file.note(f"line {index + 1} is taken for the header; {fix}.", "guessed header")
    return index, delimiter


def _widths(lines: list[str], delimiter: str) -> Counter[int]:
    """Counts the rows that are not empty, by their number of cells."""
    widths: Counter[int] = Counter()
    with suppress(csv.Error):  # an unclosed quote, which is reported when the rows are read
        for cells in csv.reader(lines, delimiter=delimiter):
            if any(cells):
                widths[len(cells)] += 1
    return widths


def _usual_width(lines: list[str], delimiter: str) -> int:
    widths = _widths(lines, delimiter)
    return max(widths, key=lambda width: (widths[width], width), default=0)
