"""Callbacks that the user writes."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

from raytrain_app.errors import RunError
from raytrain_app.reporting.events import Evaluated, Event, Saved, StepDone


class Callback:
    """Subclass this, and pass an instance to `train`. A method that returns True asks the run to save and stop.

    The methods run in the calling process while the workers go on, so they don't slow training, and a few more steps
    may pass before the run stops. After a worker fails, the steps since the last checkpoint are reported again.
    """

    def on_step(self, step: int, metrics: dict[str, Any]) -> bool | None:
        """Follows each step. `metrics` is the step's line of metrics.jsonl."""
        return None

    def on_evaluation(self, step: int, metrics: dict[str, float]) -> bool | None:
        """Follows each evaluation. The one before training has step 0."""
        return None

    def on_save(self, step: int) -> bool | None:
        """Follows each checkpoint, once it is complete."""
        return None


class OwnCallbacks:
    """Passes events to the user's callbacks. If one raises, the run is saved and stopped before the error goes on."""

    def __init__(self, callbacks: Iterable[Callback], ask_to_stop: Callable[[], None]) -> None:
        self._callbacks, self._ask_to_stop = list(callbacks), ask_to_stop
        self._error: BaseException | None = None
        if not all(isinstance(callback, Callback) for callback in self._callbacks):
            raise TypeError("callbacks: each must be an instance of a subclass of raytrain_app.Callback.")

    def report(self, event: Event) -> None:
        for callback in self._callbacks if self._error is None else ():
            try:
                wants_to_stop = _called(callback, event)
            except (Exception, SystemExit) as error:  # Ray Tune ends a trial with SystemExit
                self._error, wants_to_stop = error, True
            if wants_to_stop:
                self._ask_to_stop()

    def raise_any_error(self) -> None:
        """Raises what a callback raised, except an exit that would end the program as if the run had succeeded."""
        ends_the_program = threading.current_thread() is threading.main_thread()  # a Tune trial has its own thread
        if isinstance(self._error, SystemExit) and not self._error.code and ends_the_program:
            raise RunError(
                f"callbacks: a callback called sys.exit({self._error.code!r}); to stop a run, return True. "
                "The run is saved, and calling train again continues it."
            ) from self._error
        if self._error:
            raise self._error


def _called(callback: Callback, event: Event) -> bool | None:
    if isinstance(event, StepDone):
        return callback.on_step(event.metrics["step"], dict(event.metrics))
    if isinstance(event, Evaluated):
        return callback.on_evaluation(event.step, dict(event.metrics))
    return callback.on_save(event.step) if isinstance(event, Saved) else None
