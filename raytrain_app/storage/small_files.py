"""Reads a user's file that is parsed whole, such as a list of tools or a data set's description."""

from pathlib import Path

from raytrain_app.errors import JobError
from raytrain_app.storage.location import Location

MAX_BYTES = 16 << 20  # parsed JSON can take 30 times its size


def read_small(file: Location | Path) -> bytes:
    """Returns the file's content, and reads no more than the limit to find that it is too long."""
    if isinstance(file, Path):
        with file.open("rb") as stream:  # which may be a pipe
            content = stream.read(MAX_BYTES + 1)
    else:
        content = file.read_with(lambda stream: stream.read(min(stream.size(), MAX_BYTES + 1)))
    if len(content) > MAX_BYTES:
        raise JobError(f"{file}: this file may be {MAX_BYTES >> 20} MiB at most; check that it is the right one.")
    return content
