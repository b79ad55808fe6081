"""Evaluating a model on the workers."""

from functools import partial
from pathlib import Path

from raytrain_app.backends.tasks import run_evaluation
from raytrain_app.config.schema.job import Job
from raytrain_app.launch.commands.context import CommandContext, token_cache
from raytrain_app.prepare.files.replies import check_replies_file, write_replies_file
from raytrain_app.prepare.model import warn_of_an_untrained_head
from raytrain_app.prepare.run import prepare_run
from raytrain_app.prepare.used_model.finished import UsedModel
from raytrain_app.training.evaluation.evaluator import Evaluation


def evaluate_export(context: CommandContext, run: UsedModel, job: Job, output: Path | None) -> Evaluation:
    """Evaluates the model that `job` loads on the job's eval data, and saves any generated replies to `output`."""
    launcher = context.launcher
    launcher.once(lambda: run.hold(context.lease, token_cache(context.storage)))
    prepare = partial(prepare_run, job, run.folder, context.show, launcher.parallel_map)
    spec = launcher.once(lambda: prepare(training=False, recorded=run.recorded))
    launcher.once(lambda: warn_of_an_untrained_head(spec.source, context.show))
    launcher.once(lambda: run.hold(context.lease, *spec.token_files))
    if output:
        launcher.once(lambda: check_replies_file(output, spec))
    evaluation = launcher.run(run_evaluation, spec, context.show)
    assert evaluation is not None  # `job` has eval data
    if output:
        launcher.once(lambda: write_replies_file(output, evaluation))
    return evaluation
