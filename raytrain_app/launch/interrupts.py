"""Handlers for Ctrl-C, SIGTERM and SIGHUP. The first signal saves and stops, or aborts if no step has been made.

A second Ctrl-C or SIGTERM also aborts. SIGHUP is not counted, since a terminal that closes sends several.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from raytrain_app.reporting.events import Event, Report, StepDone

# A KeyboardInterrupt is lost if it is raised in a destructor, or under a library's bare `except`, as in an import.
_was_interrupted = threading.Event()


class StoppedOnRequest(KeyboardInterrupt):
    """The run saved and stopped because of a `StopRequest`. Unlike an interruption, this is no cause for a retry."""


class StopRequest:
    """Lets `raytrain stop` or a callback, on any thread, ask whichever launcher is running to save and stop."""

    def __init__(self) -> None:
        self.is_made = False
        self._listener: Callable[[], None] = lambda: None

    def make(self) -> None:
        was_made = self.is_made
        self.is_made = True
        if not was_made:
            with suppress(OSError):  # the workers have just ended
                self._listener()

    @contextmanager
    def forwarded_to(self, listener: Callable[[], None]) -> Iterator[None]:
        """Calls `listener` when the request is made, or at once if it has been made already."""
        self._listener = listener
        if self.is_made:
            listener()
        yield


def _stop_signals() -> list[signal.Signals]:
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    signals = [signal.SIGINT, signal.SIGTERM]
    if not is_under_nohup:
        signals.append(signal.SIGHUP)
    return signals


def treat_signals_as_ctrl_c() -> None:
    """Makes SIGTERM and SIGHUP raise KeyboardInterrupt, so that the command cleans up after them too."""

    def interrupted(*_: object) -> None:
        _was_interrupted.set()
        raise KeyboardInterrupt

    for number in _stop_signals():
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupted)


@contextmanager
def graceful_stop(ask_to_stop: Callable[[], None], report: Report) -> Iterator[Report]:
    """Handles signals as `on_interrupt` does. Yields a wrapper of `report` that notices when the first step is done."""
    is_stepping = False

    def watching(event: Event) -> None:
        nonlocal is_stepping
        is_stepping |= isinstance(event, StepDone)
        report(event)

    with on_interrupt(ask_to_stop, lambda: is_stepping):
        yield watching


@contextmanager
def on_interrupt(ask_to_stop: Callable[[], None], is_stepping: Callable[[], bool]) -> Iterator[None]:
    """Calls `ask_to_stop` at the first signal. Raises KeyboardInterrupt at the second, or before the first step."""
    received: list[int] = []

    def interrupted(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:
            ask_to_stop()  # also before any step, in case the exception below is lost
        is_repeated = len(received) - received.count(signal.SIGHUP) > 1
        if is_repeated or not is_stepping():
            raise KeyboardInterrupt

    signals = _stop_signals() if threading.current_thread() is threading.main_thread() else []
    previous_handlers = {number: signal.signal(number, interrupted) for number in signals}
    try:
        if _was_interrupted.is_set():
            raise KeyboardInterrupt
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
