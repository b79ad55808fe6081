"""glibc's allocator, set up for training on the CPU.

It hands each large block back to the kernel when freed, so a worker would fault in all of its
activations again at every step.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# One heap, in huge pages. A fixed threshold keeps large blocks out of it until steps begin: each hole
# that they left would pin a huge page.
# Aligning a tensor leaves scraps on both sides. Cached, they would keep its hole too small for another like it.
_AT_START = ("hugetlb=1", "arena_max=1", f"mmap_threshold={128 << 10}", "tcache_count=0", "mxfast=0")
CPU_WORKER_ENVIRONMENT = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{setting}" for setting in _AT_START)}

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # from malloc.h
_KEEP = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}
_USUAL = {_TRIM_THRESHOLD: 128 << 10, _MMAP_MAX: 65536}


@contextmanager
def keeping_freed_memory(device: str) -> Iterator[None]:
    """For steps only. The one-off blocks of loading and exporting would leave the heap full of holes."""

    def apply(settings: dict[int, int]) -> None:
        if device == "cpu" and platform.libc_ver()[0] == "glibc":
            for parameter, value in settings.items():
                ctypes.CDLL(None).mallopt(parameter, value)

    apply(_KEEP)
    try:
        yield
    finally:
        apply(_USUAL)
