"""Parses one JSON value as a row, within the limits on depth and on the number of values."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from raytrain_app.data.readers.file import BLOCK_BYTES, check_value_count
from raytrain_app.data.rows import MAX_DEPTH, MAX_ROW_VALUES, Number, Row
from raytrain_app.errors import JobError

_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")] = 1
_DEPTH_CHANGE[list(b"]}")] = -1


class RowParser:
    """Parses JSON values as rows, and notices a key that is set twice."""

    def __init__(self) -> None:
        self._duplicate_key: str | None = None
        decoder = json.JSONDecoder(parse_float=Number, object_pairs_hook=self._object, strict=False)
        self._decode = decoder.raw_decode

    def row(self, text: str, start: int, place: str) -> tuple[Row, int]:
        """Returns the row at `start` and the offset of its end. Raises `ValueError` for invalid JSON."""
        self._duplicate_key = None
        try:
            value, end = self._decode(text, start)
        except RecursionError:
            raise _too_deep(place) from None
        if text.count("{", start, end) + text.count("[", start, end) > MAX_DEPTH:
            _check_depth(value, place)
        if is_bare_chat(value):
            value = {"messages": value}
        if type(value) is list:
            problem = "a JSON array, not a JSON object; give each row as {...}, with a name for each column."
        elif type(value) is not dict:
            problem = "not a JSON object; give each row as {...}, with a name for each column."
        elif self._duplicate_key is not None:
            problem = f"the key {self._duplicate_key!r} is set twice, to different values; keep one."
        else:
            return Row(place, value, end - start), end
        return Row(place, {}, end - start, problem), end

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        value = dict(pairs)
        if len(value) < len(pairs):
            self._duplicate_key = next((key for key, item in pairs if item != value[key]), self._duplicate_key)
        return value


def is_bare_chat(value: object) -> bool:
    """Tells whether a value is a list of messages, which stands for a row with just that chat."""
    if type(value) is not list or not value:
        return False
    return all(type(item) is dict and ("role" in item or "from" in item) for item in value)


class BracketScanner:
    """Finds where a value ends without parsing it, so that an oversize value is refused in little memory."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._backslash = ""  # one that ended the previous block

    def outside_strings(self, block: str) -> bytes:
        """Takes the next block of text, and returns the block with its JSON strings removed."""
        block = (self._backslash + block).replace("\\\\", "").replace('\\"', "")
        self._backslash = "\\" if block.endswith("\\") else ""
        parts = block.split('"')
        first_outside = 1 if self._in_string else 0
        quotes = len(parts) - 1
        if quotes % 2:
            self._in_string = not self._in_string
        return "".join(parts[first_outside::2]).encode(errors="replace")

    def ends_in(self, block: str) -> bool:
        """Takes the next block of text, and tells whether the value ends in it."""
        outside = self.outside_strings(block)
        if not outside:
            return False
        depths = self._depth + _DEPTH_CHANGE[np.frombuffer(outside, np.uint8)].cumsum()
        self._depth = int(depths[-1])
        return bool(depths.min() <= 0)


def refuse_too_many_values(text: str, place: str, advice: str) -> None:
    """Checks the number of keys and values before parsing, by counting the punctuation that precedes each."""
    if len(text) <= MAX_ROW_VALUES:
        return
    scanner = BracketScanner()
    count = 0
    for start in range(0, len(text), BLOCK_BYTES):
        outside = scanner.outside_strings(text[start : start + BLOCK_BYTES])
        count += sum(map(outside.count, b"[{,:"))
        check_value_count(count, place, advice)


def _check_depth(value: object, place: str) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [child for item in level for child in _children(item) if type(child) in (dict, list)]
        if not level:
            return
    raise _too_deep(place)


def _children(value: object) -> Iterable[object]:
    if type(value) is dict:
        return value.values()
    return value if type(value) is list else ()


def _too_deep(place: str) -> JobError:
    return JobError(f"{place}: nested too deeply, past the limit of {MAX_DEPTH} levels; flatten the row.")
