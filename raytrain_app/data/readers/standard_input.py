"""Reads the prompts that are piped to a command."""

import select
import sys
from collections.abc import Iterator

from raytrain_app.data import rows
from raytrain_app.data.readers.file import check_size

_BATCH_LINES = 256
_BATCH_CHARACTERS = 1 << 22


def piped_lines() -> Iterator[str]:
    """Yields the lines that are not blank, stripped. A line has the limit of a row."""
    return filter(None, _stripped_lines())


def piped_batches() -> Iterator[list[str]]:
    """Yields `piped_lines` in batches of those that have arrived, so that no line waits for a later one."""
    batch: list[str] = []
    size = 0
    for text in _stripped_lines():
        if text:
            batch.append(text)
            size += len(text)
        if batch and (len(batch) == _BATCH_LINES or size >= _BATCH_CHARACTERS or not _has_more()):
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _has_more() -> bool:
    """Tells whether more input, or its end, has arrived."""
    try:
        readable, _, _ = select.select([sys.stdin], [], [], 0)
    except (OSError, ValueError):  # it has no file descriptor, so it is in memory
        return True
    return bool(readable)


def _stripped_lines() -> Iterator[str]:
    lines = iter(lambda: sys.stdin.readline(rows.MAX_ROW_CHARACTERS + 1), "")
    for number, line in enumerate(lines, 1):
        check_size(len(line.removesuffix("\n")), f"stdin, line {number}", "give one prompt on each line")
        yield line.strip()
