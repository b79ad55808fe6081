"""What the writers share: reading the rows in batches, and a value as JSON."""

import base64
import io
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from raytrain_app.data.readers.cells import ArrowCell, TableColumn
from raytrain_app.data.rows import Number
from raytrain_app.storage.upload import BinaryWriter

Rows = Callable[[], Iterable[dict[str, Any]]]  # reads the rows from their start, each time that it is called

_BATCH_ROWS = 512
_JSON = json.JSONEncoder(ensure_ascii=False)


def batches(rows: Rows) -> Iterator[list[dict[str, Any]]]:
    remaining = iter(rows())
    while True:
        batch = list(islice(remaining, _BATCH_ROWS))
        if not batch:
            return
        yield batch


def heading_of(name: str) -> str:
    """Returns a column's name as a table has it, where it may be blank or repeated."""
    return name.heading if isinstance(name, TableColumn) else name


def plain(value: object) -> object:
    return value.value if isinstance(value, ArrowCell) else value


def as_json(value: object) -> str:
    """Returns strict JSON, which has null for NaN and infinity. A number keeps its spelling, and bytes are base64."""
    value = plain(value)
    if isinstance(value, Number):
        return value.text
    if isinstance(value, float) and not math.isfinite(value):
        return "null"
    if isinstance(value, bytes):
        value = base64.b64encode(value).decode()
    if isinstance(value, Mapping):
        fields = (f"{_JSON.encode(str(name))}: {as_json(item)}" for name, item in value.items())
        return f"{{{', '.join(fields)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_json, value))}]"
    return _JSON.encode(value)


def as_text(value: object) -> str:
    """Returns a value that is not null as the text of a cell."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, float) and not isinstance(value, Number):
        return repr(float(value))
    return as_json(value)


def encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # half of a surrogate pair becomes its JSON escape


class Unclosed(io.RawIOBase):
    """Gives a library a stream to write to, and leaves closing the stream to its owner."""

    def __init__(self, stream: BinaryWriter) -> None:
        self._stream = stream

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        self._stream.write(content)
        return len(content)
