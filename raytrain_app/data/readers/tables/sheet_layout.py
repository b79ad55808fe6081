"""A sheet's merged cells and hidden rows and columns, which openpyxl does not give while it streams."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple


class SheetRow(NamedTuple):
    number: int
    texts: list[str]


class Merged(NamedTuple):
    """The rows, counted from 1, and the columns, counted from 0, of one merged cell."""

    rows: range
    columns: range


@dataclass
class SheetLayout:
    merged: list[Merged] = field(default_factory=list)
    hidden_rows: list[int] = field(default_factory=list)  # those that hold something
    hidden_columns: list[range] = field(default_factory=list)


def with_merged_cells_filled(rows: Iterable[SheetRow], merged: Iterable[Merged], width: int) -> Iterator[SheetRow]:
    """Gives a merged cell's text to each row that it spans, in its first column. Only `width` columns are filled.

    The text is not repeated across columns, or a heading that spans the table would be its own prompt and reply. And
    a row that holds nothing of its own is left out, since it only makes the row above it taller.
    """
    by_first_row = defaultdict(list)
    for cell in merged:
        by_first_row[cell.rows.start].append(cell)
    covered: dict[int, tuple[range, str]] = {}  # by column: the rows of its latest merged cell, and their text
    for number, given in rows:
        texts = given + [""] * (width - len(given))
        for cell in by_first_row.get(number, ()):
            for column in range(cell.columns.start, min(cell.columns.stop, width)):
                covered[column] = cell.rows, texts[column] if column == cell.columns.start else ""
        covered = {column: (spanned, text) for column, (spanned, text) in covered.items() if number in spanned}
        for column, (_, text) in covered.items():
            texts[column] = text
        yield SheetRow(number, texts)
