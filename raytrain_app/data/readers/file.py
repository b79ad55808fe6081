"""A data file, the source that named it, the readers' notes, and the limits on a row."""

import gzip
import hashlib
import os
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from raytrain_app.config.schema.data import SourceSection
from raytrain_app.data import rows
from raytrain_app.data.rows import folded
from raytrain_app.errors import JobError, counted, first_line
from raytrain_app.run.record import TOKENISATION
from raytrain_app.storage.location import Location

BLOCK_BYTES = 1 << 20
BINARY_FORMATS = ("parquet", "arrow", "xlsx")
_MAX_NOTES_PER_FILE = 3


class Notes:
    """Notes on what the readers guessed. Files that needed the same guess share one note."""

    def __init__(self) -> None:
        # The sentences, by the kind of guess and then by the file's name.
        self._by_kind: dict[str, dict[str, list[str]]] = defaultdict(dict)

    def add(self, kind: str, file: str, sentence: str) -> None:
        sentences = self._by_kind[kind].setdefault(file, [])
        if sentence not in sentences and len(sentences) < _MAX_NOTES_PER_FILE:
            sentences.append(sentence)

    def lines(self) -> list[str]:
        """Returns the first file's notes of each kind, with a count of the other files."""
        lines = []
        for files in self._by_kind.values():
            lines += next(iter(files.values()))
            if len(files) > 1:
                lines[-1] += f" The same goes for {counted(len(files) - 1, 'other file')}."
        return lines


@dataclass(frozen=True)
class SourceRequest:
    """One source in `data.train` or `data.eval`, with the sets of columns that the job can use."""

    key: str
    source: SourceSection
    column_sets: Sequence[Collection[str]]
    notes: Notes = field(default_factory=Notes)
    keeps_blank_rows: bool = False  # whether `""` in a table of one column is a row
    keeps_cells: bool = False  # whether rows get their `cells`, to be written out again
    tokenisation: int = TOKENISATION  # the rules that the run began under

    def note(self, sentence: str) -> None:
        self.notes.add(sentence, self.source.path, sentence)

    def count_matching_columns(self, names: Iterable[str]) -> int:
        """Returns the size of the largest of the job's column sets that `names` covers, or 0."""
        present = {folded(name) for name in names}
        covered = [columns for columns in self.column_sets if present.issuperset(map(folded, columns))]
        return max(map(len, covered), default=0)

    def usable_columns(self) -> set[str]:
        """Returns the folded names of all the columns that the job can use."""
        return {folded(name) for columns in self.column_sets for name in columns}

    def refuse_options(self, options: Iterable[str], reason: str) -> None:
        """Raises if the source sets any of `options`. `reason` says why they don't apply."""
        for option in options:
            if getattr(self.source, option) != SourceSection.model_fields[option].default:
                raise JobError(f"{self.key}.{option}: does not apply to {self.source.path}, {reason}; take it out.")


@dataclass
class DataFile:
    """A local data file. Text is read up to the file's initial size, so every pass gets the same bytes."""

    request: SourceRequest
    name: str  # shown in messages
    path: Path  # on this node
    format: str = "auto"
    folder: Location | None = None  # where relative paths in its rows start; a hub data set's file has none
    progress: float = field(default=0.0, init=False)

    def place(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def note(self, sentence: str, kind: str | None = None) -> None:
        """Adds a note for the user. Notes of the same `kind` are merged across files."""
        self.request.notes.add(kind or sentence, self.name, f"{self.name}: {sentence}")

    @cached_property
    def initial_stat(self) -> os.stat_result:
        return self.path.stat()

    @cached_property
    def digest(self) -> str:
        return self._digest_now()

    def has_grown(self) -> bool:
        return self.path.stat().st_size > self.initial_stat.st_size

    def has_changed(self) -> bool:
        """Tells whether a reader may have seen bytes other than those that `digest` covers."""
        now = self.path.stat()
        initial = self.initial_stat
        if (now.st_size, now.st_mtime_ns) == (initial.st_size, initial.st_mtime_ns):
            return False
        if self.format in BINARY_FORMATS:  # these keep their index at the end of the file
            return True
        was_only_appended_to = self.has_grown() and self._digest_now() == self.digest
        return not was_only_appended_to

    def blocks(self, size: int = BLOCK_BYTES, track_progress: bool = False) -> Iterator[bytes]:
        """Yields the content, decompressed if it is gzip. Only the pass that yields rows tracks progress."""
        with self.path.open("rb") as file:
            is_gzip = file.peek(2).startswith(b"\x1f\x8b")
            stream = self._initial_bytes(file)
            if is_gzip:
                stream = gzip.GzipFile(fileobj=stream)
            try:
                for block in iter(lambda: stream.read(size), b""):
                    if track_progress:
                        self.progress = file.tell() / max(self.initial_stat.st_size, 1)
                    yield block
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise JobError(
                    f"{self.name}: the gzip file is cut short or damaged ({first_line(error)}); copy it again."
                ) from None

    def _initial_bytes(self, file: BinaryIO) -> pa.NativeFile:
        """Returns a stream that ends at the file's initial size, however much has been appended since."""
        return pa.PythonFile(file, "r").get_stream(0, self.initial_stat.st_size)

    def _digest_now(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(self._initial_bytes(file), "sha256").hexdigest()


def check_size(characters: int, place: str, advice: str) -> None:
    """Raises if a row has more characters than the limit."""
    if characters > rows.MAX_ROW_CHARACTERS:
        raise JobError(f"{place}: a row may be {rows.MAX_ROW_CHARACTERS >> 20} MiB at most; {advice}.")


def check_value_count(count: int, place: str, advice: str) -> None:
    """Limits the number of values in a row, since a parsed value takes far more memory than its text."""
    if count > rows.MAX_ROW_VALUES:
        raise JobError(f"{place}: a row may hold {rows.MAX_ROW_VALUES:,} values at most; {advice}.")
