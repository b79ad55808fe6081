"""Copies the start of data in object storage or on the hub, so that a plan need not download all of it."""

import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import IO

import pyarrow.parquet as pq

from raytrain_app.config.schema.data import SourceSection, listed
from raytrain_app.config.schema.job import Job
from raytrain_app.data.readers.file import SourceRequest
from raytrain_app.data.readers.finding import paths
from raytrain_app.data.readers.finding.folders import choose_split
from raytrain_app.data.readers.formats import format_by_name
from raytrain_app.data.readers.selection import Selection, split_and_selection
from raytrain_app.errors import JobError, first_line

_KEY = "data.train"
_MOST_BYTES = 8 << 20  # of each source, decompressed
_MOST_FILES = 16
_PARQUET_ROWS_AT_ONCE = 64
_MOST_LINES_IN_A_CELL = 1000

Copy = Callable[[IO[bytes]], float]  # copies the start of an open file, and returns the share of it that was copied


@dataclass(frozen=True)
class _RemoteFile:
    name: str
    size: int
    read_with: Callable[[Copy], float]


@dataclass(frozen=True)
class PartialCopy:
    """How the copy of a source's start relates to the source."""

    share: float  # of its bytes
    selection: Selection  # which is of the whole source, and so is not applied to the copy

    def selected_rows(self, copied_rows: float) -> int:
        return self.selection.count(round(copied_rows / self.share))


@dataclass(frozen=True)
class FirstRows:
    """A job whose training data is on this machine, if only its start."""

    job: Job
    partial_copies: dict[int, PartialCopy]  # by the source's index
    problem: str | None = None  # why the data can't be read


def is_remote(source: SourceSection) -> bool:
    return "://" in source.path.removeprefix("file://") or paths.is_on_hub(source)


@contextmanager
def copying_first_rows(job: Job) -> Iterator[FirstRows]:
    """Yields the job with each remote source of `data.train` replaced by a temporary copy of its start."""
    sources = list(listed(job.data.train))
    partial_copies = {}
    problem = None
    with TemporaryDirectory(prefix="raytrain-plan-") as folder:
        for index, source in enumerate(sources):
            if not is_remote(source):
                continue
            try:
                sources[index], partial_copy = _copy_source(source, Path(folder, str(index)))
            except Exception as error:  # the clients of the hub and of object storage raise anything
                problem = f"{source.path.partition('?')[0]}: {first_line(error)}"
                break
            if partial_copy:
                partial_copies[index] = partial_copy
        yield FirstRows(job if problem else job.derived(data={"train": sources}), partial_copies, problem)


def _copy_source(source: SourceSection, folder: Path) -> tuple[SourceSection, PartialCopy | None]:
    split, selection = split_and_selection(_KEY, source)
    request = SourceRequest(_KEY, source.model_copy(update={"split": split}), ())
    files = _hub_files(request) if paths.is_on_hub(source) else _stored_files(request)
    folder.mkdir()
    room = _MOST_BYTES
    copied = 0.0
    for number, file in enumerate(files[:_MOST_FILES]):
        if number and file.size > room:
            break
        target = folder / f"{number:02}-{PurePosixPath(file.name).name}"
        share = file.read_with(partial(_copy_start, file, source, target))
        copied += share * file.size
        room -= target.stat().st_size
        if share < 1:
            break
    local = {"path": str(folder / "*"), "config": None, "revision": None, "split": None}
    total = sum(file.size for file in files)
    if copied < total:
        return source.model_copy(update=local | {"limit": None}), PartialCopy(copied / total, selection)
    return source.model_copy(update=local | {"split": selection.as_slice}), None


def _stored_files(request: SourceRequest) -> list[_RemoteFile]:
    found = paths.locations_at(request, paths.located(request.source.path))
    folders = {file.parent for file in found} if len(found) > 1 else ()  # one listing gives many sizes
    sizes = {folder / name: info.size for folder in folders for name, info in folder.listing().items()}
    return [_RemoteFile(file.name, sizes.get(file) or file.info().size, file.read_with) for file in found]


