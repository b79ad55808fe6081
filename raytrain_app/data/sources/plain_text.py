"""Plain text into rows of one column, `text`."""

from collections.abc import Iterator
from itertools import chain

from raytrain_app.data.rows import Row
from raytrain_app.data.sources.decoding import NOT_UTF8, Text
from raytrain_app.data.sources.file import DataFile

WHOLE_CHARACTERS = 4 << 20
PIECE_CHARACTERS = 1 << 20
_ADVICE = "break the text into lines"


def read_lines(file: DataFile) -> Iterator[Row]:
    text = Text(file)
    for number, line in enumerate(text.lines(_ADVICE), 1):
        if (line := line.lstrip("\ufeff")).strip():
            yield from _document(file, text, number, [line])


def read_documents(file: DataFile) -> Iterator[Row]:
    text = Text(file)
    lines = text.lines(_ADVICE)
    head, size = [], 0
    for line in lines:
        head.append(line)
        if (size := size + len(line) + 1) > WHOLE_CHARACTERS:
            break
    else:
        yield from _document(file, text, 1, head)
        return

    file.note("cut into documents of about 1 MiB, since it is past 4 MiB.")
    piece: list[str] = []
    start, size = 1, 0
    for line in chain(head, lines):
        piece.append(line)
        size += len(line) + 1
        # A paragraph's end if one comes soon, or else a line's.
        if size >= PIECE_CHARACTERS * (1.25 if line.strip() else 1):
            yield from _document(file, text, start, piece)
            piece, start, size = [], start + len(piece), 0
    yield from _document(file, text, start, piece)


def _document(file: DataFile, text: Text, start: int, lines: list[str]) -> Iterator[Row]:
    """The lines as one row, less the blank ones at either end."""
    filled = [index for index, line in enumerate(lines) if line.strip()]
    if not filled:
        return
    content = "\n".join(lines[filled[0] : filled[-1] + 1])
    if text.is_damaged(content):
        damaged = next(index for index in filled if text.is_damaged(lines[index]))
        yield Row(file.place(start + damaged), {}, len(content), NOT_UTF8)
    else:
        yield Row(file.place(start + filled[0]), {"text": content}, len(content))
