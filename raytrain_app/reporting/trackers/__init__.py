"""Trackers follow metrics.jsonl from the command's own process, so they outlive the workers and can't slow them.

A tracker is sent only the steps that it does not have yet. Steps that a resumed run repeats have the same results.
"""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib.util import find_spec

from raytrain_app.config.schema.job import Job
from raytrain_app.config.secrets import without_secrets
from raytrain_app.errors import JobError, first_line
from raytrain_app.reporting.callbacks import Callback
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.reporting.stored_run import initial_evaluation, read_lines
from raytrain_app.reporting.trackers.services import TRACKERS, Tracker
from raytrain_app.run.folder import RunFolder

_POLL_SECONDS_ON_DISK = 3
_POLL_SECONDS_IN_OBJECT_STORAGE = 15
_SECONDS_BEFORE_RETRY = 60
SECONDS_TO_FINISH = 60


def require_trackers(names: Sequence[str]) -> None:
    for name in names:
        if find_spec(name) is None:
            raise JobError(f"report.trackers: {name} is not installed; pip install 'raytrain[{name}]'.")


class Trackers(Callback):
    def around_run(self, job: Job, folder: RunFolder, report: Report) -> AbstractContextManager[None]:
        return tracking(job, folder, report)


@contextmanager
def tracking(job: Job, folder: RunFolder, report: Report) -> Iterator[None]:
    followers = [_Follower(name, job, folder, report) for name in dict.fromkeys(job.report.trackers)]
    for follower in followers:
        follower.start()
    try:
        yield
    finally:
        deadline = time.monotonic() + SECONDS_TO_FINISH
        for follower in followers:
            follower.is_ending.set()
        for follower in followers:
            follower.join(max(0, deadline - time.monotonic()))
            if follower.is_alive():
                follower.warn(f"no answer in {SECONDS_TO_FINISH} s")


class _Follower(threading.Thread):
    """Sends the new lines of metrics.jsonl to one tracker, every few seconds."""

    def __init__(self, name: str, job: Job, folder: RunFolder, report: Report) -> None:
        super().__init__(name=name, daemon=True)
        self._job = job
        self._folder = folder
        self._report = report
        self._tracker: Tracker | None = None
        self._has_warned = False
        self.is_ending = threading.Event()

    def run(self) -> None:
        usual = _POLL_SECONDS_ON_DISK if self._folder.path.is_local else _POLL_SECONDS_IN_OBJECT_STORAGE
        pause = usual
        is_last = False
        while not is_last:
            is_last = self.is_ending.wait(pause)
            try:
                self._send_new_steps(is_last)
                pause = usual
            except Exception as error:  # nothing that a tracker does may end training
                self.warn(first_line(error))
                if self._tracker:
                    with suppress(Exception):
                        self._tracker.close(False)
                self._tracker = None
                pause = _SECONDS_BEFORE_RETRY

    def warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            then = "Training is not affected. What it misses is sent later, or by the same command when run again."
            self._report(Notice(f"Warning: the {self.name} tracker failed ({without_secrets(cause)}). {then}"))

    def _send_new_steps(self, is_last: bool) -> None:
        folder = self._folder
        # If a newer command has taken the run over, the tracker is left to that command.
        is_ours = folder.attempts.is_newest() or folder.result_file.exists()
        if is_ours and self._tracker is None:
            self._open_tracker()
        tracker = self._tracker
        if tracker is None:
            return
        if is_ours:
            lines = read_lines(folder.metrics, skip=tracker.last_step)
            if lines and not tracker.last_step:
                initial = initial_evaluation(read_lines(folder.starts))
                if initial:
                    lines.insert(0, {"step": 0, **initial})
            if lines:
                tracker.send([(line["step"], _numbers(line)) for line in lines])
                tracker.last_step = lines[-1]["step"]
        if is_last:
            self._tracker = None
            tracker.close(folder.result_file.exists())

    def _open_tracker(self) -> None:
        """Opens the tracker, unless the run has yet to make a step."""
        if not read_lines(self._folder.metrics, most=1):
            return
        stored = self._folder.stored()
        if not stored:
            return
        job, record = stored
        self._tracker = TRACKERS[self.name](job.derived(report=self._job.report), record, self._folder)
        if self._tracker.warning:
            self._report(Notice(self._tracker.warning))


def _numbers(line: Mapping[str, object]) -> dict[str, float]:
    return {name: value for name, value in line.items() if name != "step" and isinstance(value, int | float)}
