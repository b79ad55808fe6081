"""Trackers follow metrics.jsonl from the command's own process, so they outlive the workers and can't slow them.

A tracker is sent only the steps that it does not have yet. Steps that a resumed run repeats have the same results.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib.util import find_spec

from raytrain_app.config.schema.job import Job
from raytrain_app.config.secrets import without_secrets
from raytrain_app.errors import JobError, first_line
from raytrain_app.reporting.callbacks import Callback
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.reporting.stored_run import initial_evaluation, read_lines
from raytrain_app.reporting.trackers.services import TRACKERS, Tracker
from raytrain_app.runs.folder import RunFolder

_POLL_SECONDS_ON_DISK, _POLL_SECONDS_IN_OBJECT_STORAGE = 3, 15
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
    def __init__(self, name: str, job: Job, folder: RunFolder, report: Report) -> None:
        super().__init__(name=name, daemon=True)
        self._job, self._folder, self._report = job, folder, report
        self._tracker: Tracker | None = None
        self._has_warned = False
        self.is_ending = threading.Event()

    def run(self) -> None:
        usual = pause = _POLL_SECONDS_ON_DISK if self._folder.path.is_local else _POLL_SECONDS_IN_OBJECT_STORAGE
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
        folder, tracker = self._folder, self._tracker
        # If a newer command has taken the run over, the tracker is left to that command.
        is_ours = folder.attempts.is_newest() or folder.result_file.exists()
        if is_ours and tracker is None and read_lines(folder.metrics, most=1) and (stored := folder.stored()):
            job = stored[0].derived(report=self._job.report)
            tracker = self._tracker = TRACKERS[self.name](job, stored[1], folder)
            if tracker.warning:
                self._report(Notice(tracker.warning))
        if is_ours and tracker:
            lines = read_lines(folder.metrics, skip=tracker.last_step)
            if lines and not tracker.last_step and (initial := initial_evaluation(read_lines(folder.starts))):
                lines.insert(0, {"step": 0, **initial})
            if lines:
                tracker.send([(line["step"], _numbers(line)) for line in lines])
                tracker.last_step = lines[-1]["step"]
        if tracker and is_last:
            self._tracker = None
            tracker.close(folder.result_file.exists())


def _numbers(line: dict[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in line.items() if name != "step" and value is not None}
