"""The row that every reader yields, and the look-up of its columns by name."""

import copy
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

MAX_ROW_CHARACTERS = 64 << 20
MAX_ROW_VALUES = 10_000_000
MAX_DEPTH = 100

FieldPath = tuple[str | int, ...]  # a column, and then the fields and items that lead to a value inside it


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


class BadCell(str):
    """A spreadsheet's cell that shows an error, such as `#N/A`. Reading it makes its row a bad one."""

    problem: str

    @classmethod
    def of(cls, text: str, problem: str) -> "BadCell":
        cell = cls(text)
        cell.problem = problem
        return cell


class Struct(dict[str, Any]):
    """An Arrow struct, in which a null may only mean that another row has this field."""


@dataclass(frozen=True, slots=True)
class Row:
    place: str  # "train.jsonl, line 3"
    columns: dict[str, Any]
    size: int  # about how many characters it holds
    problem: str | None = None  # why it could not be read, and the fix; then it has no columns
    cells: dict[str, Any] | None = None  # set if `keeps_cells` asks for them, and `columns` lacks or changes some

    @property
    def as_in_file(self) -> dict[str, Any]:
        """The values to write when the row is copied to another file."""
        return self.columns if self.cells is None else self.cells


def with_new_name(text: str, renamed: Iterable[tuple[str, str]]) -> str:
    """Updates the file's name with which a place or a message starts, given each file's old and new name."""
    matches = [(old, new) for old, new in renamed if text.startswith(old)]
    if not matches:
        return text
    old, new = max(matches, key=lambda names: len(names[0]))
    return new + text.removeprefix(old)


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


class Columns(dict[str, Any]):
    """A row's columns, which record what is read of them. Iterating over them does not count as reading."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        super().__init__(columns)
        self.read: set[FieldPath] = set()
        self.ignored: dict[str, Any] = {}  # the columns that `unread` has left out

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        record_read(self, (name,))
        return value

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (this is `get`)

    def at(self, path: FieldPath) -> Any:
        """Returns a value without recording it."""
        return reduce(operator.getitem, path[1:], peek(self, str(path[0])))

    @staticmethod
    def unread(columns: Mapping[str, Any], without: Iterable[str] = ()) -> "Columns":
        """Returns a copy of which nothing is read yet. It keeps whatever a subclass has attached to the row."""
        fresh = copy.copy(columns) if isinstance(columns, Columns) else Columns(columns)
        fresh.read = set()
        fresh.ignored = fresh.ignored | {name: fresh.pop(name) for name in list(without)}
        return fresh


def peek(columns: Mapping[str, Any], name: str) -> Any:
    """Returns a cell that is only looked at, as when a row's form is detected, and so does not count as read."""
    return dict.__getitem__(columns, name) if isinstance(columns, Columns) else columns[name]


def record_read(columns: Mapping[str, Any], path: FieldPath) -> None:
    """Records that a value is used. Raises `BadRow` if its cell shows an error."""
    if isinstance(columns, Columns):
        cell = peek(columns, str(path[0]))
        if isinstance(cell, BadCell):
            raise BadRow(cell.problem)
        columns.read.add(path)


class Cells:
    """Looks up a row's cells by lower-case name, however the row spells it. An absent or empty cell is None."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self.columns = columns
        self.names = set(map(folded, columns))

    def __getitem__(self, name: str) -> Any:
        """Returns a cell that is used."""
        if name not in self.names:
            return None
        return _filled(self.columns[self._spelled(name)])

    def peek(self, name: str) -> Any:
        if name not in self.names:
            return None
        return _filled(peek(self.columns, self._spelled(name)))

    def has(self, name: str) -> bool:
        return self.peek(name) is not None

    def first(self, names: Iterable[str]) -> Any:
        """Returns the first of these cells that is filled, and uses only that one."""
        return next((self[name] for name in names if self.has(name)), None)

    def _spelled(self, name: str) -> str:
        return find_column(self.columns, name) or name


def _filled(value: Any) -> Any:
    return None if is_null(value) or value == "" else value
