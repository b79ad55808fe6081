"""The retry loop, which runs attempts until the task returns, the job proves wrong, or the retries are used up."""

import threading
import time
from dataclasses import dataclass

from raytrain_app.errors import RaytrainError
from raytrain_app.launch.failures import diagnose, giving_up
from raytrain_app.launch.ray.capacity import Capacity
from raytrain_app.launch.ray.compat import is_this_node_draining
from raytrain_app.launch.ray.trainer import TrainerRun
from raytrain_app.launch.ray.worker import TaskResult
from raytrain_app.launch.request import Request
from raytrain_app.reporting.events import GROWING, INTERRUPTED, Notice, Report, Saved, StepDone, Stopped
from raytrain_app.reporting.streams import open_log

_SECONDS_BETWEEN_LOOKS = 1


@dataclass
class Supervisor:
    request: Request
    report: Report
    stop: threading.Event
    failures: int = 0  # since the last checkpoint
    _looked_at: float = 0

    def run(self) -> bytes | None:
        """Returns rank 0's pickled result, or None if `stop` was set first."""
        while not self._must_stop():
            with Capacity(self.request.placement) as capacity:
                workers = capacity.wait(self.request.parallel.wait, self._must_stop, self.report)
                returned = self._attempt(workers, capacity) if workers else None
                if returned:
                    return returned.value
        return None

    def _must_stop(self) -> bool:
        """Tells whether `stop` is set. Sets it if the supervisor's own node, usually the head, is about to go."""
        is_local = self.request.rendezvous is not None
        if not is_local and not self.stop.is_set() and time.monotonic() - self._looked_at > _SECONDS_BETWEEN_LOOKS:
            self._looked_at = time.monotonic()
            if is_this_node_draining():
                self.report(Notice("The node that runs this command is being drained."))
                self.stop.set()
        return self.stop.is_set()

    def _attempt(self, workers: int, capacity: Capacity) -> TaskResult | None:
        """Returns rank 0's result, or None if the attempt stopped or may be retried."""
        returned = None
        stop_reason = None
        is_stepping = False
        has_stopped = False
        with TrainerRun(self.request, workers, capacity.per_worker) as trainer:
            while True:
                messages = trainer.receive(stop_reason)
                if messages is None:
                    break
                for message in messages:
                    is_stepping |= isinstance(message, StepDone)
                    has_stopped |= isinstance(message, Stopped)
                    if isinstance(message, Saved):
                        self.failures = 0
                    if isinstance(message, TaskResult):
                        returned = message
                    else:
                        self.report(message)
                if self._must_stop() and stop_reason != INTERRUPTED:
                    if not is_stepping:  # there is nothing new to save
                        return None
                    stop_reason = INTERRUPTED
                    self.report(Notice("Saving after this step, then stopping. Interrupt again to stop at once."))
                elif is_stepping and not stop_reason and capacity.can_grow(workers):
                    stop_reason = GROWING
        if has_stopped:
            return None
        if trainer.error is None:
            return returned
        self._count_failure(trainer.error, workers)
        return None

    def _count_failure(self, error: BaseException, workers: int) -> None:
        """Announces the retry. Raises instead if the job is at fault, or if the retries are used up."""
        with open_log(self.request.log) as log:
            print(error, file=log)
        diagnosis = diagnose(error, workers, self.request)
        if isinstance(diagnosis, RaytrainError):
            raise diagnosis
        self.failures += 1
        if self.failures > self.request.parallel.retries:
            raise giving_up(diagnosis, self.request)
        self.report(Notice(f"{diagnosis.cause}. Retry {self.failures} of {self.request.parallel.retries}."))
