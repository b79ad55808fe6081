"""The public functions. Training and evaluation prepare the run once on the driver, then compute on the workers.

Heavy libraries are imported late, so that a mistake in the job is reported at once.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from datetime import date
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytrain_app.config.loading import JobSource, Overrides, as_list, key_of, load_job
from raytrain_app.config.schema.job import Job, exported_folders
from raytrain_app.config.secrets import refuse_secrets
from raytrain_app.config.working_folder import refuse_what_ends_with_the_job
from raytrain_app.data import in_memory
from raytrain_app.data.formats.forms import forms_by_source
from raytrain_app.data.in_memory import Rows
from raytrain_app.data.readers import check_first_rows
from raytrain_app.errors import JobError, RunError
from raytrain_app.launch.interrupts import StoppedOnRequest, StopRequest
from raytrain_app.launch.ray.local.session import LocalRay
from raytrain_app.planning.plan import Plan
from raytrain_app.reporting.callbacks import Callback, Callbacks
from raytrain_app.reporting.events import Notice
from raytrain_app.reporting.heartbeat import Heartbeat
from raytrain_app.reporting.progress import ProgressView
from raytrain_app.reporting.run_state import RunState
from raytrain_app.runs.folder import Result, RunFolder
from raytrain_app.runs.leases import Lease
from raytrain_app.storage.location import Location
from raytrain_app.training.evaluation.own_metrics import Metric

if TYPE_CHECKING:
    from raytrain_app.training.evaluation.evaluator import Evaluation


def train(
    job: JobSource,
    overrides: Overrides = (),
    *,
    fresh: bool = False,
    data: Rows | None = None,
    eval_data: Rows | None = None,
    callbacks: Iterable[Callback] = (),
    metrics: Sequence[Metric] = (),
) -> Result:
    """Trains a job (a `Job`, a path or a dict), showing progress on stderr.

    `data` and `eval_data` are a `datasets.Dataset` or a list of rows, and take the place of the job's `data.train` and
    `data.eval`. `metrics` are computed at each evaluation, beside the job's own.

    An unfinished run continues, and a finished one is returned, unless `fresh` replaces it. A run that `raytrain stop`
    or a callback stops is returned with the state `stopped`. Raises `JobError` if the job or its data is wrong, and
    `RunError` if the run fails.
    """
    job = _with_rows(job, overrides, {"data.train": data, "data.eval": eval_data})
    refuse_what_ends_with_the_job(job)
    _check_sources(job)
    stop = StopRequest()
    following = Callbacks(callbacks, stop.make)
    with LocalRay(job) as local_ray:
        result = _train(job, fresh, local_ray, stop, following, metrics)
    following.raise_any_error()
    return result


def _train(
    job: Job, fresh: bool, local_ray: LocalRay, stop: StopRequest, callbacks: Callbacks, metrics: Sequence[Metric]
) -> Result:
    from raytrain_app.backends.tasks import run_training
    from raytrain_app.data.cache.files import FOLDER as TOKENS
    from raytrain_app.launch.acceptance import check_launchable
    from raytrain_app.launch.launchers import launcher_for
    from raytrain_app.launch.resource_errors import ResourceErrors
    from raytrain_app.prepare.run import prepare_run
    from raytrain_app.training.export.hub import upload as hub
    from raytrain_app.training.spec import RunSpec

    folder, view = RunFolder.of(job), ProgressView()
    heartbeat = Heartbeat(folder, view.show, stop.make)
    show = heartbeat.show
    with (
        view,
        ResourceErrors() as resource_errors,
        launcher_for(job.parallel, local_ray, stop) as launcher,
        Lease(folder.path.parent, "train") as lease,
        ExitStack() as claim,
        callbacks,
    ):

        def prepare() -> RunSpec | None:
            pending = [folder.pending] if fresh else []
            lease.hold([folder.path.parent / TOKENS, *pending])  # until it is known which tokens are this run's
            spec = prepare_run(job, folder, show, launcher.parallel_map, fresh=fresh, metrics=metrics)
            lease.hold([*spec.token_files, *pending])
            if folder.needs_training(spec.job, spec.record, fresh):
                check_launchable(spec, show, replaces_a_run=fresh and bool(folder.path.listing()))
            hub.check_access(job)
            claim.enter_context(folder.claim(spec.job, spec.record, fresh))
            if folder.restore_job_file():
                show(Notice(f"{folder.job_file} was missing or cut short, and is restored from its spare copy."))
            callbacks.start(job, folder, show)
            if folder.result():
                if missing := folder.missing_exports(spec.job):
                    raise folder.export_is_gone(missing[0])
                show(Notice(f"The run in {folder.path} has already finished."))
                return None
            if folder.is_pending:
                show(Notice("Starting afresh. The old run stays until this one has a checkpoint."))
            if fresh:
                show(Notice("If this run is cut short after its first checkpoint, continue it without --fresh."))
            claim.enter_context(heartbeat.beating(spec.job.train.steps))
            return spec

        def finish() -> Result:
            if (result := folder.result()) is None:
                raise RunError(f"The workers finished, but {folder.result_file} is missing; run the command again.")
            hub.upload(job.export, [folder.path / name for name in exported_folders(job)], show)
            return result

        if spec := launcher.once(prepare):
            try:
                launcher.run(run_training, spec, resource_errors.watching(spec, partial(callbacks.report, show)))
            except StoppedOnRequest:
                return launcher.once(lambda: folder.result() or _stopped(folder))
        return launcher.once(finish)


def _stopped(folder: RunFolder) -> Result:
    reached = RunState.read(folder.path)
    return Result(str(folder.path), None, None, {"steps": reached.step, "loss": reached.loss}, "stopped")


def _with_rows(job: JobSource, overrides: Overrides, given: Mapping[str, Rows | None]) -> Job:
    """Loads the job, with each key of `given` naming a file of those rows."""
    rows = {key: value for key, value in given.items() if value is not None}
    loaded = load_job(job, [*as_list(overrides), *as_list(dict.fromkeys(rows, "rows"))])
    files = {key: in_memory.saved(key, value, Location.of(loaded.storage)) for key, value in rows.items()}
    return load_job(loaded, files) if files else loaded


def predict(
    run: str | os.PathLike[str] | Result,
    rows: str | os.PathLike[str] | Rows,
    output: str | os.PathLike[str],
    overrides: Overrides = (),
) -> int:
    """Writes each row again with a finished run's `prediction`, in order, and returns the number of rows.

    `rows` is a file, folder, glob, URI or hub data set, a mapping of a source's options, a `datasets.Dataset` or a list
    of rows. The suffix of `output` chooses JSONL, CSV or Parquet. If this is cut short, the same call continues.
    """
    from raytrain_app.prepare.finished import FinishedRun

    finished = FinishedRun.open(run.folder if isinstance(run, Result) else os.fspath(run))
    job = finished.job_for_questions(overrides)
    if not isinstance(rows, str | os.PathLike | Mapping) or (isinstance(rows, Mapping) and "path" not in rows):
        rows = in_memory.saved("rows", rows, finished.folder.path.parent)
    sources = load_job({"model": {"path": "-"}, "data": {"train": rows}}).data.train
    refuse_secrets("--output", os.fspath(output))
    target = Location.of(output)
    with LocalRay(job) as local_ray, ProgressView() as view:
        from raytrain_app.data.cache.files import FOLDER as TOKENS
        from raytrain_app.launch.launchers import launcher_for
        from raytrain_app.launch.resource_errors import ResourceErrors
        from raytrain_app.tools.inference import prediction
        from raytrain_app.tools.inference.task import PredictionTask

        storage = finished.folder.path.parent
        with ResourceErrors(), launcher_for(job.parallel, local_ray) as launcher, Lease(storage, "predict") as lease:

            def prepare() -> prediction.PreparedPrediction:
                prediction.check_output(target, sources, finished)
                finished.hold(lease, storage / TOKENS, storage / prediction.FOLDER)
                prepared = prediction.prepare_prediction(finished, job, sources, view.show, launcher.parallel_map)
                finished.hold(lease, *prepared.working_files)
                return prepared

            def finish() -> int:
                count = prediction.write_predictions(prepared, target)
                lease.release()
                prediction.delete_unneeded_files(prepared)
                return count

            prepared = launcher.once(prepare)
            if launcher.once(prepared.parts.missing):
                is_open = not any(key_of(each) in ("parallel", "parallel.reshard") for each in as_list(overrides))
                launcher.run(PredictionTask(prepared.parts, is_open), prepared.spec, view.show)
            return launcher.once(finish)


def plan(job: JobSource, overrides: Overrides = (), *, device: str | None = None) -> Plan:
    """Estimates what a job needs from its model's config. `device` is the GPU name or memory size to plan for."""
    job = load_job(job, overrides)

    from raytrain_app.prepare.plan import make_plan

    return make_plan(job, device)


