"""The errors that users see. Each says what is wrong, where, and what to do."""

import difflib
from collections.abc import Iterable


class RaytrainError(Exception):
    """Base of every error that raytrain raises on purpose."""


class JobError(RaytrainError):
    """The job or its data is wrong (exit 2)."""


class RunError(RaytrainError):
    """The run failed (exit 1)."""


class OutOfMemory(RunError):
    """Its message is followed by advice, from whoever knows the run's estimate."""


def counted(number: int, noun: str) -> str:
    """`1 step`, `2,000 steps`."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def either(choices: Iterable[object]) -> str:
    """`1, 2 or 4`."""
    *most, last = (str(choice) for choice in choices)
    return f"{', '.join(most)} or {last}" if most else last


def suggest(word: str, known: Iterable[str]) -> str:
    """Advice for a name that is not among `known`."""
    names = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word.lower(), names, n=1):
        return f"did you mean {names[close[0]]}?"
    return f"use {either(names.values())}." if names else "there are none."


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
