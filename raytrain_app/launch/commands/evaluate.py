"""Evaluating a finished run's export on the workers."""

from pathlib import Path

from raytrain_app.backends.tasks import run_evaluation
from raytrain_app.config.schema.job import Job
from raytrain_app.launch.commands.context import CommandContext, token_cache
from raytrain_app.prepare.files.replies import check_replies_file, write_replies_file
from raytrain_app.prepare.finished import FinishedRun
from raytrain_app.prepare.run import prepare_run
from raytrain_app.training.evaluation.evaluator import Evaluation


def evaluate_export(context: CommandContext, run: FinishedRun, job: Job, output: Path | None) -> Evaluation:
    """Evaluates the export that `job` loads on the job's eval data, and saves any generated replies to `output`."""
    launcher = context.launcher
    launcher.once(lambda: run.hold(context.lease, token_cache(context.storage)))
    spec = launcher.once(lambda: prepare_run(job, run.folder, context.show, launcher.parallel_map, training=False))
    launcher.once(lambda: run.hold(context.lease, *spec.token_files))
    if output:
        launcher.once(lambda: check_replies_file(output, spec))
    evaluation = launcher.run(run_evaluation, spec, context.show)
    assert evaluation is not None  # `job` has eval data
    if output:
        launcher.once(lambda: write_replies_file(output, evaluation))
    return evaluation
