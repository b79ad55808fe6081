"""Reads plain text as rows with one column, `text`."""

from collections.abc import Iterator
from itertools import chain

from raytrain_app.data.readers.decoding import NOT_UTF8, TextStream
from raytrain_app.data.readers.file import DataFile
from raytrain_app.data.rows import Row

WHOLE_CHARACTERS = 4 << 20
PIECE_CHARACTERS = 1 << 20
_ADVICE = "break the text into lines"


def read_lines(file: DataFile) -> Iterator[Row]:
    """Yields a row for each line that is not blank."""
    text = TextStream(file)
    for number, line in enumerate(text.lines(_ADVICE), 1):
        yield from _document(file, text, number, [line.lstrip("\ufeff")])


def read_documents(file: DataFile) -> Iterator[Row]:
    """Yields the whole file as one row, or a long file as several."""
    text = TextStream(file)
    lines = text.lines(_ADVICE)
    head = []
    size = 0
    for line in lines:
        head.append(line)
        size += len(line) + 1
        if size > WHOLE_CHARACTERS:
            break
    else:
        yield from _document(file, text, 1, head)
        return

    file.note("cut into documents of about 1 MiB, since it is past 4 MiB.")
    piece: list[str] = []
    start = 1
    size = 0
    for line in chain(head, lines):
        piece.append(line)
        size += len(line) + 1
        # Cut at the end of a paragraph if one comes soon, or else at the end of a line.
        limit = 1.25 * PIECE_CHARACTERS if line.strip() else PIECE_CHARACTERS
        if size >= limit:
            yield from _document(file, text, start, piece)
            start += len(piece)
            piece = []
            size = 0
    yield from _document(file, text, start, piece)


def _document(file: DataFile, text: TextStream, start: int, lines: list[str]) -> Iterator[Row]:
    """Yields the lines as one row, without leading and trailing blank lines."""
    non_blank = [index for index, line in enumerate(lines) if line.strip()]
    if not non_blank:
        return
    content = "\n".join(lines[non_blank[0] : non_blank[-1] + 1])
    if text.is_damaged(content):
        damaged = next(index for index in non_blank if text.is_damaged(lines[index]))
        yield Row(file.place(start + damaged), {}, len(content), NOT_UTF8)
    else:
        yield Row(file.place(start + non_blank[0]), {"text": content}, len(content))
