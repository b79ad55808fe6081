"""Arrow files that end in a checksum, since Arrow's own format checks none of the values."""

import mmap
import os
import weakref
import zlib
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from raytrain_app.storage.location import Location

_CHECKSUM_BYTES = 4
_BLOCK_BYTES = 4 << 20

_mapped: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def append_checksum(path: Path) -> None:
    """Appends the checksum to a file that is otherwise complete."""
    with path.open("r+b") as file:
        file.write(_checksum(file, path.stat().st_size))


def open_sealed(file: Location) -> pa.RecordBatchFileReader | None:
    """Checks the file and maps it into memory. Returns None if it is damaged.

    This node's copy of a remote file may be all that is damaged, so such a copy is first downloaded again.
    """
    path = file.on_this_node()
    reader = _map_if_intact(path)
    if reader is None and not file.is_local:
        file.download(path)
        reader = _map_if_intact(path)
    return reader


def _map_if_intact(path: Path) -> pa.RecordBatchFileReader | None:
    with path.open("rb") as file:
        length = os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES
        if length <= 0 or _checksum(file, length) != file.read():
            return None
        content = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ)
    _mapped.add(content)
    return pa.ipc.open_file(pa.py_buffer(content))


def release_pages() -> None:
    """Drops the mapped files' pages from resident memory. A page is loaded again when it is next read."""
    for content in list(_mapped):
        content.madvise(mmap.MADV_DONTNEED)


def _checksum(file: BinaryIO, length: int) -> bytes:
    """Returns the CRC-32, read in blocks. Checking a mapped file would add all of it to resident memory."""
    checksum = 0
    for start in range(0, length, _BLOCK_BYTES):
        checksum = zlib.crc32(file.read(min(_BLOCK_BYTES, length - start)), checksum)
    return checksum.to_bytes(_CHECKSUM_BYTES, "little")
