"""When to save, and when to stop. Every rank has a `Checkpointer`, and they all make the same decisions."""

import math
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import asdict
from functools import partial

import torch
from pydantic import TypeAdapter

from raytrain_app.errors import RunError
from raytrain_app.parallel.mesh import all_gather_objects, on_rank_zero
from raytrain_app.reporting.events import Notice, Saved, Stopped
from raytrain_app.training.batches import BatchSource
from raytrain_app.training.checkpoints.catalog import CheckpointManifest
from raytrain_app.training.checkpoints.store import TRIES, Store
from raytrain_app.training.metrics.history import History, is_due
from raytrain_app.training.optim.step import LossScale, Updater
from raytrain_app.training.preflight import Attempt
from raytrain_app.training.worker import Worker

_SECONDS_BETWEEN_ASKING = 2


class Checkpointer:
    def __init__(self, worker: Worker, updater: Updater, batches: BatchSource, attempt: Attempt) -> None:
        self._worker = worker
        self._updater = updater
        self._batches = batches
        self._store = Store(worker, attempt)
        self._pending = attempt if attempt.folder.replaces_a_run else None  # until the old run has been replaced
        self._background = ThreadPoolExecutor(1)
        if worker.mesh.device.type == "cuda":  # each thread has its own current GPU
            self._background.submit(torch.cuda.set_device, worker.mesh.device)
        self._writing: tuple[Saved, Future[list[str]]] | None = None
        self._saved_step = 0
        self._pruned_step = 0
        self._lacks_evaluation = False  # whether the latest checkpoint was written before its step was evaluated
        self._saved_at = time.monotonic()
        self._polled_at = -math.inf

    def restore(self) -> History:
        """Loads the latest checkpoint into the model and optimizer, and returns the history up to its step."""
        checkpoint = self._updater.optimizer.restore(self._store.restore_latest, ("model", "optimizer"))
        if not checkpoint or not checkpoint.manifest:
            return History.of(self._worker.job)
        if checkpoint.manifest.loss_scale:
            self._updater.loss_scale = TypeAdapter(LossScale).validate_python(checkpoint.manifest.loss_scale)
        self._batches.restore(checkpoint.manifest.batches)
        self._saved_step = checkpoint.step
        self._replace_old_run()
        self._saved_at = time.monotonic()
        self._worker.report(Notice(f"Resuming after step {checkpoint.step}, from {checkpoint.location.name}"))
        lines = on_rank_zero(checkpoint.lines)
        history = History.resumed(self._worker.job, checkpoint.manifest.initial, lines)
        self._lacks_evaluation = history.open_line is not None
        return history

    def after_step(self, history: History) -> str | None:
        """Begins a save if one is due. If the run was asked to stop, saves it and returns the reason."""
        if self._lacks_evaluation:
            self._store.add_evaluation(history.lines[-1])
            self._lacks_evaluation = False
        settings = self._worker.job.checkpoint
        now = time.monotonic()
        flags = self._worker.mesh.gather(
            now - self._saved_at >= 60 * (settings.minutes or math.inf),
            now - self._saved_at >= self._store.deadline,
            now - self._polled_at >= _SECONDS_BETWEEN_ASKING,
            self._writing is not None and not self._writing[1].done(),
        )
        is_interval_over, is_overdue, may_poll, is_writing = flags.any(0).tolist()
        if not is_writing or is_overdue:
            self._finish_save(history)
        if history.step > self._saved_step and not history.bad_steps:
            # The step after the last checkpoint had a finite loss, so older checkpoints may be deleted.
            self._prune(history)
        if history.is_over:
            return None
        if may_poll:
            self._polled_at = now
            reasons = all_gather_objects(self._worker.host.stop_requested(), self._worker.mesh.host_group)
            reason = next(filter(None, reasons), None)
            if reason:
                self.save_and_wait(history)
                self._worker.report(Stopped(self._saved_step, reason))
                return reason
        is_wanted = history.has_just_improved or is_due(history.step, settings.every)
        can_be_saved = history.step > self._saved_step and not history.bad_steps
        if can_be_saved and (is_wanted or (is_interval_over and not is_writing)):
            self._begin(history, copy=self._worker.saves_in_background)
            if not self._worker.saves_in_background:
                self._finish_save(history)
                self._saved_at = time.monotonic()  # or a save that outlasts the interval would follow every step
        return None

    def save_and_wait(self, history: History) -> None:
        """Saves the current step and waits. If that step was not finite, only finishes any save in progress."""
        self._finish_save(history)
        if history.bad_steps or history.has_diverged:
            return
        if self._saved_step != history.step:
            self._begin(history, copy=False)
            self._finish_save(history)
        self._prune(history)
        self._background.submit(int).result(self._store.deadline)  # waits for the pruning, which is queued first

    def save_unevaluated(self, history: History) -> None:
        """Saves the step that awaits its evaluation, and waits. `after_step` adds the scores to that checkpoint."""
        if not self._lacks_evaluation:
            trained = history.with_open_line()
            self._begin(trained, copy=False)
            self._finish_save(trained)
            self._lacks_evaluation = True

    def restore_best(self, history: History) -> int:
        """Loads the best checkpoint's weights into the model, and returns its step."""
        best_first = history.best_first()
        if not best_first or best_first[0] == history.step:
            return history.step
        checkpoint = self._updater.optimizer.restore(partial(self._store.restore_best, best_first), ["model"])
        step = checkpoint.step if checkpoint else history.step
        best = best_first[0]
        lost = f"Warning: step {best} was the best, but its checkpoint is gone. " if step != best else ""
        self._worker.report(Notice(f"{lost}Exporting step {step}."))
        return step

    def _begin(self, history: History, copy: bool) -> None:
        """Starts a save in the background. Training waits only for the previous save, and for a copy of the state."""
        self._finish_save(history)
        self._prune(history)
        state = self._updater.optimizer.state(copy or self._worker.mesh.device.type == "cuda")
        future = self._background.submit(self._store.write, state, self._manifest(history), list(history.lines))
        self._writing = Saved(history.step), future
        self._saved_at = time.monotonic()

    def _finish_save(self, history: History) -> None:
        if self._writing is None:
            return
        saved, future = self._writing
        self._writing = None
        location = self._store.new(saved.step).location
        deadline = self._store.deadline
        has_ended = wait([future], max(0, self._saved_at + deadline - time.monotonic())).done
        causes = future.result() if has_ended else []
        if not has_ended or len(causes) == TRIES:
            what = f"failed {TRIES} times in a row ({causes[-1]})" if causes else f"has not ended in {deadline:g} s"
            kept = f"continue after step {self._saved_step}" if self._saved_step else "start again"
            raise RunError(
                f"storage: saving to {location.parent} {what}. "
                f"Free some space or restore access, then run the same command to {kept}."
            )
        for cause in causes:
            self._worker.report(Notice(f"Warning: saving step {saved.step} failed ({cause}), and was tried again."))
        self._saved_step = saved.step
        self._replace_old_run()
        self._worker.host.register(location, history.lines[saved.step - 1])
        self._worker.report(saved)

    def _replace_old_run(self) -> None:
        if self._pending:
            self._pending.replace_old_run(self._worker.job)
            self._pending = None

    def _prune(self, history: History) -> None:
        if self._worker.is_rank_zero and self._pruned_step != self._saved_step:
            self._pruned_step = self._saved_step
            self._background.submit(self._store.prune, history.best_first())

    def _manifest(self, history: History) -> CheckpointManifest:
        spec = self._worker.spec
        scale = self._updater.loss_scale
        base = spec.source.files
        return CheckpointManifest(
            run=spec.record.id,
            step=history.step,
            workers=self._worker.mesh.workers,
            versions=spec.record.versions,
            base={"location": base.location, "revision": base.revision, "fingerprint": base.fingerprint},
            stop_ids=list(spec.stop_ids),
            initial=history.initial,
            loss_scale=asdict(scale) if scale else None,
            files={},
            batches=self._batches.state(),
        )
