"""Training and evaluating from start to end: prepare here, compute on Ray.

Heavy libraries are imported late, so that a mistake in the job is reported at once.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from raytrain_app.job.errors import JobError, RunError
from raytrain_app.job.loading import JobSource, load_job
from raytrain_app.job.run_folder import Result, RunFolder
from raytrain_app.reporting.events import Notice
from raytrain_app.reporting.progress import ProgressView

if TYPE_CHECKING:
    from raytrain_app.training.evaluation import Evaluation


def train(job: JobSource, overrides: Iterable[str] = ()) -> Result:
    """Trains a job (a `Job`, a path or a dict), showing progress on stderr.

    A run that has already finished is returned, not trained again. Raises `JobError` if the job or
    its data is wrong, and `RunError` if the run fails.
    """
    job = load_job(job, overrides)
    folder = RunFolder.of(job)

    from raytrain_app.launch.cluster import run_on_workers
    from raytrain_app.training.loop import run
    from raytrain_app.training.work import prepare_work

    with ProgressView() as view:
        work = prepare_work(job, folder, view.show)
        with folder.claim(work.job, work.record):
            if folder.result():
                view.show(Notice(f"The run in {folder.path} has already finished."))
            else:
                run_on_workers(run, work, folder.log, view.show)
    if (result := folder.result()) is None:
        raise RunError(f"The workers finished, but {folder.result_file} is missing; use storage that all nodes mount.")
    return result


def evaluate(run: str, overrides: Iterable[str] = ()) -> "Evaluation":
    """Evaluates what a run exported, and changes nothing in its folder but the log."""
    from raytrain_app.launch.cluster import run_on_workers
    from raytrain_app.training.evaluation import evaluate_only
    from raytrain_app.training.finished import FinishedRun
    from raytrain_app.training.work import prepare_work

    finished = FinishedRun.open(run)
    folder, job = finished.folder, finished.job_of_export(overrides)
    if job.data.eval is None:
        raise JobError("data.eval: the run has no eval data; give some, such as data.eval=test.jsonl.")
    with ProgressView() as view:
        work = prepare_work(job, folder, view.show, training=False)
        return run_on_workers(evaluate_only, work, folder.log, view.show)
