"""Tunes glibc's allocator for training on the CPU.

By default it returns large freed blocks to the kernel, so a worker would page-fault on its activations at every step.
"""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# One heap, in huge pages. A fixed threshold keeps large blocks out of it until steps begin: each hole
# that they left would pin a huge page.
# Aligning a tensor leaves small chunks on both sides. If cached, they keep its hole too small for a tensor of its size.
_AT_START = ("hugetlb=1", "arena_max=1", f"mmap_threshold={128 << 10}", "tcache_count=0", "mxfast=0")
CPU_WORKER_ENVIRONMENT = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{setting}" for setting in _AT_START)}

# These numbers are from malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_MAX = -4
_KEEP = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}
_USUAL = {_TRIM_THRESHOLD: 128 << 10, _MMAP_MAX: 65536}
_is_keeping = ContextVar("is_keeping", default=False)


@contextmanager
def keeping_freed_memory(device: str) -> Iterator[None]:
    """Keeps freed memory in the heap. Use it only around steps: loading and exporting would fragment the heap."""

    def apply(settings: dict[int, int]) -> None:
        if device == "cpu" and platform.libc_ver()[0] == "glibc":
            for parameter, value in settings.items():
                ctypes.CDLL(None).mallopt(parameter, value)

    if _is_keeping.get():
        yield
        return
    token = _is_keeping.set(True)
    apply(_KEEP)
    try:
        yield
    finally:
        apply(_USUAL)
        _is_keeping.reset(token)


def release_freed_memory() -> None:
    """Collects garbage, and gives the heap's free pages back to the kernel."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def restart_with_worker_settings() -> None:
    """Starts this program again in the same process, unless it has allocator settings. glibc reads them only once."""
    if platform.libc_ver()[0] == "glibc" and os.environ.keys().isdisjoint(CPU_WORKER_ENVIRONMENT):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | CPU_WORKER_ENVIRONMENT)
