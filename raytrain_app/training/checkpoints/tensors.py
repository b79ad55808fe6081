"""torch's Distributed Checkpoint, over a `Location` and with checksums."""

import io
import math
import os
import warnings
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.futures import Future

from raytrain_app.errors import RunError, first_line
from raytrain_app.storage.location import Location
from raytrain_app.training.checkpoints.catalog import Checkpoint, Files

_BLOCK_BYTES = 16 << 20
_FILE_BYTES = 16 << 30  # pyarrow can't write over 104.9 GB to one S3 object: 10,000 parts of 10 MiB


def write_tensors(
    state: dict[str, Any], location: Location, group: ProcessGroup | None
) -> tuple[Files, OSError | None]:
    """Returns this rank's files and error. This collective ends on every rank, even if storage fails on some."""
    # Copying ahead would wait on this thread's current GPU, which need not be the tensors'.
    writer: Any = _Writer("", sync_files=False, per_thread_copy_ahead=0)
    folder = _Folder(location)
    writer.fs = folder  # as torch's own fsspec writer does
    writer.path = ""  # the path is pickled into the checkpoint
    dcp.save(state, storage_writer=writer, process_group=group)
    files = {name: (sink.size, sink.checksum) for name, sink in folder.sinks.items()}
    return files, next(filter(None, (sink.error for sink in folder.sinks.values())), None)


class _Writer(dcp.FileSystemWriter):
    """Spreads a rank's tensors over files of at most `_FILE_BYTES`. The metadata names each tensor's file."""

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[Any]]:
        results = []
        first = plan.storage_data
        for index, items in enumerate(_by_file(plan.items)):
            naming = replace(first, prefix=f"{first.prefix}{index}_") if index else first
            results += super().write_data(replace(plan, items=items, storage_data=naming), planner).wait()
        written: Future[list[Any]] = Future()
        written.set_result(results)
        return written


def _by_file(items: list[dcp.WriteItem]) -> list[list[dcp.WriteItem]]:
    files: list[list[dcp.WriteItem]] = [[]]
    used = 0
    for item in items:
        tensor = item.tensor_data
        size = math.prod(tensor.chunk.sizes) * tensor.properties.dtype.itemsize if tensor else 0
        if used and used + size > _FILE_BYTES:
            files.append([])
            used = 0
        files[-1].append(item)
        used += size
    return files


class TensorReader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        reader: Any = dcp.FileSystemReader("")
        reader.fs = _Folder(checkpoint.location)
        reader.read_metadata = cache(reader.read_metadata)
        self._reader = reader

    def fill(self, state: dict[str, Any], group: ProcessGroup | None = None) -> None:
        """Loads the tensors in place, whatever layout wrote them. With a group, this is a collective."""
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is")
                dcp.load(state, storage_reader=self._reader, process_group=group, no_dist=group is None)
        except dcp.CheckpointException as error:
            assert self._checkpoint.manifest
            cause = first_line(next(iter(error.failures.values()))[0])
            raise RunError(
                f"Can't read {self._checkpoint.location} ({cause}). Check the storage, and use the versions that "
                f"wrote it: torch {self._checkpoint.manifest.versions.get('torch')} or later."
            ) from None


class _Folder(FileSystem):
    """A `Location` as torch's file system. The manifest commits a checkpoint, so torch's renaming is left out."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self.sinks: dict[str, _Sink] = {}

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Iterator[Any]:
        name = str(path).removesuffix(".tmp")
        file = self._location / name
        stream: Any
        if mode == "wb":
            stream = _Sink(file)
            self.sinks[name] = stream
        elif file.is_local:
            stream = Path(file).open("rb")  # noqa: SIM115
        else:
            stream = io.BufferedReader(_Blocks(file))
        with stream:
            yield stream

    def concat_path(self, path: str | os.PathLike[str], suffix: str) -> str:
        return suffix

    def exists(self, path: str | os.PathLike[str]) -> bool:
        return False

    def mkdir(self, path: str | os.PathLike[str]) -> None:
        pass

    def rename(self, path: str | os.PathLike[str], new_path: str | os.PathLike[str]) -> None:
        pass


class _Sink(io.RawIOBase):
    """A stream that records size and checksum, and keeps storage's first error, since torch would garble it."""

    def __init__(self, file: Location) -> None:
        self.size = 0
        self.checksum = 0
        self.error: OSError | None = None
        self._is_local = file.is_local
        self._opened = ExitStack()
        with self._recording_errors():
            self._stream = self._opened.enter_context(file.open_to_write())

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.size

    def write(self, data: Any) -> int:
        size = memoryview(data).nbytes
        self.size += size
        if not self.error:
            self.checksum = zlib.crc32(data, self.checksum)
            with self._recording_errors():
                self._stream.write(data)
        return size

    def close(self) -> None:
        with self._recording_errors(), self._opened:
            if self._is_local and not self.error and not self.closed:
                self._stream.flush()
                os.fsync(self._stream.fileno())
        super().close()

    @contextmanager
    def _recording_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error


class _Blocks(io.RawIOBase):
    """A stream that reads a remote object in large blocks, since torch makes several small reads for each tensor."""

    def __init__(self, file: Location) -> None:
        self._position = 0
        self._size = file.info().size

        @lru_cache(maxsize=4)
        def block(start: int) -> bytes:
            return file.read_with(lambda opened: opened.read_at(min(_BLOCK_BYTES, self._size - start), start))

        self._block = block

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        offset = self._position % _BLOCK_BYTES
        data = memoryview(self._block(self._position - offset))[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
