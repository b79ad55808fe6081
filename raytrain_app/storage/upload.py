"""A stream into object storage that holds a bounded amount in memory."""

from contextlib import AbstractContextManager
from typing import Protocol

from pyarrow import fs

# pyarrow sends parts of 10 MiB on eight threads, and queues a copy of every part that has to wait for one.
UNSENT_BYTES = 80 << 20


class BinaryWriter(Protocol):
    """What a local file and an `Upload` have in common."""

    def write(self, data: bytes | bytearray | memoryview, /) -> int: ...


class Upload(AbstractContextManager["Upload"]):
    """Blocks the writer until the server catches up, each time `UNSENT_BYTES` have been written."""

    def __init__(self, filesystem: fs.FileSystem, path: str) -> None:
        self._stream = filesystem.open_output_stream(path, compression=None)
        self._room = UNSENT_BYTES

    def __exit__(self, *_: object) -> None:
        self.close()

    def write(self, data: bytes | bytearray | memoryview) -> int:
        whole = rest = memoryview(data).cast("B")
        while rest:
            piece = rest[: self._room]
            rest = rest[self._room :]
            self._stream.write(piece)
            self._room -= len(piece)
            if not self._room:
                self._stream.flush()
                self._room = UNSENT_BYTES
        return len(whole)

    def close(self) -> None:
        self._stream.close()
