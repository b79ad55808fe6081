"""Training: the driver prepares and claims the run, the workers train, and the driver uploads the export."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from raytrain_app.backends import tasks
from raytrain_app.config.schema.job import Job, exported_folders
from raytrain_app.errors import RunError
from raytrain_app.launch.acceptance import check_launchable
from raytrain_app.launch.commands.context import CommandContext, token_cache
from raytrain_app.launch.interrupts import StoppedOnRequest
from raytrain_app.launch.pod import endings
from raytrain_app.prepare.run import prepare_run
from raytrain_app.reporting.callbacks import Callbacks
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.reporting.heartbeat import Heartbeat
from raytrain_app.reporting.run_state import RunState
from raytrain_app.run import attempts
from raytrain_app.run.folder import Result, RunFolder
from raytrain_app.training.evaluation.own_metrics import Metric
from raytrain_app.training.export.hub import upload as hub
from raytrain_app.training.spec import RunSpec


class TrainCommand:
    """Takes a job's run from wherever it stands to its result."""

    def __init__(
        self,
        context: CommandContext,
        job: Job,
        folder: RunFolder,
        fresh: bool,
        callbacks: Callbacks,
        metrics: Sequence[Metric],
    ) -> None:
        self._context = context
        self._job = job
        self._folder = folder
        self._fresh = fresh
        self._callbacks = callbacks
        self._metrics = metrics
        self._heartbeat = Heartbeat(folder, context.show, context.stop.make)
        self._show = self._heartbeat.show

    def run(self, prepared: RunSpec | None = None) -> Result:
        """Trains the run. `prepared` is what `prepare` returned, if the caller has called that already."""
        launcher = self._context.launcher
        with ExitStack() as claim, self._callbacks:
            spec = launcher.once(lambda: self._claim(prepared or self.prepare(), claim))
            if spec:
                report: Report = partial(self._callbacks.report, self._show)
                report = self._context.resource_errors.watching(spec, report)
                try:
                    launcher.run(tasks.run_training, spec, report)
                except StoppedOnRequest:
                    result = launcher.once(self._result_after_stop)
                    if result.state == "stopped":
                        endings.record(endings.Ending.STOPPED)
                    return result
            return launcher.once(self._finish)

    def prepare(self) -> RunSpec:
        """Returns the run's spec, after every check that must pass before the run's folder changes."""
        context = self._context
        folder = self._folder
        fresh = self._fresh
        pending = [folder.pending] if fresh else []
        starting = folder.path / attempts.FOLDER  # by which `logs --follow` knows to wait for this command
        context.lease.hold([token_cache(context.storage), starting, *pending])
        parallel_map = context.launcher.parallel_map
        spec = prepare_run(self._job, folder, self._show, parallel_map, fresh=fresh, metrics=self._metrics)
        context.lease.hold([*spec.token_files, starting, *pending])
        if folder.needs_training(spec.job, spec.record, fresh):
            check_launchable(spec, self._show, replaces_a_run=fresh and bool(folder.path.listing()))
        hub.check_access(self._job)
        return spec

    def _claim(self, spec: RunSpec, claim: ExitStack) -> RunSpec | None:
        """Claims the run's folder until `claim` closes. Returns the spec, or None if the run has already finished."""
        folder = self._folder
        show = self._show
        claim.enter_context(folder.claim(spec.job, spec.record, self._fresh))
        if folder.restore_job_file():
            show(Notice(f"{folder.job_file} was missing or cut short, and is restored from its spare copy."))
        self._callbacks.start(self._job, folder, show)
        if folder.result():
            missing = folder.missing_exports(spec.job)
            if missing:
                raise folder.export_is_gone(missing[0])
            show(Notice(f"The run in {folder.path} has already finished."))
            return None
        if folder.is_pending:
            show(Notice("Starting afresh. The old run stays until this one has a checkpoint."))
        if self._fresh:
            show(Notice("If this run is cut short after its first checkpoint, continue it without --fresh."))
        claim.enter_context(self._heartbeat.beating(spec.job.train.steps))
        return spec

    def _finish(self) -> Result:
        folder = self._folder
        result = folder.result()
        if result is None:
            raise RunError(f"The workers finished, but {folder.result_file} is missing; run the command again.")
        exports = [folder.path / name for name in exported_folders(self._job)]
        hub.upload(self._job.export, exports, self._show)
        return result

    def _result_after_stop(self) -> Result:
        """Returns how far the run got. It may have finished before the request to stop reached it."""
        result = self._folder.result()
        if result:
            return result
        reached = RunState.read(self._folder.path)
        metrics = {"steps": reached.step, "loss": reached.loss}
        if self._job.online:
            metrics["reward"] = reached.reward
        return Result(str(self._folder.path), None, None, metrics, "stopped")
