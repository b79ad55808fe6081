"""Selects some of a source's rows, by a slice such as `train[:10%]` and by `limit`."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from raytrain_app.config.schema.data import SourceSection
from raytrain_app.data.readers.finding import paths
from raytrain_app.data.rows import Row
from raytrain_app.errors import JobError

# `datasets.ReadInstruction` does not fit: it needs the number of rows even for [100:200], reads
# [5:50%] as two percentages, and would make local files depend on importing `datasets`.
_BOUND = r"\s*(-?\d[\d_]{0,17}%?)?\s*"
_SLICE = re.compile(rf"([^\[\]]*)\[{_BOUND}:{_BOUND}\]\s*")


@dataclass(frozen=True)
class Selection:
    """The rows to take from a source: a slice, and then a limit."""

    bounds: tuple[str, str] = ("", "")  # as written: a number of rows or a percentage, from the end if negative
    limit: int | None = None

    @property
    def as_slice(self) -> str | None:
        return f"[{':'.join(self.bounds)}]" if any(self.bounds) else None

    def apply(self, read: Callable[[], Iterator[Row]]) -> Iterator[Row]:
        """Returns the selected rows. The source is read twice if the slice depends on its length."""
        needs_length = any("%" in bound or "-" in bound for bound in self.bounds)
        length = sum(1 for _ in read()) if needs_length else 0
        start, stop = (_row_index(bound, length) if bound else None for bound in self.bounds)
        in_slice = islice(read(), start, stop)
        return islice(in_slice, self.limit)

    def count(self, length: int) -> int:
        """Returns how many of a source's `length` rows are selected."""
        start, stop = (_row_index(bound, length) if bound else None for bound in self.bounds)
        return len(range(length)[start:stop][: self.limit])


def split_and_selection(key: str, source: SourceSection) -> tuple[str | None, Selection]:
    """Returns the name of the source's split, and which of its rows to take."""
    if "[" not in (source.split or ""):
        return source.split, Selection(limit=source.limit)
    parts = _SLICE.fullmatch(source.split or "")
    bounds = (parts[2] or "", parts[3] or "") if parts else ("", "")
    if not parts or any(bound.endswith("%") and abs(_number(bound)) > 100 for bound in bounds):
        raise JobError(
            f"{key}.split: {source.split} is not a slice; use one such as train[:10%] or train[100:200]. "
            "To join splits, list each as a source."
        )
    return paths.split_name(source), Selection(bounds, source.limit)


def _row_index(bound: str, length: int) -> int:
    """Returns a bound as a row's index, rounded as `datasets` rounds it."""
    index = _number(bound)
    if bound.endswith("%"):
        index = round(index * length / 100)
    return max(0, length + index) if index < 0 else index


def _number(bound: str) -> int:
    return int(bound.rstrip("%").replace("_", ""))
