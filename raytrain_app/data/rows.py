"""A JSONL file into rows, each with the place it came from."""

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrain_app.job.encoding import encoding_of
from raytrain_app.job.errors import JobError

MAX_ROW_CHARACTERS = 64 << 20


class BadRow(Exception):
    """What is wrong with a row and how to mend it. Whoever knows the row's place adds that."""


class Number(float):
    """A decimal that keeps its spelling, so `1.50` reaches a template as `1.50`."""

    def __init__(self, text: str) -> None:
        self.text = text


@dataclass(frozen=True)
class Row:
    place: str  # "train.jsonl, line 3"
    columns: dict[str, Any]


_DECODER = json.JSONDecoder(parse_float=Number, strict=False)


def read_rows(key: str, path: Path) -> Iterator[Row]:
    try:
        with path.open("rb") as file:
            text = io.TextIOWrapper(file, encoding_of(file.peek(4)), errors="surrogateescape")
            for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
                place = f"{path}, line {number}"
                if len(line) > MAX_ROW_CHARACTERS:
                    raise JobError(f"{place}: a row may be 64 MiB at most; put one JSON object on each line.")
                # Files joined with `cat` keep a byte-order mark where each began.
                if line := line.lstrip("\ufeff").strip():
                    yield Row(place, _parse(line, place))
    except OSError as error:
        raise JobError(f"{key}: can't read {path} ({error.strerror}); give the path of a JSONL file.") from None
    except UnicodeError:
        raise JobError(f"{key}: {path} is cut short or not text; save it again as UTF-8.") from None


def _parse(line: str, place: str) -> dict[str, Any]:
    if line.startswith("["):
        raise JobError(f"{place}: a JSON array, not JSONL; put one object on each line, as `jq -c '.[]'` does.")
    try:
        line.encode()
        columns = _DECODER.decode(line)
    except UnicodeEncodeError:
        raise JobError(f"{place}: not UTF-8 text; save the file as uncompressed UTF-8 JSONL.") from None
    except RecursionError:
        raise JobError(f"{place}: nested too deeply to read; flatten the row.") from None
    except ValueError as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise JobError(f"{place}: not JSON ({cause}); put one JSON object on each line.") from None
    if not isinstance(columns, dict):
        raise JobError(f"{place}: not a JSON object; put one {{...}} on each line.")
    return columns
