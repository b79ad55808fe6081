"""The top of a report: whether the run worked, and what its user should look at."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

from raytrain_app.errors import counted
from raytrain_app.reporting.amounts import figure
from raytrain_app.reporting.online.learning import lack_of_learning, reward_trend
from raytrain_app.reporting.page.replies import cards_of
from raytrain_app.reporting.page.scores import Score, capitalised, scores_of
from raytrain_app.reporting.stored_run import Line, StoredRun

Tone = Literal["good", "bad", "unsure"]

_MOST_NAMED = 3  # scores in a sentence, spikes, and rows of a spike
_WORTH_AN_EXPORT = 0.02  # the relative gain of the best step over the exported step


@dataclass(frozen=True)
class Verdict:
    tone: Tone
    title: str
    text: str


@dataclass(frozen=True)
class Finding:
    text: str
    section: str | None = None  # the id of the part of the page that shows more
    command: str | None = None  # which tells more, or mends it
    details: list[str] = field(default_factory=list)


def verdict_of(run: StoredRun) -> Verdict:
    learning = _verdict_on_learning(run)
    if run.state == "finished":
        return learning
    progress = f"step {len(run.lines):,}" + (f" of {run.job.train.steps:,}" if run.job.train.steps else "")
    if run.state == "running":
        return Verdict("unsure", f"It is still training, at {progress}", learning.text)
    if run.state == "stopped":
        why = f"{capitalised(run.reason)}, and the" if run.reason else "The"
        return Verdict(
            "unsure", f"It was stopped at {progress}", f"{why} same train command continues it. {learning.text}"
        )
    reason = (run.reason or "the reason is not known").strip().rstrip(".")
    return Verdict("bad", f"It failed at {progress}", f"The cause: {reason}.\n{learning.text}")


def _verdict_on_learning(run: StoredRun) -> Verdict:
    """Goes by all of the eval set's scores that have a direction, and not by the training loss."""
    scores = [score for score in scores_of(run) if score.trend]
    scores = scores[:1] + [score for score in scores[1:] if not score.meaning.source]
    if not scores:
        title = "Its effect on held-out data is not known"
        return Verdict("unsure", title, f"{_training_trend(run)} {_why_not_scored(run)}".strip())
    trends = {score.trend for score in scores}
    named = scores[:1] + sorted(scores[1:], key=lambda score: score.trend != "worse")[: _MOST_NAMED - 1]
    *most, last = (score.describe() for score in named)
    rows = run.data.get("eval", {}).get("used")
    where = counted(rows, "eval row") if rows else "the eval rows"
    text = f"On {where}, " if run.result else f"By step {run.evaluation['step']:,}, on {where}, "
    text += f"{', '.join(most)}, and {last}." if most else f"{last}."
    if {"better", "worse"} <= trends:
        return Verdict("unsure", "Some held-out scores improved, and some got worse", text)
    if "better" in trends:
        return Verdict("good", "The model improved on held-out data", text)
    if "worse" in trends:
        return Verdict("bad", "The model got worse on held-out data", text)
    return Verdict("bad", "The model did not improve on held-out data", text)