def _hub_files(request: SourceRequest) -> list[_RemoteFile]:
    import datasets
    from huggingface_hub import HfFileSystem

    def read_with(url: str, copy: Copy) -> float:
        with hub.open(url, "rb") as stream:
            return copy(stream)

    hub = HfFileSystem()
    source = request.source
    builder = datasets.load_dataset_builder(source.path, source.config, revision=source.revision)
    splits = {str(split): urls for split, urls in builder.config.data_files.items()}
    urls = splits[choose_split(request, splits)]
    if not all(url.startswith("hf://") for url in urls) or getattr(builder.config, "field", None):
        raise JobError("its rows can be read only by downloading all of it")
    for folder in {url.rpartition("/")[0] for url in urls[1:]}:
        hub.ls(folder)  # which gets all of its files' sizes in one request
    return [_RemoteFile(url, hub.size(url), partial(read_with, url)) for url in urls]


def _copy_start(file: _RemoteFile, source: SourceSection, target: Path, stream: IO[bytes]) -> float:
    """Writes a valid file with the first rows, and returns their share of the whole file."""
    kind = format_by_name(file.name) if source.format == "auto" else source.format
    if kind == "parquet" and file.size > _MOST_BYTES:
        return _copy_parquet_start(stream, target)
    content, read_bytes = _first_bytes(stream)
    if read_bytes >= file.size:
        target.write_bytes(content)
        return 1
    rows = _whole_rows(content, kind) if kind in ("json", "jsonl", "csv", "tsv", "lines") else b""
    if not rows:
        raise JobError(f"the start of {PurePosixPath(file.name).name} can't be read without the rest")
    target.write_bytes(rows)
    return len(rows) / len(content) * read_bytes / file.size


def _copy_parquet_start(stream: IO[bytes], target: Path) -> float:
    table = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    rows = size = 0
    with pq.ParquetWriter(target, table.schema_arrow) as writer:
        for batch in table.iter_batches(_PARQUET_ROWS_AT_ONCE, use_threads=False):
            writer.write_batch(batch)
            rows += len(batch)
            size += batch.nbytes
            if size > _MOST_BYTES:
                break
    return rows / table.metadata.num_rows


def _first_bytes(stream: IO[bytes]) -> tuple[bytes, int]:
    """Returns the start of the content, decompressed if it is gzip, and how many of the file's bytes held that."""
    start = stream.read(_MOST_BYTES)
    if not start.startswith(b"\x1f\x8b"):
        return start, len(start)
    content = b""
    rest = start
    while rest and len(content) < _MOST_BYTES:  # a file may be several gzip streams, one after another
        gzip = zlib.decompressobj(wbits=31)
        content += gzip.decompress(rest, _MOST_BYTES - len(content))
        rest = gzip.unused_data if gzip.eof else gzip.unconsumed_tail
    return content, len(start) - len(rest)


def _whole_rows(content: bytes, kind: str) -> bytes:
    """Drops the row that is cut short at the end."""
    if kind == "json" and content.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"["):
        return _whole_elements(content.decode("utf-8-sig", "replace")).encode()
    end = last_line = content.rfind(b"\n")
    if kind in ("csv", "tsv"):  # a line break after an odd number of quotes lies inside a cell
        quotes = content.count(b'"', 0, end)
        for _ in range(_MOST_LINES_IN_A_CELL):
            if quotes % 2 == 0 or end < 0:
                return content[: end + 1]
            previous = content.rfind(b"\n", 0, end)
            quotes -= content.count(b'"', previous + 1, end)
            end = previous
    return content[: last_line + 1]


def _whole_elements(text: str) -> str:
    """Closes a JSON array of objects after its last whole element."""
    decoder = json.JSONDecoder()
    end = 0
    with suppress(ValueError):
        while True:
            _, end = decoder.raw_decode(text, text.index("{", end))
    return f"{text[:end]}]" if end else ""
