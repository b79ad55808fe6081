"""The places in which a sweep's trials train at the same time. Each keeps its workers for the next trial if it can."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from queue import LifoQueue

from raytrain_app.config.schema.job import Job
from raytrain_app.errors import RunError
from raytrain_app.launch.interrupts import StopRequest
from raytrain_app.launch.ray.supervisor import Supervisor
from raytrain_app.launch.ray.sweep.board import Board
from raytrain_app.launch.ray.sweep.warm import WarmWorkers, can_stay_warm
from raytrain_app.launch.request import Request
from raytrain_app.planning.choices import Placement
from raytrain_app.reporting.events import Event, Notice, Report


def room_for_trials(placements: Sequence[Placement], free_gpus: int) -> int:
    """Returns how many trials can train at once, whichever they are. CPU workers use all of their node's cores."""
    if any(placement.device != "cuda" for placement in placements):
        return 1
    return max(1, free_gpus // max(placement.most or placement.workers for placement in placements))


class Slot:
    def __init__(self, board: Board, others: Sequence["Slot"]) -> None:
        self._board = board
        self._others = others
        self._warm: WarmWorkers | None = None
        self.is_training = False  # whether its trial has got its workers

    def run(self, job: Job, request: Request, report: Report, stop: StopRequest) -> bytes | None:
        """Ends as `Supervisor.run` does, except that it waits for as long as another trial has the workers it needs."""

        def watching(event: Event) -> None:
            self.is_training |= not isinstance(event, Notice)
            report(event)

        while True:
            try:
                return self._run_once(job, request, watching, stop)
            except RunError as error:
                is_held_up = any(other.is_training for other in self._others if other is not self)
                if not (is_held_up and str(error).startswith("parallel.workers: waited")):
                    raise
            finally:
                self.is_training = False

    def close(self) -> None:
        if self._warm:
            self._warm.close()
            self._warm = None

    def _run_once(self, job: Job, request: Request, report: Report, stop: StopRequest) -> bytes | None:
        stays_warm = can_stay_warm(job, request.placement)
        if stays_warm and self._warm and self._warm.can_run(request):
            self.is_training = True
            report(Notice("Using the workers of the last trial."))
        else:
            self.close()
        if stays_warm:
            self._warm = self._warm or WarmWorkers(self._board, request)
            return self._warm.run(request, report, lambda: stop.is_made)
        should_stop = threading.Event()
        with stop.forwarded_to(should_stop.set):
            return Supervisor(request, report, should_stop).run()


class Slots:
    """Lends each trial a slot. Once no trial is left to take them, idle workers are given back to the cluster."""

    def __init__(self, board: Board, size: int, trials: int) -> None:
        self.size = size
        self._slots: list[Slot] = []
        self._slots += [Slot(board, self._slots) for _ in range(size)]
        self._free: LifoQueue[Slot] = LifoQueue()
        for slot in self._slots:
            self._free.put(slot)
        self._trials_to_come = trials
        self._counting = threading.Lock()

    @contextmanager
    def lent(self) -> Iterator[Slot]:
        slot = self._free.get()
        self.expect_one_less()
        try:
            yield slot
        finally:
            try:
                if not self._trials_to_come:
                    slot.close()
            finally:
                self._free.put(slot)

    def expect_one_less(self) -> None:
        with self._counting:
            self._trials_to_come -= 1

    def close(self) -> None:
        for slot in self._slots:
            slot.close()
