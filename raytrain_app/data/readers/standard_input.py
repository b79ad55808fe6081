"""Reads the prompts that are piped to a command."""

import sys
from collections.abc import Iterator

from raytrain_app.data import rows
from raytrain_app.data.readers.file import check_size


def piped_lines() -> Iterator[str]:
    """Yields the lines that are not blank, stripped. A line has the limit of a row."""
    lines = iter(lambda: sys.stdin.readline(rows.MAX_ROW_CHARACTERS + 1), "")
    for number, line in enumerate(lines, 1):
        check_size(len(line.removesuffix("\n")), f"stdin, line {number}", "give one prompt on each line")
        text = line.strip()
        if text:
            yield text
