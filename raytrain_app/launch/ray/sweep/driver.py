"""Drives a sweep: prepares every trial, and only then lets Tune start them."""

import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import ray

from raytrain_app.errors import JobError, RunError, counted, first_line
from raytrain_app.launch.connection import connected
from raytrain_app.launch.ray.compat import train_deadlines
from raytrain_app.launch.ray.local.session import Head
from raytrain_app.launch.ray.sweep.board import Board, open_board
from raytrain_app.launch.ray.sweep.logs import TrialLogs, capturing_output
from raytrain_app.launch.ray.sweep.slots import Slots, room_for_trials
from raytrain_app.launch.ray.sweep.trial import Shared, TrialRun
from raytrain_app.launch.ray.sweep.tuner import TuneFeed, run_tuner
from raytrain_app.launch.request import START_SECONDS
from raytrain_app.planning.choices import choose_placement
from raytrain_app.prepare.model import probing_each_model_once
from raytrain_app.reporting.best_score import best_score, differing_keys
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.run.leases import Lease
from raytrain_app.storage.location import Location
from raytrain_app.tools.sweep.progress import without_repeats
from raytrain_app.tools.sweep.results import why_not_comparable
from raytrain_app.tools.sweep.trials import Sweep
from raytrain_app.training.spec import RunSpec

_SECONDS_BETWEEN_LOOKS = 0.2


@dataclass(frozen=True)
class SweepDriver:
    sweep: Sweep
    fresh: bool
    log: Path  # for what Ray prints while no trial trains
    report: Report
    interrupted: threading.Event
    head: Head | None = None  # of a local Ray that has yet to start

    def run(self) -> dict[str, RunError] | None:
        """Returns the error of each trial that failed, by its name, or None if the sweep was interrupted."""
        with ExitStack() as stack:
            logs = stack.enter_context(capturing_output(self.log))
            if self.head is None:
                stack.enter_context(connected())
            trials = self._prepare(stack.enter_context(Lease(self.sweep.storage, "sweep")))
            waiting = [trial for trial in trials if not trial.has_ended]
            if len(waiting) < len(trials):
                self.report(Notice(f"{counted(len(trials) - len(waiting), 'trial')} of {len(trials)} already ended."))
            if waiting:
                self._train(trials, logs)
        if self.interrupted.is_set():
            return None
        return {trial.folder.path.name: trial.error for trial in trials if trial.error}

    def _prepare(self, lease: Lease) -> list[TrialRun]:
        """Checks every trial, and tokenises its data. `lease` keeps those tokens until the sweep ends."""
        sweep = self.sweep
        self.report(Notice(f"Checking {counted(len(sweep.trials), 'trial')}."))
        report = without_repeats(self.report)
        trials = []
        held: dict[Location, None] = {}
        with Lease(sweep.storage, "sweep") as while_preparing, probing_each_model_once():
            for job in sweep.jobs:
                try:
                    trial = TrialRun(job, self.fresh, sweep.stops_early, while_preparing, report)
                except JobError as error:
                    # The name that the user can change is the sweep's.
                    message = str(error).replace(f"name={job.name}-2", f"name={sweep.name}-2")
                    raise JobError(f"{message}\nThat is in the trial {job.name}. No trial has started.") from None
                trials.append(trial)
                held |= dict.fromkeys(trial.spec.token_files)
                if self.fresh:
                    held[trial.folder.pending] = None
                lease.hold(held)
            check_scores([trial.spec for trial in trials], sweep.stops_early, self.report)
        return trials

    def _train(self, trials: Sequence[TrialRun], logs: TrialLogs) -> None:
        waiting = [trial for trial in trials if not trial.has_ended]
        if self.head:
            self.report(Notice("Starting a local Ray instance."))
            workers = max(choose_placement(each.spec.job.parallel, 0, may_grow=True).workers for each in waiting)
            self.head.start_ray(workers * (self.sweep.concurrent or 1))
        concurrent = self._concurrent(waiting)
        if concurrent > 1:
            self.report(Notice(f"Training {concurrent} trials at a time."))
        # Each attempt would set and unset these variables, which all the threads share.
        deadlines = train_deadlines(max(job.parallel.timeout for job in self.sweep.jobs) + START_SECONDS)
        with deadlines, open_board() as board:
            slots = Slots(board, concurrent, len(waiting))
            rendezvous = self.head.scratch if self.head else None
            shared = Shared(slots, logs, rendezvous, self.report, self.interrupted, len(trials))
            for number, trial in enumerate(trials):
                trial.introduce(shared, TuneFeed(board, number))
            problem = self._follow_tune(board, trials, concurrent)
            slots.close()
        if problem:
            raise RunError(f"Ray Tune failed ({problem}). The same command continues the sweep. See {self.log}")

    def _concurrent(self, waiting: Sequence[TrialRun]) -> int:
        """Returns how many trials train at once. A cluster may grow to hold more than it has room for now."""
        is_local = self.head is not None
        placements = [trial.placement(is_local) for trial in waiting]
        resources = ray.cluster_resources() if is_local else ray.available_resources()
        room = room_for_trials(placements, int(resources.get("GPU", 0)))
        concurrent = self.sweep.concurrent or room
        if is_local and all(placement.device == "cuda" for placement in placements):
            concurrent = min(concurrent, room)
        if any(job.sampling.server for job in self.sweep.jobs):
            return 1
        return min(concurrent, len(waiting))

    def _follow_tune(self, board: Board, trials: Sequence[TrialRun], concurrent: int) -> str | None:
        """Waits for Tune and for every run, and returns what went wrong in Tune, if anything did.

        Tune runs in a thread, since in the main thread it would take over Ctrl-C.
        """
        direction = trials[0].spec.job.eval.direction if self.sweep.stops_early else None
        problems: list[str] = []

        def tune() -> None:
            try:
                run_tuner(board, trials, concurrent, direction)
            except BaseException as error:
                traceback.print_exc()
                problems.append(first_line(error))

        thread = threading.Thread(target=tune, daemon=True)
        thread.start()
        try:
            while thread.is_alive() or any(trial.is_running for trial in trials):
                if self.interrupted.is_set():
                    for trial in trials:
                        trial.interrupt()
                time.sleep(_SECONDS_BETWEEN_LOOKS)
        except KeyboardInterrupt:  # in a notebook, the threads would go on
            self.interrupted.set()
            for trial in trials:
                trial.interrupt()
            raise
        if not problems and any(trial.was_left_out for trial in trials):
            return "it did not start every trial"
        return next(iter(problems), None)


def check_scores(specs: Sequence[RunSpec], stops_early: bool, report: Report) -> None:
    """Warns if the trials' scores will measure different things. Raises if they can't decide which trials to stop."""
    jobs = [spec.job for spec in specs]
    examples = [best_score(spec.job, spec.record, [{"step": 1, f"eval_{spec.job.eval.best}": 0}]) for spec in specs]
    keys = differing_keys(list(filter(None, examples)))
    if keys and stops_early:
        raise JobError(f"--stop-early: {why_not_comparable(keys)}")
    if keys:
        report(Notice(f"Warning: {why_not_comparable(keys)}"))
    if stops_early and any((job.eval.every or job.train.steps) >= job.train.steps for job in jobs):
        raise JobError("--stop-early: it needs evaluations before each trial's last step; set eval.every=0.25.")
