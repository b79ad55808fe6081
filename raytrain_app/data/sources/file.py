"""One data file, with all that its reader needs to know."""

import gzip
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from raytrain_app.data import rows
from raytrain_app.data.rows import folded
from raytrain_app.job.errors import JobError, first_line
from raytrain_app.job.schema import SourceSection

BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class Request:
    """One item of `data.train` or `data.eval`."""

    key: str
    source: SourceSection
    wanted: Sequence[Collection[str]]
    notes: list[str]

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def matched(self, names: Iterable[str]) -> int:
        """The size of the largest wanted set of columns that is among `names`, or 0."""
        present = {folded(name) for name in names}
        return max((len(form) for form in self.wanted if present.issuperset(map(folded, form))), default=0)

    def refuse(self, options: Iterable[str], what: str) -> None:
        for option in options:
            if getattr(self.source, option) != SourceSection.model_fields[option].default:
                raise JobError(f"{self.key}.{option}: does not apply to {self.source.path}, {what}; take it out.")


@dataclass
class DataFile:
    request: Request
    name: str  # as messages give it
    path: Path  # on this node
    format: str = "auto"
    progress: float = field(default=0.0, init=False)

    def place(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def note(self, sentence: str) -> None:
        self.request.note(f"{self.name}: {sentence}")

    def blocks(self, size: int = BLOCK_BYTES, track: bool = False) -> Iterator[bytes]:
        """The content, unpacked if it is gzipped. Only the pass that yields rows should `track` progress."""
        with self.path.open("rb") as file:
            total = self.path.stat().st_size
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            try:
                while block := stream.read(size):
                    if track:
                        self.progress = file.tell() / max(total, 1)
                    yield block
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise JobError(
                    f"{self.name}: the gzip file is cut short or damaged ({first_line(error)}); copy it again."
                ) from None


def check_size(characters: int, place: str, advice: str) -> None:
    if characters > rows.MAX_ROW_CHARACTERS:
        raise JobError(f"{place}: a row may be {rows.MAX_ROW_CHARACTERS >> 20} MiB at most; {advice}.")
