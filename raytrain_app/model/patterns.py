"""Shell-style patterns over the dotted names of a model's modules and parameters."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from raytrain_app.errors import JobError, suggest


def ending_in(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """Returns the names whose last parts match a pattern: `q_proj` and `layers.1?.*.q_proj` both can."""
    endings = [f"*.{pattern}" for pattern in patterns]
    return [name for name in names if any(fnmatchcase(f".{name}", ending) for ending in endings)]


def matched(key: str, patterns: Iterable[str], names: list[str], noun: str) -> list[str]:
    """Returns `ending_in(names, patterns)`, and raises `JobError` for a pattern that matches nothing."""
    patterns = list(patterns)
    for pattern in patterns:
        if not ending_in(names, [pattern]):
            is_plain = pattern.isidentifier()
            last_parts = {name.rpartition(".")[2] for name in names}
            known = sorted(part for part in last_parts if not part.isdecimal())
            longest = max(names, key=len, default="")
            advice = suggest(pattern, known) if is_plain else f"use *, ? and [0-9] over names such as {longest}."
            raise JobError(f"{key}: {noun} named {pattern}; {advice}")
    return ending_in(names, patterns)
