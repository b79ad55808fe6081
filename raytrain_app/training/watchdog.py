"""Notices a worker that is stuck in a step or an evaluation, even when no other worker is waiting for it.

Progress is the start of a forward pass, so a step of many micro-batches or an evaluation of any length is never
mistaken for a stall. Loading, saving and exporting are not timed here.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import nn

_FIRST_PASS_PATIENCE = 10  # times the timeout: the first pass may compile, and nothing says yet how slow the model is
_SLOWDOWN = 3  # times the slowest pass so far, for models whose every pass outlasts the timeout

_current: ContextVar["Watchdog | None"] = ContextVar("watchdog", default=None)


class Watchdog:
    """A launcher runs its task inside a watchdog, and reads `overdue` from another thread."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._slowest = 0.0
        self._modes_seen: set[bool] = set()  # training, evaluating
        self._since: float | None = None
        self._deadline = math.inf

    def __enter__(self) -> "Watchdog":
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)

    def overdue(self) -> float:
        """Returns the seconds by which progress is late, or 0."""
        return max(0.0, time.monotonic() - self._deadline)

    def begin_pass(self, model: nn.Module, _: object) -> None:
        is_first = model.training not in self._modes_seen
        self._modes_seen.add(model.training)
        patience = _FIRST_PASS_PATIENCE if is_first else 1
        self._record_duration()
        self._since = time.monotonic()
        self._deadline = self._since + max(patience * self._timeout, _SLOWDOWN * self._slowest)

    def stop(self) -> None:
        self._record_duration()
        self._since = None
        self._deadline = math.inf

    def _record_duration(self) -> None:
        if self._since is not None:
            self._slowest = max(self._slowest, time.monotonic() - self._since)


def pause_watchdog() -> None:
    """Stops the clock until the next forward pass, while this rank waits for others that are watched themselves."""
    watchdog = _current.get()
    if watchdog:
        watchdog.stop()


@contextmanager
def watched(model: nn.Module) -> Iterator[None]:
    """Tells the launcher's watchdog, if there is one, that the model should keep starting forward passes.

    The clock starts with the first pass, so an engine that computes with a copy of the model is not timed.
    """
    watchdog = _current.get()
    if watchdog is None:
        yield
        return
    try:
        with model.register_forward_pre_hook(watchdog.begin_pass):
            yield
    finally:
        watchdog.stop()
