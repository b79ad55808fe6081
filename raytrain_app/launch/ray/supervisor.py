"""The retry loop, which runs attempts until the task returns, the job proves wrong, or the retries are used up."""

import threading
from dataclasses import dataclass

from raytrain_app.errors import RaytrainError
from raytrain_app.launch.failures import diagnose, giving_up
from raytrain_app.launch.ray.capacity import Capacity
from raytrain_app.launch.ray.trainer import TrainerRun
from raytrain_app.launch.ray.worker import TaskResult
from raytrain_app.launch.request import Request
from raytrain_app.reporting.events import GROWING, INTERRUPTED, Notice, Report, Saved, StepDone, Stopped
from raytrain_app.reporting.streams import open_log


@dataclass
class Supervisor:
    request: Request
    report: Report
    stop: threading.Event
    failures: int = 0  # since the last checkpoint

    def run(self) -> bytes | None:
        """Returns rank 0's pickled result, or None if `stop` was set first."""
        while not self.stop.is_set():
            with Capacity(self.request.placement) as capacity:
                workers = capacity.wait(self.request.parallel.wait, self.stop.is_set, self.report)
                returned = self._attempt(workers, capacity) if workers else None
                if returned:
                    return returned.value
        return None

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
                if self.stop.is_set() and stop_reason != INTERRUPTED:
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
