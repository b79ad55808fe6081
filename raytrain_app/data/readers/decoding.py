"""Decodes a data file as a stream of text, with universal newlines."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import chain, islice

from raytrain_app.data.readers.file import BLOCK_BYTES, DataFile, check_size
from raytrain_app.errors import JobError
from raytrain_app.storage.text import contains_utf8, detect_encoding

_FIX = "save the file as UTF-8, or give its encoding, as in {path: ..., encoding: cp1252}"
NOT_UTF8 = f"not UTF-8 text; mend the line, {_FIX}."
_MAX_BLANK_CHARACTERS = 64 << 20
_BLANK = "\n \t,;|\ufeff"  # the characters of blank lines and of a table's empty rows
_LONG_BLANK = 4096
_ASCII = bytes(range(128))
_NEWLINE = re.compile(r"\r\n?|\n")
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


class TextStream:
    """Streams a file's text once. An invalid byte in a UTF-8 file is escaped, so that only its row is bad."""

    def __init__(self, file: DataFile, track_progress: bool = True) -> None:
        self._file = file
        self._track_progress = track_progress
        self._encoding: str | None = None  # None until it is detected, and if none fits
        self._decoder: codecs.IncrementalDecoder | None = None
        self._has_damage = False

    def is_damaged(self, text: str) -> bool:
        """Tells whether `text`, which came from this stream, holds an escaped invalid byte."""
        return self._has_damage and bool(_ESCAPED_BYTE.search(text))

    def blocks(self) -> Iterator[str]:
        """Yields the text in blocks. A long blank stretch is buffered, so that its limit is checked before parsing."""
        buffered: list[str] = []
        blank = 0  # characters in the blocks that hold nothing else
        for text in self._decoded_blocks():
            content_end = len(text.rstrip(_BLANK))
            if content_end:
                yield from buffered
                buffered = []
            else:
                blank += len(text)
            if blank > _MAX_BLANK_CHARACTERS:
                raise JobError(
                    f"{self._file.name}: a file may hold {_MAX_BLANK_CHARACTERS >> 20} MiB of blank lines at most; "
                    "take them out."
                )
            if buffered or len(text) - content_end > _LONG_BLANK:
                buffered.append(text)
            else:
                yield text
        yield from buffered

    def lines(self, advice: str, blocks: Iterator[str] | None = None) -> Iterator[str]:
        """Yields the lines without their newlines. `advice` goes into the error for a line that is too long."""
        unfinished: list[str] = []
        size = 0
        line = 1
        for block in blocks or self.blocks():
            first, *others = block.split("\n")
            unfinished.append(first)
            size += len(first)
            check_size(size, self._file.place(line), advice)
            if others:
                yield "".join(unfinished)
                unfinished = [others.pop()]
                yield from others
                size = len(unfinished[0])
                line += 1 + len(others)
        if size:
            yield "".join(unfinished)

    def _decoded_blocks(self) -> Iterator[str]:
        declared = self._file.request.source.encoding
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        offset = 0
        line = 1
        for block in chain(self._file.blocks(track_progress=self._track_progress), [b""]):
            # Plain ASCII reads the same in UTF-8 and Windows-1252, so the choice waits for other bytes.
            is_plain_ascii = block.isascii() and b"\0" not in block
            if self._decoder is None and (declared or not is_plain_ascii):
                self._choose_decoder(offset)
            if self._encoding == "cp1252" and not declared:
                self._refuse_utf8(block, line)
            text = newlines.decode(self._decode(block, line), final=not block)
            offset += len(block)
            line += text.count("\n")
            if text:
                yield text

    def _choose_decoder(self, offset: int) -> None:
        """Detects the encoding from the block at `offset` and the next, since a character may span both."""
        index = offset // BLOCK_BYTES
        content = b"".join(islice(self._file.blocks(), index, index + 2))
        declared = self._file.request.source.encoding
        encoding = detect_encoding(content, declared)
        if encoding is None and content.isascii():  # a stray NUL, so the choice still waits
            return
        self._encoding = codecs.lookup(encoding).name if encoding else None
        self._decoder = codecs.getincrementaldecoder(encoding or "utf-8")()
        if encoding == "cp1252" and not declared:
            # The detector can't tell Windows-1252 from the other Latin code pages, but the user can.
            example = content.lstrip(_ASCII)[:40].decode(encoding, "replace")
            sentence = f"read as Windows-1252, since it is not UTF-8; set encoding if {example!r} looks wrong."
            self._file.note(sentence, "Windows-1252")

    def _refuse_utf8(self, block: bytes, line: int) -> None:
        """Raises if a block of a Windows-1252 file holds UTF-8, which would be garbled."""
        if contains_utf8(block):
            utf8 = block.decode("utf-8", "ignore").encode()
            place = self._file.place(line + _leading_ascii_lines(utf8))
            raise JobError(f"{place}: UTF-8 text in a file that began as Windows-1252; {_FIX}.")

    def _decode(self, block: bytes, line: int) -> str:
        """Decodes the block that starts on `line`. An empty block ends the file."""
        if self._decoder is None:
            return block.decode("ascii")
        state = self._decoder.getstate()
        try:
            return self._decoder.decode(block, final=not block)
        except UnicodeError as error:
            valid = block[: getattr(error, "start", 0)]
        if self._encoding in ("utf-8", "utf-8-sig"):
            self._has_damage = True
            self._decoder.setstate(state)
            self._decoder.errors = "surrogateescape"
            return self._decoder.decode(block, final=not block)
        text = valid.decode(self._encoding or "utf-8", "replace")
        place = self._file.place(line + len(_NEWLINE.findall(text)))
        if self._encoding is None:
            raise JobError(f"{place}: not UTF-8 text, and not plainly Windows-1252; {_FIX}.")
        raise JobError(f"{place}: cut short, or not {self._encoding} text; {_FIX}.")


def _leading_ascii_lines(content: bytes) -> int:
    """Counts the lines above the first byte that is not ASCII."""
    length = len(content) - len(content.lstrip(_ASCII))
    return len(content[: length + 1].splitlines()) - 1
