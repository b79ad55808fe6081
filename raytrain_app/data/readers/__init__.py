"""Reads the sources in `data.train` or `data.eval` as a stream of rows.

CSV and JSON are read with the standard library. `datasets` and pyarrow guess types (`007`, `NA`) and need one schema
for all rows, and neither they nor `ijson` give a row's line number.
"""

import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, cycle, islice
from json import dumps  # in this module, the name `json` is taken by the subpackage

from raytrain_app.config.schema.data import Sources, SourceSection, listed
from raytrain_app.data.batching.sampler import MAX_REPEATED_ROWS, check_repeats
from raytrain_app.data.readers import formats
from raytrain_app.data.readers.columnar import read_columnar
from raytrain_app.data.readers.file import DataFile, Notes, SourceRequest
from raytrain_app.data.readers.finding import paths
from raytrain_app.data.readers.finding.hub import hub_files
from raytrain_app.data.readers.images.folders import image_folder, read_listing
from raytrain_app.data.readers.json.rows import read_json
from raytrain_app.data.readers.plain_text import read_documents, read_lines
from raytrain_app.data.readers.selection import Selection, split_and_selection
from raytrain_app.data.readers.tables.delimited import read_table
from raytrain_app.data.readers.tables.workbooks import read_workbook
from raytrain_app.data.rows import Row
from raytrain_app.errors import JobError, first_line
from raytrain_app.run.record import TOKENISATION
from raytrain_app.storage.location import Location

_READERS: dict[str, Callable[[DataFile], Iterator[Row]]] = {
    "json": read_json,
    "csv": read_table,
    "tsv": read_table,
    "parquet": read_columnar,
    "arrow": read_columnar,
    "text": read_documents,
    "lines": read_lines,
    "xlsx": read_workbook,
    "images": read_listing,
}
_KEYS_NOT_IN_FINGERPRINT = {"path", "config", "split", "revision", "format", "repeat", "name"}
_FIRST_ROWS_CHECKED = 100
_MOST_ROWS_COUNTED = 1_000_000  # before tokenising; the sampler checks what would take longer to count

Wanted = Sequence[Collection[str]]  # the sets of columns that a job can use


@dataclass(frozen=True)
class _Source:
    files: list[DataFile]
    selection: Selection


class Data:
    """The files of `data.train` or `data.eval`, read in order."""

    def __init__(self, sources: list[_Source], pinned: Sources, notes: Notes) -> None:
        self.pinned = pinned  # the sources with absolute paths and hub commits
        self.grown: list[str] = []  # files that were appended to while being read; set by `refuse_changes`
        self._notes = notes
        self._sources = sources
        self._files = [file for source in sources for file in source.files]
        self.names = [file.name for file in self._files]
        self.formats = {file.format for file in self._files}
        self.paths = [file.path for file in self._files]
        self.size = sum(file.initial_stat.st_size for file in self._files)
        self._bytes_done = 0
        self._current: DataFile | None = None

    @property
    def notes(self) -> list[str]:
        """Returns the notes on what the readers had to guess. Reading the rows adds more."""
        return self._notes.lines()

    @cached_property
    def fingerprint(self) -> str:
        """Hashes what determines the rows and how they are read. Other settings only select files or weigh them."""
        parts: list[object] = []
        for source, section in zip(self._sources, listed(self.pinned), strict=True):
            parts.append([section.model_dump(exclude=_KEYS_NOT_IN_FINGERPRINT), source.selection.bounds])
            for file in source.files:
                with _reporting_os_errors(file.request.key, file.name):
                    parts.append([file.digest, file.format])
        return hashlib.sha256(dumps(parts).encode()).hexdigest()

    def refuse_changes(self) -> None:
        """Raises if a file changed while it was read, since `fingerprint` would not match the rows."""
        for file in self._files:
            with _reporting_os_errors(file.request.key, file.name):
                if file.has_changed():
                    raise JobError(
                        f"{file.request.key}: {file.name} changed while it was read; "
                        "run the command again once nothing is writing to it."
                    )
                if file.has_grown():
                    self.grown.append(file.name)

    @property
    def folder(self) -> Location | None:
        """Returns the folder of the file that the latest row came from."""
        return self._current.folder if self._current else None

    @property
    def progress(self) -> float:
        """Returns the fraction of the files' bytes that has been read."""
        if not self.size:
            return 1.0
        done: float = self._bytes_done
        if self._current:
            done += self._current.progress * self._current.initial_stat.st_size
        return done / self.size

    def rows(self) -> Iterator[Row]:
        return chain.from_iterable(self.rows_by_source())

    def rows_by_source(self) -> Iterator[Iterator[Row]]:
        """Yields the rows of each source. Finish one before taking the next."""
        done = 0
        for source in self._sources:
            yield source.selection.apply(partial(self._rows_of, source.files, done))
            done += sum(file.initial_stat.st_size for file in source.files)
        self._bytes_done = done
        self._current = None

    def _rows_of(self, files: list[DataFile], bytes_before: int) -> Iterator[Row]:
        self._bytes_done = bytes_before
        for file in files:
            self._current = file
            file.progress = 0.0
            with _reporting_os_errors(file.request.key, file.name):
                rows = _READERS[file.format](file)
                first = next(rows, None)
                if first:
                    yield first
                    yield from rows
                elif len(self._files) > 1:
                    file.note("has no rows.")
            self._bytes_done += file.initial_stat.st_size


