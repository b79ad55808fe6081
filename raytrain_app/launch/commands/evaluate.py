"""Evaluating a model, and the base that it started from: on the workers for eval data, and here for the harness."""

import gc
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from raytrain_app.backends.tasks import run_evaluation
from raytrain_app.config.schema.job import Job
from raytrain_app.errors import JobError, first_line
from raytrain_app.launch.commands.context import CommandContext, token_cache
from raytrain_app.model.kinds.choice import source_of
from raytrain_app.prepare.files.replies import check_replies_file, write_replies_file
from raytrain_app.prepare.model import has_an_untrained_head, warn_of_an_untrained_head
from raytrain_app.prepare.run import prepare_run
from raytrain_app.prepare.used_model.finished import UsedModel
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.tools.comparing.changes import Comparison, groups_of
from raytrain_app.tools.comparing.harness import Harness
from raytrain_app.training.evaluation.evaluator import Evaluation
from raytrain_app.training.evaluation.jackknife import Groups
from raytrain_app.training.spec import RunSpec


@dataclass(frozen=True)
class Contender:
    model: UsedModel
    job: Job  # which loads that model


def evaluate_export(
    context: CommandContext, run: Contender, base: Contender | None, output: Path | None, harness: Harness | None
) -> Comparison:
    """Scores the run, and any base that can still be loaded. The run's generated replies are saved to `output`."""
    launcher = context.launcher
    launcher.once(lambda: run.model.hold(context.lease, token_cache(context.storage)))
    if harness:
        launcher.once(lambda: harness.check(run.job))
    if base and not launcher.once(partial(_can_be_compared, base, context.show)):
        base = None
    comparison = Comparison({}, [])
    if run.job.data.eval or run.job.data.eval_fraction:
        comparison = _on_eval_data(context, run, base, output)
    if harness:
        comparison = comparison.with_more(launcher.once(partial(_on_tasks, harness, run, base, context.show)))
    return comparison


def _can_be_compared(base: Contender, report: Report) -> bool:
    try:
        source, _ = source_of(base.job, recorded=base.model.recorded)
    except JobError as error:
        report(Notice(f"The run is not compared with its base. {first_line(error)}."))
        return False
    if has_an_untrained_head(source):
        report(Notice("The run is not compared with its base, whose head was random."))
        return False
    return True


def _on_eval_data(context: CommandContext, run: Contender, base: Contender | None, output: Path | None) -> Comparison:
    launcher = context.launcher
    spec = launcher.once(lambda: _prepared(context, run, context.show))
    launcher.once(lambda: warn_of_an_untrained_head(spec.source, context.show))
    base_spec = launcher.once(lambda: _prepared(context, base, lambda _: None)) if base else None
    token_files = [*spec.token_files, *(base_spec.token_files if base_spec else ())]
    launcher.once(lambda: run.model.hold(context.lease, *token_files))
    if output:
        launcher.once(lambda: check_replies_file(output, spec))
    groups = launcher.once(lambda: _shared_groups(spec, base_spec)) if base_spec else None

    def evaluated(spec: RunSpec) -> Evaluation:
        evaluation = launcher.run(partial(run_evaluation, groups=groups), spec, context.show)
        assert evaluation is not None  # the job has eval data
        return evaluation

    evaluation = evaluated(spec)
    if output:
        launcher.once(lambda: write_replies_file(output, evaluation))
    if base_spec is None:
        return Comparison.of(evaluation, None)
    launcher.once(lambda: context.show(Notice("Scoring the base too; --alone leaves it out.")))
    return Comparison.of(evaluation, evaluated(base_spec))


def _prepared(context: CommandContext, contender: Contender, report: Report) -> RunSpec:
    model = contender.model
    parallel_map = context.launcher.parallel_map
    return prepare_run(contender.job, model.folder, report, parallel_map, training=False, recorded=model.recorded)


def _shared_groups(spec: RunSpec, other: RunSpec) -> Groups | None:
    """Returns the groups for paired intervals, unless the two models are scored on different examples."""
    assert spec.eval is not None and other.eval is not None
    return groups_of(spec.eval) if np.array_equal(spec.eval.row_numbers(), other.eval.row_numbers()) else None


def _on_tasks(harness: Harness, run: Contender, base: Contender | None, report: Report) -> Comparison:
    report(Notice("Running the harness's tasks"))
    evaluation = harness.evaluate(run.model, run.job)
    if base is None:
        return Comparison.of(evaluation, None)
    gc.collect()  # there may be no room for both models
    report(Notice("Running the harness's tasks on the base"))
    return Comparison.of(evaluation, harness.evaluate(base.model, base.job))