def preview(job: JobSource, overrides: Overrides = ()) -> dict[str, Any]:
    """Describes the training data as the model will see it, with the eval data under `eval`. Fills the token cache."""
    job = load_job(job, overrides)
    _check_sources(job)

    from raytrain_app.data.cache.files import FOLDER as TOKENS
    from raytrain_app.launch.parallel_map import parallel_map
    from raytrain_app.prepare.data import prepare_inputs
    from raytrain_app.prepare.pipeline import open_vocabulary
    from raytrain_app.prepare.stages import with_earlier_stage
    from raytrain_app.reporting.preview import describe_data

    storage = Location.of(job.storage)
    with ProgressView() as view, Lease(storage, "data") as lease:
        lease.hold([storage / TOKENS])
        model = open_vocabulary(with_earlier_stage(job, view.show))
        config = model.source.config()
        inputs = prepare_inputs(model.job, config, model.vocabulary, date.today(), view.show, parallel_map)
        return describe_data(inputs.job, inputs.examples, inputs.prepared, model.tokenizer)


def evaluate(run: str, overrides: Overrides = (), output: Path | None = None) -> "Evaluation":
    """Evaluates a run's export, changing only the log in its folder. Generated replies are saved to `output`."""
    from raytrain_app.backends.tasks import run_evaluation
    from raytrain_app.data.cache.files import FOLDER as TOKENS
    from raytrain_app.launch.launchers import launcher_for
    from raytrain_app.launch.resource_errors import ResourceErrors
    from raytrain_app.prepare.files.replies import check_replies_file, write_replies_file
    from raytrain_app.prepare.finished import FinishedRun
    from raytrain_app.prepare.run import prepare_run

    finished = FinishedRun.open(run)
    folder, job = finished.folder, finished.job_of_export(overrides)
    if not (job.data.eval or job.data.eval_fraction):
        raise JobError("data.eval: the run has no eval data; give some, such as data.eval=test.jsonl.")
    with (
        LocalRay(job) as local_ray,
        ProgressView() as view,
        ResourceErrors(),
        launcher_for(job.parallel, local_ray) as launcher,
        Lease(folder.path.parent, "evaluate") as lease,
    ):
        launcher.once(lambda: finished.hold(lease, folder.path.parent / TOKENS))
        spec = launcher.once(lambda: prepare_run(job, folder, view.show, launcher.parallel_map, training=False))
        launcher.once(lambda: finished.hold(lease, *spec.token_files))
        if output:
            launcher.once(lambda: check_replies_file(output, spec))
        evaluation = launcher.run(run_evaluation, spec, view.show)
        if output:
            launcher.once(lambda: write_replies_file(output, evaluation))
        return evaluation


def _check_sources(job: Job) -> None:
    for key in ("train", "eval"):
        for source, forms in forms_by_source(job.data, f"data.{key}", getattr(job.data, key)):
            check_first_rows(
                f"data.{key}", source, [*forms.wanted_columns(), *job.objective_settings.wanted_columns(job.data)]
            )
