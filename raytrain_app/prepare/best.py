"""Resolves which evaluation is the best, and whether its checkpoint is the one that is exported."""

from typing import Any

from raytrain_app.config.registry import LOWER_IS_BETTER
from raytrain_app.config.schema.job import Job, built_in_metrics, meanings_of_best, updated
from raytrain_app.data.examples import Examples
from raytrain_app.errors import JobError, either
from raytrain_app.generation.parsing import ReplyParser
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.training.evaluation.own_metrics import OwnMetrics
from raytrain_app.training.spec import RunSpec

_TRIAL_ROWS = 32  # on which a metric's direction is found


def with_best_checkpoint(job: Job) -> Job:
    """Resolves `eval.best` and `export.checkpoint`. A job that says what is best has its best checkpoint exported."""
    if job.export.checkpoint == "auto":
        is_ranked = job.eval.every and (job.eval.patience or job.eval.best != "auto")
        job = updated(job, export={"checkpoint": "best" if is_ranked else "last"})
    return updated(job, eval={"best": "loss"}) if job.eval.best == "auto" else job


def direction_of_best(spec: RunSpec, report: Report) -> str:
    """Returns `min` if a lower `eval.best` is better, and `max` if a higher one is."""
    job = spec.job
    if job.eval.direction != "auto":
        return job.eval.direction
    if spec.earlier and spec.earlier.eval.best == job.eval.best:
        return spec.earlier.eval.direction
    meanings, built_in = meanings_of_best(job), built_in_metrics(job)
    for name in meanings:
        if name in built_in:
            return "min" if name in LOWER_IS_BETTER else "max"
    assert spec.own_metrics and spec.eval
    directions = _directions(spec.own_metrics, _right_replies(spec, spec.eval, spec.source.tokenizer()))
    measured = next((name for name in meanings if name in directions), None)
    if measured is None:
        raise JobError(f"eval.best: no metric is named {job.eval.best}; use {either([*built_in, *directions])}.")
    direction = directions[measured]
    if direction is None:
        raise JobError(
            f"eval.direction: {measured} scores right and wrong replies alike, so its direction is not known; "
            "set min if lower is better, or max if higher is."
        )
    report(Notice(f"The best checkpoint has the {'lowest' if direction == 'min' else 'highest'} {job.eval.best}."))
    return direction


def _directions(metrics: OwnMetrics, replies: dict[int, str]) -> dict[str, str | None]:
    try:
        return metrics.directions(replies)
    except JobError as error:
        raise JobError(f"{error} It was given the rows' own replies; to skip that trial, set eval.direction.") from None


def _right_replies(spec: RunSpec, examples: Examples, tokenizer: Any) -> dict[int, str]:
    """Returns the right reply to some of the eval set's rows, by row number."""
    parser = ReplyParser(tokenizer, spec.reply_format)
    numbers = range(0, len(examples), max(1, len(examples) // _TRIAL_ROWS))
    replies = {}
    for row, example in zip(examples.row_numbers()[numbers].tolist(), examples.take(numbers), strict=True):
        if example.references:
            replies[row] = example.references[0]
        elif example.references is None:
            asked, reply = (tokens.tolist() for tokens in example.last_turn())
            replies[row] = parser.parse(example.prompt(asked), reply).answer
    return replies