def _training_trend(run: StoredRun) -> str:
    if run.job.online and run.lines:
        return f"Training reward: {reward_trend(run.lines)}."
    losses = [line["loss"] for line in run.lines if line["loss"] is not None]
    if len(losses) < 2:
        return ""
    count = max(1, len(losses) // 10)  # one step's loss depends too much on its rows
    return f"The training loss went from {figure(fmean(losses[:count]))} to {figure(fmean(losses[-count:]))}."


def _why_not_scored(run: StoredRun) -> str:
    if not (run.job.data.eval or run.job.data.eval_fraction):
        return "No rows were held out; set data.eval or data.eval_fraction to measure what the model has learned."
    if not run.evaluation:
        return "No step has been evaluated yet."
    return "No score was measured both before and after training."


def findings_of(run: StoredRun) -> list[Finding]:
    """Returns what deserves a look, with what makes the scores or the export doubtful first."""
    return [*_of_scores(run), *_of_leaks(run), *_of_steps(run), *_of_replies(run), *_of_rows(run)]


def _command(name: str, run: StoredRun, *options: str) -> str:
    return shlex.join(["raytrain", name, run.folder, *options])


def _of_scores(run: StoredRun) -> Iterator[Finding]:
    stalled = lack_of_learning(run.lines, run.initial, run.evaluation) if run.job.online else None
    if stalled:
        yield Finding(stalled, "samples" if run.samples else None)
    scores = scores_of(run)
    worse = [score.describe() for score in scores if score.trend == "worse" and score.meaning.source]
    if worse:
        yield Finding("The model got worse on a part of the eval set.", "scores", details=list(map(capitalised, worse)))
    if scores:
        yield from _of_best_step(run, scores[0])
    narrow = (run.result or {}).get("export_widened_from")
    if narrow:
        yield Finding(f"The export is in fp32, since {narrow} lost too much of what was learned. Serve it in fp32.")


def _of_best_step(run: StoredRun, score: Score) -> Iterator[Finding]:
    best = run.best
    if not best or score.metric != f"eval_{best.metric}":
        return
    gain = score.meaning.gain(score.after, best.value)
    if not gain or gain <= _WORTH_AN_EXPORT * abs(best.value):
        return
    later = f"{'the exported' if run.result else 'the latest evaluated'} step {run.evaluation['step']:,}"
    text = (
        f"Eval {score.words} was best at step {best.step:,}, with {best.shown}. At {later} it is {score.shown_after}."
    )
    if run.job.export.checkpoint == "best":
        yield Finding(text, "curves")
    else:
        yield Finding(f"{text} To export the best step:", "curves", _command("export", run, "--checkpoint", "best"))


def _of_leaks(run: StoredRun) -> Iterator[Finding]:
    leaked = run.data.get("eval", {}).get("leaked")
    if leaked:
        text = f"The scores leave out {counted(leaked, 'eval row')} that the training data also has. To list them:"
        yield Finding(text, command=_command("audit", run))


def _of_steps(run: StoredRun) -> Iterator[Finding]:
    skipped = [line for line in run.lines if line["loss"] is None or line.get("grad_norm", 0) is None]
    if skipped:
        yield Finding(
            f"The loss or the gradient was not finite in {counted(len(skipped), 'step')}, first in step "
            f"{skipped[0]['step']:,}. Such a step is skipped."
        )
    spikes = [line for line in run.lines if line.get("worst_rows")]
    if spikes:
        highest = sorted(spikes, key=lambda line: -(line["loss"] or float("inf")))[:_MOST_NAMED]
        details = [_describe_spike(line) for line in spikes if line in highest]
        which = f"; the {_MOST_NAMED} highest are below" if len(spikes) > _MOST_NAMED else ""
        text = f"The loss spiked in {counted(len(spikes), 'step')}{which}. To see every row's loss:"
        yield Finding(text, command=_command("audit", run), details=details)


def _describe_spike(line: Line) -> str:
    rows = "; ".join(f"{row['row']} (loss {figure(row['loss'])})" for row in line["worst_rows"][:_MOST_NAMED])
    return f"Step {line['step']:,}, with a loss of {figure(line['loss'])}. Worst rows: {rows}"


def _of_replies(run: StoredRun) -> Iterator[Finding]:
    cards = cards_of(run)
    counts = cards.counts
    of_all = f"of {'the first ' if cards.is_partial else ''}{counts['all']:,}"
    if counts["worse"]:
        yield Finding(f"Replies that are worse than before training: {counts['worse']:,} {of_all}.", "replies")
    if counts["wrong"]:
        yield Finding(f"Replies that are wrong: {counts['wrong']:,} {of_all}.", "replies")
    if counts["cut"]:
        advice = "If they need the room, raise eval.max_new_tokens."
        yield Finding(f"Replies that were cut short: {counts['cut']:,} {of_all}. {advice}", "replies")
    for mistake in run.confusions.get("commonest", ())[:1]:
        rows = f"{mistake['rows']:,} of {counted(mistake['rows_of_label'], 'eval row')}"
        text = f"The commonest mistake: {rows} labelled “{mistake['label']}” got “{mistake['prediction']}”."
        yield Finding(text, "confusions")


def _of_rows(run: StoredRun) -> Iterator[Finding]:
    train = run.data.get("train", {})
    if train.get("copies"):
        text = f"Training rows that repeat an earlier row exactly: {train['copies']:,}. To list them:"
        yield Finding(text, command=_command("audit", run))
    for name, noun in (("train", "training row"), ("eval", "eval row")):
        summary = run.data.get(name, {})
        fates = {"skipped as bad": "skipped", "dropped as too long": "dropped", "cut to fit": "truncated"}
        parts = [f"{counted(summary[key], noun)} {fate}" for fate, key in fates.items() if summary.get(key)]
        if parts:
            yield Finding(f"Not used whole: {', '.join(parts)}.", "data")
