"""The CPU memory of this machine, or of the container that this process runs in."""

from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
# For each version of cgroups: the file of the limit, the file of the counts, and the count of private memory.
_FILES = (("memory.max", "memory.stat", "anon"), ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"))
_SMALL_BYTES = 6 << 30  # a local Ray would take a sixth of this


def free_host_memory() -> int:
    """Returns the bytes that are free now."""
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _container_memory())])


def is_too_small_for_ray() -> bool:
    """Tells whether a lone worker needs the memory that a local Ray's processes would take."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _container_memory())]) <= _SMALL_BYTES


def _container_memory() -> list[tuple[int, int]]:
    """Returns the container's limit and its use of it, or nothing if it has no limit."""
    found = []
    for limit, stat, used in _FILES:
        with suppress(OSError, ValueError, KeyError):  # another version of cgroups, or no limit
            counts = dict(line.split() for line in (_CGROUP / stat).read_text().splitlines())
            found.append((int((_CGROUP / limit).read_text()), int(counts[used])))
    return found
