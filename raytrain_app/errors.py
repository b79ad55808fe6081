"""The errors that users see. Each says what is wrong, where, and what to do."""

import difflib
import re
import sys
from collections.abc import Iterable
from typing import Self

# A terminal obeys control characters, and the marks that reverse the direction of the text after them.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

WRONG_PATH = FileNotFoundError | PermissionError | IsADirectoryError | NotADirectoryError  # no retry mends these


class RaytrainError(Exception):
    """Base of every error that raytrain raises on purpose."""

    is_final = False  # whether a retry is sure to fail in the same way

    def __str__(self) -> str:
        return printable(super().__str__())


class JobError(RaytrainError):
    """The job or its data is wrong (exit 2).

    An input that can't be read may be only out of reach for now. So an error that is raised while a fault of the
    network or the storage is being handled is not final.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self.is_final = not _may_pass(sys.exception())


class AmbiguousDataError(JobError):
    """The data could be meant in several ways. The message names the key that says which."""


class UsersCodeError(JobError):
    """A function of the user's failed: a metric, a reward or an environment. A run is saved before it ends."""

    what = "the function"

    def after_saving(self, step: int) -> Self:
        if not step:
            return self
        advice = f"mend {self.what}, and the same command (without --fresh) continues from there"
        return type(self)(f"{self} Step {step} is saved: {advice}.")


class RunError(RaytrainError):
    """The run failed (exit 1)."""


class FinalRunError(RunError):
    """The run failed as a retry would, as when it diverges."""

    is_final = True


class OutOfMemory(FinalRunError):
    """A worker ran out of memory. The caller that has the run's memory estimate adds advice to the message."""


def _may_pass(error: BaseException | None) -> bool:
    """Tells whether the error began as a fault of the network or the storage. Libraries wrap those in many types."""
    if error is None:
        return False
    if isinstance(error, JobError):  # which has lost its causes if it came from another process
        return not error.is_final
    if any(kind.__name__ == "TransportError" for kind in type(error).__mro__):  # of the hub's HTTP library
        return True
    cause = error.__cause__ or error.__context__
    if cause:
        return _may_pass(cause)
    return isinstance(error, OSError) and not isinstance(error, WRONG_PATH)


def printable(text: str) -> str:
    """Escapes control characters, as in `\\x1b`, since messages quote users' files."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def counted(number: int, noun: str) -> str:
    """Returns a count with its noun, such as `1 step` or `2,000 steps`."""
    ending = "" if number == 1 else "s"
    return f"{number:,} {noun}{ending}"


def either(choices: Iterable[object]) -> str:
    """Joins the choices, as in `1, 2 or 4`."""
    *most, last = (str(choice) for choice in choices)
    return f"{', '.join(most)} or {last}" if most else last


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns advice for a name that is not among `known`."""
    names = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), names, n=1)
    if close:
        return f"did you mean {names[close[0]]}?"
    return f"use {either(names.values())}." if names else "there are none."


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's error, for quoting in a message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
