"""Reads JSONL, a JSON array or concatenated JSON objects as rows. The content decides which, not the file name.

Values are parsed by `json`, which unlike ijson reports positions, keeps a number's spelling and accepts NaN.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, count, islice

from raytrain_app.data.readers.cells import UNREADABLE
from raytrain_app.data.readers.decoding import NOT_UTF8, TextStream
from raytrain_app.data.readers.file import DataFile, check_size
from raytrain_app.data.readers.json.values import BracketScanner, RowParser, is_bare_chat, refuse_too_many_values
from raytrain_app.data.rows import Row
from raytrain_app.errors import JobError

_SEPARATORS = re.compile(r"[\s,\ufeff]*")  # files joined with `cat` keep a byte-order mark where each began
_PREAMBLE = re.compile(r"\A(?:[\s\ufeff]++|(?://|#|```).*+)*+")
_ADVICE = "put one JSON object on each line, as `jq -c '.[]'` does for an array"
_WRAPPERS = ("data", "rows", "records", "items", "examples")


def read_json(file: DataFile) -> Iterator[Row]:
    """Yields the rows of a JSON or JSONL file."""
    text = TextStream(file)
    blocks = text.blocks()
    head = next(blocks, "")
    if _spans_lines(head) and not _begins_with_a_chat(file, head):
        rows = _read_multiline(file, text, chain([head], blocks))
    else:
        rows = _read_jsonl(file, text, chain([head], blocks))
    first_two = list(islice(rows, 2))
    if len(first_two) == 1:
        yield from _unwrap(file, first_two[0])
    else:
        yield from chain(first_two, rows)


def _spans_lines(head: str) -> bool:
    """Tells an array or an indented object from JSONL, whose first line may be broken."""
    first, _, rest = _PREAMBLE.sub("", head, 1).partition("\n")
    last = first.rstrip()[-1:]
    continued = last in ("{", "[") or (last in (",", ":") and not rest.lstrip().startswith("{"))
    return first.startswith("[") or (first.startswith("{") and continued)


def _begins_with_a_chat(file: DataFile, head: str) -> bool:
    """Tells whether the first line is a list of messages, and not the file's whole array of rows."""
    first, _, rest = _PREAMBLE.sub("", head, 1).partition("\n")
    try:
        value = json.loads(first, strict=False)
    except (ValueError, RecursionError):
        return False
    is_wanted = file.request.count_matching_columns(["messages"]) or rest.strip()
    return is_bare_chat(value) and bool(is_wanted) and not file.request.count_matching_columns(value[0])


def _skip_separators(text: str, start: int) -> int:
    gap = _SEPARATORS.match(text, start)
    return gap.end() if gap else start


def _read_jsonl(file: DataFile, text: TextStream, blocks: Iterator[str]) -> Iterator[Row]:
    parser = RowParser()
    for number, line in enumerate(text.lines(_ADVICE, blocks), 1):
        place = file.place(number)
        if text.is_damaged(line):
            yield _with_text_if_bad(file, Row(place, {}, len(line), NOT_UTF8), line)
            continue
        refuse_too_many_values(line, place, _ADVICE)
        rows = []
        start = 0 if line.startswith("{") else _skip_separators(line, 0)
        try:
            while start < len(line):  # `cat` puts two rows on a line if a file lacks its last newline
                row, end = parser.row(line, start, place)
                rows.append(row)
                start = end if end == len(line) else _skip_separators(line, end)
                if row.problem:
                    rows = [row]
                    break
        except ValueError as error:
            problem = f"not JSON ({_describe_error(error, line)}); put one JSON object on each line."
            rows = [Row(place, {}, len(line), problem)]
        for row in rows:
            yield _with_text_if_bad(file, row, line)


def _with_text_if_bad(file: DataFile, row: Row, text: str) -> Row:
    return replace(row, cells={UNREADABLE: text}) if row.problem and file.request.keeps_cells else row


def _describe_error(error: ValueError, text: str) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return str(error).partition(";")[0]
    if text.startswith(("//", "/*", "#", "```"), error.pos):
        return "a comment or code fence, which has to go"
    before = text[max(error.pos - 200, 0) : error.pos]
    if before.rstrip().endswith(",") and text.startswith(("}", "]"), error.pos):
        return "a comma before a closing bracket"
    message = error.msg.removesuffix(" at")
    return message if "\n" in text else f"{message} at column {error.colno}"


