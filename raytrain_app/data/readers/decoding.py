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
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


class Text:
    """Streams a file's text once. An invalid byte in a UTF-8 file is escaped, so that only its row is bad."""

    def __init__(self, file: DataFile, track: bool = True) -> None:
        self._file = file
        self._track = track
        self._has_damage = False

    def is_damaged(self, text: str) -> bool:
        return self._has_damage and bool(_ESCAPED_BYTE.search(text))

    def blocks(self) -> Iterator[str]:
        """Yields the text in blocks. A long blank stretch is buffered, so that its limit is checked before parsing."""
        buffered: list[str] = []
        blank = 0  # characters in the blocks that hold nothing else
        for text in self._decoded_blocks():
            filled = len(text.rstrip(_BLANK))
            if filled:
                yield from buffered
                buffered = []
            else:
                blank += len(text)
            if blank > _MAX_BLANK_CHARACTERS:
                raise JobError(
                    f"{self._file.name}: a file may hold {_MAX_BLANK_CHARACTERS >> 20} MiB of blank lines at most; "
                    "take them out."
                )
            if buffered or len(text) - filled > _LONG_BLANK:
                buffered.append(text)
            else:
                yield text
        yield from buffered

    def _decoded_blocks(self) -> Iterator[str]:
        declared = self._file.request.source.encoding
        line_ends = io.IncrementalNewlineDecoder(None, translate=True)
        encoding, only_ascii, offset, line = "", True, 0, 1
        for block in chain(self._file.blocks(track=self._track), [b""]):
            # ASCII fits both UTF-8 and Windows-1252, so the first block with any other byte decides between them.
            if not encoding or (encoding == "utf_8" and only_ascii and not block.isascii()):
                encoding = self._detect_encoding(offset, line)
                decoder = codecs.getincrementaldecoder(encoding)()
            if encoding == "cp1252" and not declared and contains_utf8(block):
                place = self._file.place(line + _leading_ascii_lines(block.decode("utf-8", "ignore").encode()))
                raise JobError(f"{place}: UTF-8 text in a file that began as Windows-1252; {_FIX}.")
            text = line_ends.decode(self._decode(decoder, encoding, block, line), final=not block)
            only_ascii &= block.isascii()
            offset += len(block)
            line += text.count("\n")
            if text:
                yield text

    def lines(self, advice: str, blocks: Iterator[str] | None = None) -> Iterator[str]:
        """Yields the lines without their newlines. `advice` goes into the error for a line that is too long."""
        unfinished: list[str] = []
        size, line = 0, 1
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

    def _detect_encoding(self, offset: int, line: int) -> str:
        index, declared = offset // BLOCK_BYTES, self._file.request.source.encoding
        content = b"".join(islice(self._file.blocks(), index, index + 2))  # a line may run on into the next block
        encoding = detect_encoding(content, declared)
        if not encoding and not content.isascii():
            place = self._file.place(line + _leading_ascii_lines(content))
            raise JobError(f"{place}: not UTF-8 text, and not plainly Windows-1252; {_FIX}.")
        if encoding == "cp1252" and not declared:
            # The detector can't tell Windows-1252 from the other Latin code pages, but the user can.
            example = content.lstrip(_ASCII)[:40].decode(encoding, "replace")
            sentence = f"read as Windows-1252, since it is not UTF-8; set encoding if {example!r} looks wrong."
            self._file.note(sentence, "Windows-1252")
        return encoding or "utf_8"

    def _decode(self, decoder: codecs.IncrementalDecoder, encoding: str, block: bytes, line: int) -> str:
        state = decoder.getstate()
        try:
            return decoder.decode(block, final=not block)
        except UnicodeError as error:
            decoder.setstate(state)
            name = codecs.lookup(encoding).name
            if name.startswith("utf-8"):
                self._has_damage, decoder.errors = True, "surrogateescape"
                return decoder.decode(block, final=not block)
            line += block[: getattr(error, "start", 0)].decode(encoding, "replace").count("\n")
            raise JobError(f"{self._file.place(line)}: cut short, or not {name} text; {_FIX}.") from None


def _leading_ascii_lines(content: bytes) -> int:
    length = len(content) - len(content.lstrip(_ASCII))
    return len(content[: length + 1].splitlines()) - 1
