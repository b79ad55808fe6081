"""Warm workers, which train one trial after another, and so start and load their libraries only once.

To Ray Train and to the supervisor, all those trials are one task. A retry begins with the trial that was interrupted.
"""

import pickle
import platform
import threading
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import cast

import torch
import torch.distributed as dist

from raytrain_app.config.schema.job import Job
from raytrain_app.launch.ray.supervisor import Supervisor
from raytrain_app.launch.ray.sweep.board import Board
from raytrain_app.launch.request import Request
from raytrain_app.launch.submit.modules import names_users_code
from raytrain_app.parallel.mesh import on_rank_zero
from raytrain_app.planning.allocator import release_freed_memory
from raytrain_app.planning.choices import Placement
from raytrain_app.reporting.events import Event, Notice, Report, Stopped
from raytrain_app.storage.location import Location
from raytrain_app.training.worker import Host

_MOST_TASKS = 20  # each leaves a few gloo groups behind, with their threads and sockets
_SECONDS_BETWEEN_LOOKS = 0.2


def can_stay_warm(job: Job, placement: Placement) -> bool:
    """Tells whether a run leaves nothing in its workers that could change another run, or take its memory.

    NCCL's groups hold GPU memory for as long as their process lasts, and the user's own modules may keep state.
    """
    is_plain_device = placement.device == "cpu" or (placement.device == "cuda" and placement.workers == 1)
    runs_other_code = job.model.trust_remote_code or names_users_code(job)
    return is_plain_device and not placement.most and not runs_other_code and platform.system() == "Linux"


@dataclass(frozen=True)
class _Turn:
    """Says where on the board the workers find a task. None there tells them to end."""

    board: Board
    group: str
    number: int

    @property
    def key(self) -> tuple[str, int]:
        return self.group, self.number


@dataclass(frozen=True)
class _TaskEnded(Notice):
    result: bytes


class WarmWorkers:
    """The driver's side of one group of workers. They stay until `close`, or until a task fails or is stopped."""

    def __init__(self, board: Board, request: Request) -> None:
        self._turn = _Turn(board, uuid.uuid4().hex, 0)
        self._request = request
        self._report: Report = lambda _: None
        self._outcomes: SimpleQueue[bytes | BaseException | None] = SimpleQueue()
        self._stop = threading.Event()
        self._supervisor = Supervisor(request, self._on_event, self._stop)
        self._thread = threading.Thread(target=self._supervise, daemon=True)

    def can_run(self, request: Request) -> bool:
        is_alike = (request.placement, request.parallel) == (self._request.placement, self._request.parallel)
        is_waiting = self._thread.is_alive() and self._outcomes.empty() and not self._stop.is_set()
        return is_alike and is_waiting and self._turn.number < _MOST_TASKS

    def run(self, request: Request, report: Report, should_stop: Callable[[], bool]) -> bytes | None:
        """Runs the request's task, and ends as `Supervisor.run` would."""
        turn = self._turn
        self._request = request
        self._report = report
        self._aim_at(turn)
        turn.board.put(turn.key, request.task)
        if self._thread.ident is None:
            self._thread.start()
        while True:
            if should_stop():
                self._stop.set()
            with suppress(Empty):
                outcome = self._outcomes.get(timeout=_SECONDS_BETWEEN_LOOKS)
                break
        self._report = lambda _: None
        if isinstance(outcome, bytes):
            turn.board.put(turn.key, None)  # which frees the task
            return outcome
        self._thread.join()
        if outcome:
            raise outcome
        return None

    def close(self) -> None:
        if self._thread.is_alive():
            self._stop.set()
            self._turn.board.put(self._turn.key, None)
            self._thread.join()

    def _aim_at(self, turn: _Turn) -> None:
        """Makes any workers that the supervisor starts from now on begin with this turn."""
        self._turn = turn
        self._supervisor.request = replace(self._request, task=pickle.dumps((_serve, turn)))

    def _supervise(self) -> None:
        try:
            self._supervisor.run()
            self._outcomes.put(None)
        except BaseException as error:
            self._outcomes.put(error)

    def _on_event(self, event: Event) -> None:
        if isinstance(event, _TaskEnded):
            self._aim_at(replace(self._turn, number=self._turn.number + 1))
            self._outcomes.put(event.result)
        else:
            self._report(event)


class _HostOfTask:
    """Wraps the worker's host for one task, and notices if that task stops before its end."""

    def __init__(self, host: Host, is_first: bool) -> None:
        self._host = host
        self._is_first = is_first
        self._has_stopped = False

    def __getattr__(self, name: str) -> object:
        return getattr(self._host, name)

    def has_stopped(self) -> bool:
        return self._has_stopped

    def report(self, event: Event) -> None:
        self._has_stopped |= isinstance(event, Stopped)
        self._host.report(event)

    def register(self, checkpoint: Location, metrics: Mapping[str, object]) -> None:
        if self._is_first:  # Ray Train keeps its list of checkpoints in the folder of the first task's run
            self._host.register(checkpoint, dict(metrics))


def _serve(first: _Turn, host: Host) -> None:
    """Runs the tasks on the board, on every worker."""
    for number in count(first.number):
        pickled = first.board.get(replace(first, number=number).key)
        if pickled is None:
            return
        task, spec = pickle.loads(pickled)
        of_task = _HostOfTask(host, is_first=number == first.number)
        result = pickle.dumps(task(spec, cast(Host, of_task)))
        if on_rank_zero(of_task.has_stopped):
            return
        if dist.get_rank() == 0:
            host.report(_TaskEnded("", result))
        del task, spec
        _free_memory(host.device)


def _free_memory(device: torch.device) -> None:
    """Frees the last task's model, and forgets its peak of memory, since each run reports its own."""
    release_freed_memory()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
