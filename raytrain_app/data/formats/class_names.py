"""The names of classes: which spellings mean one class, and whether a head's classes are a job's."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

# These show nothing and change no letter. The two joiners do change letters, so they are not among them.
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff]")
_JOINERS = re.compile("[\u200c\u200d]")
_DECIMAL = re.compile(r"-?[0-9]+\.[0-9]+")
_ZERO_DECIMALS = re.compile(r"(-?[0-9]+)\.0+")


def are_the_same_classes(classes: Sequence[str], known: Sequence[str]) -> bool:
    """Tells whether a head for the `known` classes serves these: they have its names, or are its indices."""
    given = [name.casefold() for name in classes]
    names = [name.casefold() for name in distinct_names(known)]
    indices = [str(index) for index in range(len(known))]
    return given == names or list(classes) == indices


def distinct_names(names: Iterable[str]) -> list[str]:
    """Numbers a name that comes again, as ImageNet's `crane` does."""
    distinct: dict[str, None] = {}
    for index, name in enumerate(names):
        distinct[f"{name} ({index})" if name in distinct else name] = None
    return list(distinct)


def decimals_matter(names: Iterable[str]) -> bool:
    """Tells whether these labels are codes such as 250.0, 250.00 and 401.9, and not whole numbers saved as floats."""
    decimals = set(filter(_DECIMAL.fullmatch, names))
    if not all(map(_ZERO_DECIMALS.fullmatch, decimals)):
        return True
    return len(set(map(without_zero_decimals, decimals))) < len(decimals)


def without_zero_decimals(name: str) -> str:
    whole = _ZERO_DECIMALS.fullmatch(name)
    return whole[1] if whole else name


def class_name(label: str, keeps_decimals: bool) -> str:
    return label if keeps_decimals else without_zero_decimals(label)


def as_it_looks(name: str) -> str:
    """Returns a key that ignores what a file's format or program decides: spaces, Unicode's form, `TRUE` for `true`."""
    key = " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFC", name)).split())
    return key.casefold() if key.casefold() in ("true", "false") else key


def as_it_reads(name: str) -> str:
    """Returns a key that also ignores letter case and joiners, which may or may not tell two classes apart."""
    return _JOINERS.sub("", as_it_looks(name)).casefold()


class Classes:
    """Finds the class that a label means: the one of that very name, or else the only one that is spelled alike."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.indices = {name: index for index, name in enumerate(names)}
        self._keeps_decimals = any(map(_DECIMAL.fullmatch, names))
        self._by_look: dict[str, list[int]] = defaultdict(list)
        self._by_reading: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(names):
            normalised = class_name(name, self._keeps_decimals)
            self._by_look[as_it_looks(normalised)].append(index)
            self._by_reading[as_it_reads(normalised)].append(index)

    def __len__(self) -> int:
        return len(self.names)

    def __contains__(self, label: object) -> bool:
        return isinstance(label, str) and self.index_of(label) is not None

    def index_of(self, label: str) -> int | None:
        if label in self.indices:
            return self.indices[label]
        name = class_name(label, self._keeps_decimals)
        alike = self._by_look.get(as_it_looks(name)) or self._by_reading.get(as_it_reads(name), [])
        return alike[0] if len(alike) == 1 else None
