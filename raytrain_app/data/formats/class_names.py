"""Compares a job's classes with those of the head that it starts from."""

from collections.abc import Iterable, Sequence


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
