"""A row's cells as its file has them, for a command that writes the row out again."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

UNREADABLE = "unreadable_row"  # the column that has the text of a row which could not be parsed


@dataclass(frozen=True, slots=True)
class ArrowCell:
    """A cell of a Parquet or Arrow file."""

    value: object  # as a job reads it
    array: pa.Array  # of this one cell, in the file's own type
    metadata: dict[bytes, bytes] | None  # of the file's schema


class TableColumn(str):
    """A name of its own for a column whose `heading` is blank or repeated."""

    heading: str


def distinct_names(headings: Sequence[str]) -> list[str]:
    """Returns a distinct name for each column of a table. They are those of pandas: `Unnamed: 0`, and `note.1`."""
    taken = set(headings)
    seen: set[str] = set()
    names = []
    for index, heading in enumerate(headings):
        if heading.strip() and heading not in seen:
            seen.add(heading)
            names.append(heading)
            continue
        stem = heading if heading.strip() else f"Unnamed: {index}"
        name = TableColumn(stem)
        copies = 0
        while name in taken:
            copies += 1
            name = TableColumn(f"{stem}.{copies}")
        name.heading = heading
        taken.add(name)
        names.append(name)
    return names
