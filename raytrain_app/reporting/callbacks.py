"""Callbacks for steps, evaluations and saves. They run on the driver, so they can't slow the workers."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from raytrain_app.config.schema.job import Job
from raytrain_app.reporting.events import Event, Report
from raytrain_app.reporting.trackers import tracking
from raytrain_app.runs.folder import RunFolder

# A callback lasts as long as the run. It may yield a function, which then gets each of the run's events.
Callback = Callable[[Job, RunFolder, Report], AbstractContextManager[Report | None]]
CALLBACKS: list[Callback] = [tracking]


class Callbacks(ExitStack):
    """Passes events to the progress display, which exists before the run does, and then to `CALLBACKS` too."""

    def __init__(self, progress: Report, *others: Report) -> None:
        super().__init__()
        self._listeners = [progress, *others]

    def start(self, job: Job, folder: RunFolder) -> None:
        for callback in CALLBACKS:
            listener = self.enter_context(callback(job, folder, self._listeners[0]))
            if listener:
                self._listeners.append(listener)

    def report(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)
