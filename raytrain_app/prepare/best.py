"""Resolves which evaluation is the best, and whether its checkpoint is the one that is exported."""

from collections.abc import Callable

from transformers import PreTrainedTokenizerBase

from raytrain_app.config.schema.job import Job, built_in_metrics, meanings_of_best
from raytrain_app.errors import JobError, either
from raytrain_app.generation.parsing import ReplyParser
from raytrain_app.prepare.data import Inputs
from raytrain_app.reporting.best_score import best_metric
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.training.evaluation.own_metrics import OwnMetrics

_TRIAL_ROWS = 32  # on which a metric's direction is found


def exported_checkpoint(job: Job) -> str:
    """Resolves `export.checkpoint`. A job that says what is best has its best checkpoint exported."""
    if job.export.checkpoint != "auto":
        return job.export.checkpoint
    is_ranked = job.eval.every and (job.eval.patience or job.eval.best != "auto")
    return "best" if is_ranked else "last"


def direction_of_best(
    job: Job, earlier: Job | None, own_metrics: OwnMetrics | None, replies: Callable[[], dict[int, str]], report: Report
) -> str:
    """Returns `min` if a lower `eval.best` is better, and `max` if a higher one is.

    A metric of the user's own is tried on some of the eval set's right `replies`, and on wrong ones.
    """
    if job.eval.direction != "auto":
        return job.eval.direction
    if earlier and earlier.eval.best == best_metric(job):
        return earlier.eval.direction
    if job.eval.best == "auto":
        return "min" if best_metric(job) == "loss" else "max"
    meanings = meanings_of_best(job)
    built_in = built_in_metrics(job)
    for name in meanings:
        if name in built_in or (job.online and name.startswith("rewards/")):
            return "min" if name in ("loss", *job.objective_settings.lower_is_better) else "max"
    assert own_metrics
    directions = _directions(own_metrics, replies())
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


def right_replies(inputs: Inputs, tokenizer: PreTrainedTokenizerBase) -> dict[int, str]:
    """Returns the right reply to some of the eval set's rows, by row number."""
    examples = inputs.examples["eval"]
    parser = ReplyParser(tokenizer, inputs.reply_format)
    numbers = range(0, len(examples), max(1, len(examples) // _TRIAL_ROWS))
    replies = {}
    rows = examples.row_numbers()[numbers].tolist()
    for row, example in zip(rows, examples.take(numbers), strict=True):
        if example.references:
            replies[row] = example.references[0]
        elif example.references is None:
            prompt, reply = example.last_turn()
            replies[row] = parser.parse(example.prompt(prompt.tolist()), reply.tolist()).answer
    return replies
