"""Callbacks, which follow a run's steps, evaluations and saves from the driver, where they can't slow the workers."""

import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pkgutil import resolve_name
from typing import Any

from raytrain_app.config.schema.job import Job
from raytrain_app.errors import RunError
from raytrain_app.reporting.events import Evaluated, Event, Report, Saved, StepDone
from raytrain_app.run.folder import RunFolder

# raytrain's own callbacks, which every run has before the user's.
CALLBACKS = ["raytrain_app.reporting.trackers:Trackers"]


class Callback:
    """Subclass this, and pass an instance to `train`. A method that returns True asks the run to save and stop.

    The methods run in the calling process. Ray's workers go on meanwhile, so a few more steps may pass before the run
    stops. After a worker fails, the steps since the last checkpoint are reported again.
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

    def around_run(self, job: Job, folder: RunFolder, report: Report) -> AbstractContextManager[object]:
        """Returns a context that lasts from when the run's folder is claimed until the command ends. It is internal."""
        return nullcontext()


class Callbacks(ExitStack):
    """Passes events to every callback. If one raises, the run is saved and stopped before the error goes on."""

    def __init__(self, callbacks: Iterable[Callback], ask_to_stop: Callable[[], None]) -> None:
        super().__init__()
        self._callbacks = list(callbacks)
        self._ask_to_stop = ask_to_stop
        self._error: BaseException | None = None
        if not all(isinstance(callback, Callback) for callback in self._callbacks):
            raise TypeError("callbacks: each must be an instance of a subclass of raytrain_app.Callback.")

    def start(self, job: Job, folder: RunFolder, show: Report) -> None:
        """Begins to follow the run."""
        self._callbacks[:0] = [resolve_name(path)() for path in CALLBACKS]
        for callback in self._callbacks:
            self.enter_context(callback.around_run(job, folder, show))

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

    def report(self, show: Report, event: Event) -> None:
        """Shows an event, and then passes it on."""
        show(event)
        if self._error is not None:
            return
        for callback in self._callbacks:
            try:
                wants_to_stop = _call(callback, event)
            except (Exception, SystemExit) as error:  # Ray Tune ends a trial with SystemExit
                self._error = error
                wants_to_stop = True
            if wants_to_stop:
                self._ask_to_stop()


def _call(callback: Callback, event: Event) -> bool | None:
    if isinstance(event, StepDone):
        return callback.on_step(event.metrics["step"], dict(event.metrics))
    if isinstance(event, Evaluated):
        return callback.on_evaluation(event.step, dict(event.metrics))
    if isinstance(event, Saved):
        return callback.on_save(event.step)
    return None
