"""The public functions. Training and evaluation prepare the run once on the driver, then compute on the workers.

Heavy libraries are imported late, so that a mistake in the job is reported at once.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytrain_app.data.forms import forms_by_source
from raytrain_app.data.sources import check_first_rows
from raytrain_app.job.errors import JobError, RunError
from raytrain_app.job.loading import JobSource, load_job
from raytrain_app.job.run_folder import Result, RunFolder
from raytrain_app.job.schema import Job
from raytrain_app.job.working_folder import refuse_what_ends_with_the_job
from raytrain_app.launch.ray.local.session import LocalRay
from raytrain_app.planning.plan import Plan
from raytrain_app.reporting.events import Notice
from raytrain_app.reporting.progress import ProgressView

if TYPE_CHECKING:
    from raytrain_app.training.evaluation.evaluator import Evaluation


def train(job: JobSource, overrides: Iterable[str] = (), *, fresh: bool = False) -> Result:
    """Trains a job (a `Job`, a path or a dict), showing progress on stderr.

    An unfinished run continues, and a finished one is returned, unless `fresh` deletes it. Raises
    `JobError` if the job or its data is wrong, and `RunError` if the run fails.
    """
    job = load_job(job, overrides)
    refuse_what_ends_with_the_job(job)
    _check_sources(job)
    folder = RunFolder.of(job)
    with LocalRay(job) as local_ray:
        return _train(job, folder, fresh, local_ray)


def _train(job: Job, folder: RunFolder, fresh: bool, local_ray: LocalRay) -> Result:
    from raytrain_app.backends.tasks import run_training
    from raytrain_app.launch.acceptance import check_launchable
    from raytrain_app.launch.launchers import launcher_for
    from raytrain_app.launch.resource_errors import ResourceErrors
    from raytrain_app.prepare.run import prepare_run
    from raytrain_app.reporting.callbacks import Callbacks
    from raytrain_app.training.spec import RunSpec

    with (
        ProgressView() as view,
        ResourceErrors() as resource_errors,
        launcher_for(job.parallel, local_ray) as launcher,
        ExitStack() as claim,
        Callbacks(view.show) as callbacks,
    ):

        def prepare() -> RunSpec | None:
            spec = prepare_run(job, folder, view.show, launcher.parallel_map, fresh=fresh)
            if folder.needs_training(spec.job, spec.record, fresh):
                check_launchable(spec, view.show, replaces_a_run=fresh and bool(folder.path.listing()))
            claim.enter_context(folder.claim(spec.job, spec.record, fresh))
            if folder.restore_job_file():
                view.show(Notice(f"{folder.job_file} was missing or cut short, and is restored from its spare copy."))
            callbacks.start(job, folder)
            if folder.result():
                if missing := folder.missing_exports(spec.job):
                    raise folder.export_is_gone(missing[0])
                view.show(Notice(f"The run in {folder.path} has already finished."))
                return None
            if fresh:
                view.show(Notice("Starting afresh. If this run is cut short, continue it without --fresh."))
            return spec

        if spec := launcher.once(prepare):
            launcher.run(run_training, spec, resource_errors.watching(spec, callbacks.report))
        result = launcher.once(folder.result)
    if result is None:
        raise RunError(f"The workers finished, but {folder.result_file} is missing; run the command again.")
    return result


def plan(job: JobSource, overrides: Iterable[str] = (), *, device: str | None = None) -> Plan:
    """Estimates what a job needs from its model's config. `device` is the GPU name or memory size to plan for."""
    job = load_job(job, overrides)

    from raytrain_app.prepare.plan import make_plan

    return make_plan(job, device)


def preview(job: JobSource, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Describes the training data as the model will see it, with the eval data under `eval`. Fills the token cache."""
    job = load_job(job, overrides)
    _check_sources(job)

    from raytrain_app.launch.parallel_map import parallel_map
    from raytrain_app.model.source import config_and_vocabulary
    from raytrain_app.prepare.data import prepare_inputs
    from raytrain_app.reporting.preview import describe_data

    config, vocabulary = config_and_vocabulary(job.model)
    with ProgressView() as view:
        inputs = prepare_inputs(job, config, vocabulary, date.today(), view.show, parallel_map)
    return describe_data(inputs.job, inputs.examples, inputs.prepared, vocabulary.tokenizer)


def evaluate(run: str, overrides: Iterable[str] = (), output: Path | None = None) -> "Evaluation":
    """Evaluates a run's export, changing only the log in its folder. Generated replies are saved to `output`."""
    from raytrain_app.backends.tasks import run_evaluation
    from raytrain_app.inference.finished import FinishedRun
    from raytrain_app.launch.launchers import launcher_for
    from raytrain_app.launch.resource_errors import ResourceErrors
    from raytrain_app.prepare.replies_file import check_replies_file, write_replies_file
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
    ):
        spec = launcher.once(lambda: prepare_run(job, folder, view.show, launcher.parallel_map, training=False))
        if output:
            launcher.once(lambda: check_replies_file(output, spec))
        evaluation = launcher.run(run_evaluation, spec, view.show)
        if output:
            launcher.once(lambda: write_replies_file(output, evaluation))
        return evaluation


def _check_sources(job: Job) -> None:
    for key in ("train", "eval"):
        for source, forms in forms_by_source(job.data, f"data.{key}", getattr(job.data, key)):
            check_first_rows(f"data.{key}", source, forms.wanted_columns())