def _read_multiline(file: DataFile, text: TextStream, blocks: Iterator[str]) -> Iterator[Row]:
    """Yields the items of an array, or concatenated objects that may each span lines."""
    parser = RowParser()
    buffer = ""
    start = 0  # of the current token, in `buffer`
    line = 1

    def advance(end: int) -> str:
        """Moves to the next token at or after `end`, and returns its first character."""
        nonlocal buffer, start, line
        while True:
            end = _skip_separators(buffer, end)
            line += buffer.count("\n", start, end)
            start = end
            if start < len(buffer):
                return buffer[start]
            block = next(blocks, "")
            if not block:
                return ""
            buffer = block
            start = end = 0

    in_array = advance(0) == "["
    end = start + 1 if in_array else start
    previous_line = line if in_array else 0
    for item in count(1):
        character = advance(end)
        if character == ("]" if in_array else ""):
            break
        if not character:
            raise JobError(f"{file.place(line)}: the array is never closed, so the file is cut short; copy it again.")
        place = file.place(line)
        if line == previous_line:
            place += f", item {item}"
        try:
            row, end = parser.row(buffer, start, place)
        except ValueError:
            end = len(buffer)
        if end == len(buffer):  # the value may continue in the next block
            buffer = _read_to_end_of_value(buffer[start:], blocks, place)
            start = 0
            refuse_too_many_values(buffer, place, _ADVICE)
            try:
                row, end = parser.row(buffer, 0, place)
            except ValueError as error:
                below = getattr(error, "lineno", 1) - 1
                place = file.place(line + below) if below else place
                cause = _describe_error(error, buffer)
                raise JobError(f"{place}: not JSON ({cause}); mend it, or {_ADVICE}.") from None
        check_size(row.size, place, _ADVICE)
        written = buffer[start:end]
        if text.is_damaged(written):
            row = Row(place, {}, row.size, NOT_UTF8)
        yield _with_text_if_bad(file, row, written)
        previous_line = line
    if in_array and advance(start + 1):
        raise JobError(f"{file.place(line)}: more follows the end of the JSON array; keep one array, or {_ADVICE}.")


def _read_to_end_of_value(beginning: str, blocks: Iterator[str], place: str) -> str:
    """Returns `beginning` joined with as many blocks as it takes to hold the whole value."""
    scanner = BracketScanner()
    parts = []
    size = 0
    for block in chain([beginning], blocks):
        parts.append(block)
        if scanner.ends_in(block):
            break
        size += len(block)
        check_size(size, place, f"close any open quote or bracket, or {_ADVICE}")
    if not beginning.startswith(("{", "[")):  # a number or a literal has no closing bracket to mark its end
        parts.append(next(blocks, ""))
    return "".join(parts)


def _unwrap(file: DataFile, row: Row) -> Iterator[Row]:
    """Yields the rows of a file with a single object: the object itself, or the list of rows that it wraps."""
    if _holds_whole_columns(row):
        raise JobError(
            f"{row.place}: the file holds whole columns, not rows; save one object for each row, "
            'as pandas does with to_json(orient="records", lines=True).'
        )
    lists = {key: value for key, value in row.columns.items() if _is_list_of_objects(value)}
    with_job_columns = [key for key, items in lists.items() if file.request.count_matching_columns(items[0])]
    keys = [key for key in lists if key in _WRAPPERS or key in with_job_columns]
    if not keys or file.request.count_matching_columns(row.columns):
        for key in with_job_columns:
            if key in _WRAPPERS:
                raise JobError(
                    f"{row.place}: both this object and its list {key!r} look like rows; save the rows alone."
                )
        yield row
    elif len(keys) > 1:
        raise JobError(f"{row.place}: both {keys[0]!r} and {keys[1]!r} hold rows; save each to a file of its own.")
    else:
        file.note(f"the rows are taken from the list under {keys[0]!r}.")
        items = lists[keys[0]]
        for number, item in enumerate(items, 1):
            yield Row(f"{file.name}, item {number}", item, row.size // len(items))


def _is_list_of_objects(value: object) -> bool:
    return type(value) is list and bool(value) and all(type(item) is dict for item in value)


def _holds_whole_columns(row: Row) -> bool:
    """Tells whether each value is a column: an object keyed by row numbers, or a list of texts."""
    values = list(row.columns.values())
    if not values:
        return False
    if all(type(value) is dict for value in values):
        return all(value and all(map(str.isdigit, value)) for value in values)
    if all(type(value) is list for value in values):
        length = len(values[0])
        return length > 1 and all(len(value) == length and type(value[0]) is str for value in values)
    return False
