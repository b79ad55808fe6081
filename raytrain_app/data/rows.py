"""The row that every reader yields, and the look-up of its columns by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

MAX_ROW_CHARACTERS = 64 << 20
MAX_ROW_VALUES = 10_000_000
MAX_DEPTH = 100
MASKS = ("attention_mask", "completion_mask", "assistant_masks")
OPTIONAL_COLUMNS = ("labels", "tools", "functions", "system", "input", "context", "history", *MASKS)  # of known forms


class BadRow(Exception):
    """Says what is wrong with a row and how to fix it. The caller adds the row's place."""


class UnfitJob(BadRow):
    """The row is valid, but the job's settings can't handle it. Skipping is allowed, but is not the advice."""


class Number(float):
    """A decimal that keeps its spelling, so `1.50` reaches a template as `1.50`."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


class ClassIndex(int):
    """The number of a class that a data set also has a `name` for."""

    name: str


class Struct(dict[str, Any]):
    """An Arrow struct, in which a null may only mean that another row has this field."""


@dataclass(frozen=True, slots=True)
class Row:
    place: str  # "train.jsonl, line 3"
    columns: dict[str, Any]
    size: int  # about how many characters it holds
    problem: str | None = None  # why it could not be read, and the fix; then it has no columns


def folded(name: str) -> str:
    """Normalises the letter case and spacing of a column's name."""
    return " ".join(name.split()).casefold()


def find_column(columns: Mapping[str, Any], name: str) -> str | None:
    """Returns the row's own spelling of `name`, or None. An exact match wins."""
    if name in columns:
        return name
    wanted = folded(name)
    matches = [column for column in columns if folded(column) == wanted]
    if len(matches) > 1:
        raise BadRow(f"{name} could mean the column {matches[0]!r} or {matches[1]!r}; rename one, or name it exactly.")
    return matches[0] if matches else None


def is_null(value: Any) -> bool:
    return value is None or value != value  # NaN, which is how pandas writes an empty cell


class Cells:
    """Looks up a row's cells by lower-case name, however the row spells it. An absent or empty cell is None."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self.columns = columns
        self.names = set(map(folded, columns))

    def __getitem__(self, name: str) -> Any:
        if name not in self.names:
            return None
        value = self.columns[find_column(self.columns, name) or name]
        return None if is_null(value) or value == "" else value
