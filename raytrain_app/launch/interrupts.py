"""Ctrl-C and SIGTERM. The first asks the workers to save and stop; a second, or one before any step, ends at once."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from raytrain_app.reporting.events import Event, Report, StepDone


@contextmanager
def stopping_gently(ask_to_stop: Callable[[], None], report: Report) -> Iterator[Report]:
    """Yields `report`, through which it learns that steps have begun."""
    is_stepping = False

    def watching(event: Event) -> None:
        nonlocal is_stepping
        is_stepping |= isinstance(event, StepDone)
        report(event)

    with on_interrupt(ask_to_stop, lambda: is_stepping):
        yield watching


@contextmanager
def on_interrupt(ask_to_stop: Callable[[], None], is_stepping: Callable[[], bool]) -> Iterator[None]:
    has_asked = False

    def interrupted(*_: object) -> None:
        nonlocal has_asked
        if has_asked or not is_stepping():
            raise KeyboardInterrupt
        has_asked = True
        ask_to_stop()

    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, interrupted) for number in signals}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
