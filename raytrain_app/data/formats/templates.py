"""Fills `"{column}"` templates. They substitute and test for empty cells: there are no format specs or code."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from raytrain_app.data.rows import BadRow, FieldPath, Number, UnfitJob, find_column, is_null, peek, record_read
from raytrain_app.errors import JobError, counted, suggest

_PART = re.compile(r"""\{\{|\}\}|\{([^{}"\n]+)\}|[{}]""")
_STEP = re.compile(r"[^.\[\]]+")
_INDEX = re.compile(r"\s*-?[0-9]{1,9}\s*")
_CONDITION = "{if column}...{else}...{end if}, with none inside another"


class MissingColumn(BadRow):
    """A template names a column that the row lacks."""


class Template:
    def __init__(self, key: str, text: str) -> None:
        self.key = key
        self.text = text
        parts = list(_PART.finditer(text))
        lone = next((part for part in parts if len(part[0]) == 1), None)
        if lone:
            raise JobError(
                f"{key}: the brace at character {lone.start() + 1} is not part of a {{column}}; "
                "write {{ and }} for literal braces."
            )
        self._pieces = _pieces_of(key, text)
        self._tested = [column for _, column, _ in self._pieces if column]
        when_filled = _fields_in(self._chosen(self._tested))
        when_empty = _fields_in(self._chosen([]))
        self.fields = [name for name in when_filled if name in when_empty]  # those that every row needs
        self.columns = list(dict.fromkeys([*when_filled, *when_empty, *self._tested]))  # all that it may read

    def fill(self, columns: Mapping[str, Any], may_be_blank: bool = False) -> str:
        if not self.fields and find_column(columns, self.text) is not None:
            raise UnfitJob(f'{self.key} would be the very word {self.text}; for that column, write "{{{self.text}}}".')
        present = [name for name in self._tested if has_fields(columns, [name])]
        text = self._chosen([name for name in present if self._text(name, field_of(self.key, columns, name))])
        names = _fields_in(text) if self._tested else self.fields
        cells = {name: self._text(name, field_of(self.key, columns, name)) for name in names}
        if cells and not may_be_blank and not any(cell.strip() for cell in cells.values()):
            raise BadRow(f"{self.key} has only blank columns ({', '.join(cells)}); fill them or remove the row.")
        return _PART.sub(lambda part: cells[part[1].strip()] if part[1] else part[0][0], text)

    def _chosen(self, filled: list[str]) -> str:
        """Returns the template without its conditions, for a row in which these columns are filled."""
        return "".join(text for text, column, wanted in self._pieces if not column or (column in filled) == wanted)

    def fits(self, columns: Mapping[str, Any]) -> bool:
        return has_fields(columns, self.fields)

    def value(self, columns: Mapping[str, Any]) -> Any:
        """Returns the filled text, or the cell itself if the template is just one column, which may hold messages."""
        if self.fields and _PART.fullmatch(self.text):
            return field_of(self.key, columns, self.fields[0])
        return self.fill(columns)

    def _text(self, name: str, value: Any) -> str:
        if isinstance(value, list):
            return " ".join(self._text(f"{name}[{index}]", item) for index, item in enumerate(value))
        if isinstance(value, dict):
            fields = ", ".join(f"{{{name}.{field}}}" for field in list(value)[:5])
            raise BadRow(f"{self.key} names {name}, which holds an object; name one of its fields: {fields}.")
        return as_text(name, value)


def _fields_in(text: str) -> list[str]:
    return list(dict.fromkeys(part[1].strip() for part in _PART.finditer(text) if part[1]))


def _pieces_of(key: str, text: str) -> list[tuple[str, str, bool]]:
    """Splits a template at `{if column}`, `{else}` and `{end if}`.

    Each piece comes with the column that it depends on, if any, and whether it is for rows that fill that column.
    """
    if "{end if}" not in text:  # `{else}` and `{if any}` are then columns
        return [(text, "", True)]
    pieces = []
    start = 0
    column = ""
    is_for_filled = True
    for part in _PART.finditer(text):
        word = (part[1] or "").strip()
        opens = word.startswith("if ")
        if not opens and word != "end if" and not (word == "else" and column):
            continue
        if opens == bool(column) or (word == "else" and not is_for_filled):
            raise JobError(f"{key}: {part[0]} at character {part.start() + 1} is out of place; write {_CONDITION}.")
        pieces.append((text[start : part.start()], column, is_for_filled))
        start = part.end()
        is_for_filled = word != "else"
        if word != "else":
            column = word.removeprefix("if ").strip() if opens else ""
    if column:
        raise JobError(f"{key}: {{if {column}}} has no end; write {_CONDITION}.")
    return [*pieces, (text[start:], "", True)]


def as_text(name: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    if is_null(value):
        return ""
    if not isinstance(value, int | float):
        raise BadRow(f"{name} is not text; make it so, or name its parts with data.prompt and data.completion.")
    return value.text if isinstance(value, Number) else json.dumps(value)


def has_fields(columns: Mapping[str, Any], paths: Iterable[str]) -> bool:
    try:
        for path in paths:
            _located("", columns, path)
    except BadRow:
        return False
    return True


def field_of(key: str, columns: Mapping[str, Any], path: str) -> Any:
    """Returns the value at a path such as `answers[0].text`. A column with that exact name takes precedence."""
    value, steps = _located(key, columns, path)
    record_read(columns, steps)
    return value


def _located(key: str, columns: Mapping[str, Any], path: str) -> tuple[Any, FieldPath]:
    """Returns the value at a path, and the row's own keys that lead to it."""
    column = find_column(columns, path)
    if column is not None:
        return peek(columns, column), (column,)
    taken: list[str | int] = []
    value: Any = columns
    steps = list(_STEP.finditer(path)) or list(re.finditer(".+", path))
    for step in steps:
        name = step[0]
        holder = path[: step.start()].rstrip(".[")
        if isinstance(value, Mapping):
            column = find_column(value, name)
            if column is None:
                what = f"the field {name} of {holder}" if holder else f"the column {name}"
                raise MissingColumn(f"{key} names {what}, which this row lacks; {suggest(name, list(value)[:50])}")
            value = peek(value, column)
            taken.append(column)
        elif isinstance(value, list) and _INDEX.fullmatch(name):
            if not -len(value) <= int(name) < len(value):
                raise BadRow(f"{key} names {path}, but {holder} has {counted(len(value), 'item')}; they count from 0.")
            taken.append(int(name) % len(value))
            value = value[int(name)]
        elif isinstance(value, list):
            raise BadRow(f"{key} names {path}, but {holder} is a list; pick an item, as in {holder}[0].{name}.")
        elif value is not None:
            raise BadRow(f"{key} names {path}, but {holder} is a plain value; write {{{holder}}}.")
    return value, tuple(taken)
