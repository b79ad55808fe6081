"""One trial of a sweep: an ordinary `raytrain train`, prepared with all the others and then run in a thread."""

import pickle
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import ray

from raytrain_app.config.schema.job import Job
from raytrain_app.config.secrets import without_secrets
from raytrain_app.errors import FinalRunError, RaytrainError, RunError, first_line
from raytrain_app.launch.acceptance import wanted_layout
from raytrain_app.launch.commands.context import CommandContext
from raytrain_app.launch.commands.train import TrainCommand
from raytrain_app.launch.interrupts import StoppedOnRequest, StopRequest
from raytrain_app.launch.parallel_map import parallel_map
from raytrain_app.launch.ray.sweep.logs import TrialLogs
from raytrain_app.launch.ray.sweep.slots import Slot, Slots
from raytrain_app.launch.ray.sweep.tuner import TuneFeed
from raytrain_app.launch.request import Request
from raytrain_app.launch.resource_errors import ResourceErrors
from raytrain_app.planning.choices import Placement, choose_placement
from raytrain_app.reporting.callbacks import Callback, Callbacks
from raytrain_app.reporting.events import INTERRUPTED, Event, Notice, Report, Stopped
from raytrain_app.run.folder import RunFolder
from raytrain_app.run.leases import Lease
from raytrain_app.storage.location import storage_errors
from raytrain_app.tools.sweep import history
from raytrain_app.tools.sweep.progress import TrialBegins, as_labelled_lines
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Host

T = TypeVar("T")


@dataclass(frozen=True)
class Shared:
    """What all the trials of a sweep use, once Ray is there."""

    slots: Slots
    logs: TrialLogs
    rendezvous: Path | None  # of a local Ray
    report: Report
    interrupted: threading.Event
    trials: int


class _FellBehind(KeyboardInterrupt):
    """The run saved and stopped because Tune said so."""


class _Scores(Callback):
    """Passes a run's evaluations on."""

    def __init__(self, listener: Callable[[int, dict[str, float]], None]) -> None:
        self._listener = listener

    def on_evaluation(self, step: int, metrics: dict[str, float]) -> None:
        self._listener(step, metrics)


class TrialRun:
    """Prepares a trial, and later trains it when Tune says so. It is also the launcher of the trial's command."""

    parallel_map = staticmethod(parallel_map)
    _shared: Shared
    _feed: TuneFeed
    _slot: Slot

    def __init__(self, job: Job, fresh: bool, stops_early: bool, lease: Lease, report: Report) -> None:
        """Raises `JobError` if the job can't be trained, and changes nothing in its run's folder."""
        self.folder = RunFolder.of(job)
        self.error: RunError | None = None
        self._report = report
        self._stop = StopRequest()
        self._is_behind = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._callbacks = Callbacks([_Scores(self._on_evaluation)], self._stop.make)
        self._resource_errors = ResourceErrors()
        context = CommandContext(self.folder.path.parent, self._show, self._resource_errors, self, lease, self._stop)
        self._command = TrainCommand(context, job, self.folder, fresh, self._callbacks, ())
        with self._resource_errors:
            self.spec = self._command.prepare()
        self._earlier_scores: list[tuple[int, float]] = []
        self.has_ended = False  # in an earlier command
        if not fresh:
            with storage_errors(self.folder.path):
                self._earlier_scores = list(history.scores_so_far(self.folder, self.spec.job.eval.best))
                self.has_ended = bool(
                    self.folder.result()
                    or history.has_diverged(self.folder)
                    or (stops_early and history.has_fallen_behind(self.folder))
                )

    def placement(self, is_local: bool) -> Placement:
        gpus = int(ray.cluster_resources().get("GPU", 0))
        return choose_placement(wanted_layout(self.spec), gpus, may_grow=not is_local)

    # Tune calls these three, in this order. It leaves out `start` if the run's earlier scores are reason to stop.

    def introduce(self, shared: Shared, feed: TuneFeed) -> None:
        """Tells Tune the scores that the run already has, and then whether it has more to train."""
        self._shared = shared
        self._feed = feed
        for step, score in self._earlier_scores:
            feed.score(step, self.spec.job.train.steps, score)
        if self.has_ended:
            feed.end()
        else:
            feed.ask_to_start()

    def start(self) -> None:
        self._thread.start()

    def fall_behind(self) -> None:
        self._is_behind = True
        if self._thread.ident is not None:
            self._stop.make()
        elif not self.has_ended:
            self.has_ended = True
            self._shared.slots.expect_one_less()
            history.record_falling_behind(self.folder, self.spec.job.train.steps)

    def interrupt(self) -> None:
        self._stop.make()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    @property
    def was_left_out(self) -> bool:
        return not self.has_ended and self._thread.ident is None

    def once(self, function: Callable[[], T]) -> T:
        return function()

    def run(self, task: Callable[[RunSpec, Host], T], spec: RunSpec, report: Report) -> T:
        def rewording(event: Event) -> None:
            if self._is_behind and isinstance(event, Stopped) and event.reason == INTERRUPTED:
                event = Notice(f"The run is saved up to step {event.saved_step} and stopped: {history.FELL_BEHIND}.")
            report(event)

        rendezvous = self._shared.rendezvous
        placement = self.placement(is_local=rendezvous is not None)
        with self._shared.logs.also_to(spec.folder) as log:
            request = Request(
                pickle.dumps((task, spec)), placement, wanted_layout(spec), spec.folder.path, log, rendezvous
            )
            returned = self._slot.run(spec.job, request, rewording, self._stop)
        if returned is not None:
            executed = spec.folder.stored()
            if executed and executed[0].train.compile:  # torch limits how often a process may compile the same code
                self._slot.close()
            return pickle.loads(returned)
        if self._is_behind:
            raise _FellBehind
        raise StoppedOnRequest if self._stop.is_made and not self._shared.interrupted.is_set() else KeyboardInterrupt

    def _show(self, event: Event) -> None:
        self._report(event)

    def _on_evaluation(self, step: int, metrics: dict[str, float]) -> None:
        job = self.spec.job
        self._feed.score(step, job.train.steps, metrics.get(f"eval_{job.eval.best}"))

    def _run(self) -> None:
        shared = self._shared
        number = self._feed.number + 1
        try:
            with shared.slots.lent() as self._slot:
                if shared.interrupted.is_set():
                    return
                shared.report(TrialBegins(f"Trial {number} of {shared.trials}: {self.folder.path.name}"))
                is_alone = shared.slots.size == 1
                self._report = shared.report if is_alone else as_labelled_lines(f"[{number}]", shared.report)
                self._train()
        finally:
            self._feed.end()

    def _train(self) -> None:
        """Trains the run. Its failure is its own, and its interruption is the whole sweep's."""
        try:
            with self._resource_errors:
                self._command.run(self.spec)
            self._callbacks.raise_any_error()
        except _FellBehind:
            history.record_falling_behind(self.folder, self.spec.job.train.steps)
        except KeyboardInterrupt:
            self._shared.interrupted.set()
        except RaytrainError as error:
            self.error = (FinalRunError if error.is_final else RunError)(without_secrets(str(error)))
        except Exception as error:
            traceback.print_exc()
            self.error = RunError(without_secrets(f"{type(error).__name__}: {first_line(error)}"))
        if self.error:
            self._report(Notice(str(self.error)))