def open_sources(
    key: str,
    sources: Sources,
    *wanted: Wanted,
    keeps_blank_rows: bool = False,
    keeps_cells: bool = False,
    tokenisation: int = TOKENISATION,
) -> Data:
    """Finds the sources' files.

    `wanted` has the sets of columns that locate a table's header: one entry for each source, or one for all.
    """
    opened = []
    notes = Notes()
    pinned: list[str | SourceSection] = []
    items = sources if isinstance(sources, list) else [sources]
    for item, column_sets in zip(items, cycle(wanted)):
        source = SourceSection(path=item) if isinstance(item, str) else item
        split, selection = split_and_selection(key, source)
        unsliced = source.model_copy(update={"split": split})
        files, pins = _open(
            SourceRequest(key, unsliced, column_sets, notes, keeps_blank_rows, keeps_cells, tokenisation)
        )
        opened.append(_Source(files, selection))
        if isinstance(item, str) and "path" in pins:
            pinned.append(pins["path"])
        else:
            pinned.append(source.model_copy(update=pins))
    return Data(opened, pinned if isinstance(sources, list) else pinned[0], notes)


def check_first_rows(key: str, source: SourceSection, wanted: Wanted) -> None:
    """Reads the first rows of a local source, so that a bad file fails before the model is loaded."""
    if "://" in source.path or paths.is_on_hub(source):
        return
    split, _ = split_and_selection(key, source)
    unsliced = source.model_copy(update={"split": split})
    _count_rows(open_sources(key, unsliced, wanted), _FIRST_ROWS_CHECKED)
    extra_copies = source.repeat - 1
    if extra_copies * _MOST_ROWS_COUNTED >= MAX_REPEATED_ROWS:
        too_many = int(MAX_REPEATED_ROWS / extra_copies) + 1
        count = _count_rows(open_sources(key, source, wanted), too_many)
        check_repeats([count], [source.repeat])


def _count_rows(data: Data, limit: int) -> int:
    """Reads at most `limit` rows, and returns how many there were."""
    return sum(1 for _ in islice(data.rows(), limit))


def _open(request: SourceRequest) -> tuple[list[DataFile], dict[str, str]]:
    """Returns the source's files, and the absolute path or hub commit that pins the source."""
    formats.check_values(request)
    with _reporting_os_errors(request.key, request.source.path):
        if paths.is_on_hub(request.source):
            files, commit = hub_files(request)
            pins = {"revision": commit}
        else:
            location = paths.located(request.source.path)
            files = _files_at(request, location)
            pins = {"path": location.text}
    for file in files:
        if file.format == "auto":
            with _reporting_os_errors(request.key, file.name):
                file.format = formats.format_of(file)
    formats.check_options(request, files)
    return files, pins


def _files_at(request: SourceRequest, location: Location) -> list[DataFile]:
    if not paths.is_web_address(location):
        listing = image_folder(request, location)
        if listing:
            return [listing]
    return paths.files_at(request, location)


@contextmanager
def _reporting_os_errors(key: str, name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or first_line(error)
        raise JobError(f"{key}: can't read {name} ({cause}); check the path and your access to it.") from None
