"""Statistics on how the rows of a source were read and tokenised."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from functools import partial

from raytrain_app.data.rows import with_new_name

PLACES_NAMED = 3
_MOST_WARNINGS = 50
_MOST_UNUSED = 200
_SETS_OF_IDS = ("added_ids", "special_ids_inside_replies")


@dataclass
class DataStats:
    """Counts what became of the rows. It holds only JSON values, so that the token cache can store it."""

    rows: int = 0
    kept: int = 0  # rows that gave an example
    dropped: int = 0  # rows dropped for their length
    truncated: int = 0
    windowed: int = 0  # documents that were cut into windows
    split: int = 0  # chats that became several examples
    skipped: int = 0  # bad rows
    left_out: int = 0  # rows that are marked as bad answers
    equal: int = 0  # pairs dropped since their replies have the same tokens
    unknown_tokens: int = 0
    copies: int = 0  # training rows that repeat an earlier row; this and `leaked` are counted after the cache is read
    leaked: int = 0  # eval rows that are left out, since they occur in training
    forms: dict[str, int] = field(default_factory=dict)
    stop_strings: dict[str, int] = field(default_factory=dict)  # the tokens that end replies
    warnings: dict[str, int] = field(default_factory=dict)  # the number of rows that have each peculiarity
    unused: dict[str, int] = field(default_factory=dict)  # the number of rows in which each column was not read
    first_places: dict[str, str] = field(default_factory=dict)  # by warning
    overlong: list[str] = field(default_factory=list)  # the first few overlong rows, each with its place
    bad: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what the readers had to guess
    added_ids: list[int] = field(default_factory=list)  # the tokenizer's added tokens that occur
    special_ids_inside_replies: list[int] = field(default_factory=list)  # those that occur in a reply, before its end

    @classmethod
    def total(cls, parts: Iterable["DataStats"]) -> "DataStats":
        total = cls()
        for part in parts:
            total.add(part)
        return total

    def add(self, other: "DataStats") -> None:
        for name in (each.name for each in fields(self)):
            current = getattr(self, name)
            extra = getattr(other, name)
            if name == "first_places":
                total = extra | current
            elif name in _SETS_OF_IDS:
                total = sorted({*current, *extra})
            elif isinstance(current, dict):
                total = dict(Counter(current) + Counter(extra))
            elif isinstance(current, list):
                total = (current + extra)[:PLACES_NAMED]
            else:
                total = current + extra
            setattr(self, name, total)

    def note_warning(self, warning: str, place: str) -> None:
        if warning in self.warnings or len(self.warnings) < _MOST_WARNINGS:
            self.warnings[warning] = self.warnings.get(warning, 0) + 1
            self.first_places.setdefault(warning, place)

    def note_unused(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self.unused or len(self.unused) < _MOST_UNUSED:
                self.unused[name] = self.unused.get(name, 0) + 1

    def rename(self, names: Iterable[tuple[str, str]]) -> None:
        """Updates the file names in the messages, since cached content may have been tokenised under other names."""
        renamed = partial(with_new_name, renamed=list(names))
        for lines in (self.overlong, self.bad, self.notes):
            lines[:] = map(renamed, lines)
        self.first_places = {warning: renamed(place) for warning, place in self.first_places.items()}

    @property
    def form(self) -> str:
        """Returns the most common form of row."""
        return max(self.forms, key=self.forms.__getitem__)
