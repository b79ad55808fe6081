"""A run's eval scores before and after training, with their titles and units."""

from dataclasses import dataclass, replace
from typing import Literal

from raytrain_app.config.schema.job import Job
from raytrain_app.reporting.best_score import best_metric
from raytrain_app.reporting.stored_run import StoredRun
from raytrain_app.reporting.units import Meaning

Trend = Literal["better", "worse", "same"]

NOISE = 0.005  # a relative change below this counts as none
_TITLES = {
    "bleu": "BLEU",
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeL": "ROUGE-L",
    "tool_calls": "right tool calls",
    "macro_f1": "macro F1",
    "micro_f1": "micro F1",
    "mae": "mean absolute error",
    "rmse": "root mean squared error",
    "pearson": "Pearson correlation",
    "spearman": "Spearman correlation",
    "kl": "KL divergence",
    "nll_loss": "negative log-likelihood",
    "rewards/accuracies": "preference accuracy",
    "rewards/margins": "reward margin",
    "rewards/chosen": "reward of chosen replies",
    "rewards/rejected": "reward of rejected replies",
    "logps/chosen": "log-probability of chosen replies",
    "logps/rejected": "log-probability of rejected replies",
    "completions/mean_length": "mean reply length",
    "completions/clipped_ratio": "replies cut short",
    "episodes/mean_turns": "turns per episode",
    "episodes/broken_ratio": "episodes that broke",
    "tools/call_frequency": "tool calls per episode",
    "tools/failure_frequency": "tool calls that failed",
}


@dataclass(frozen=True)
class Score:
    metric: str  # the field of metrics.jsonl
    words: str  # its name inside a sentence
    meaning: Meaning
    before: float | None
    after: float | None
    shown_before: str  # empty if it was not measured
    shown_after: str

    @property
    def trend(self) -> Trend | None:
        """None if the score has no direction, or was not measured twice."""
        gain = self.meaning.gain(self.before, self.after)
        if gain is None:
            return None
        if abs(gain) <= NOISE * abs(self.before or 0):
            return "same"
        return "better" if gain > 0 else "worse"

    @property
    def change(self) -> str:
        if self.before is None or self.after is None or self.before == self.after:
            return ""
        unit = self.meaning.unit
        difference = self.after - self.before
        return f"{difference * unit.factor:+.1f} points" if unit.suffix else f"{difference:+.4g}"

    def describe(self) -> str:
        """Says how a score that was measured twice has moved, as in "loss fell from 1.8 to 0.2"."""
        if self.shown_before == self.shown_after:
            return f"{self.words} stayed at {self.shown_after}"
        verb = "rose" if (self.after or 0) > (self.before or 0) else "fell"
        return f"{self.words} {verb} from {self.shown_before} to {self.shown_after}"


def scores_of(run: StoredRun) -> list[Score]:
    """Returns the score of `eval.best`, then the other scores, and then the diagnostics."""
    initial = run.initial
    latest = run.evaluation
    scores = []
    for metric in (name for name in {**initial, **latest} if name.startswith("eval_")):
        meaning = Meaning.of(run.job, metric)
        before, after = (meaning.show(line[metric]) if metric in line else "" for line in (initial, latest))
        words = words_for(run.job, metric)
        score = Score(metric, words, meaning, initial.get(metric), latest.get(metric), before, after)
        if meaning.name == "rewards/accuracies" and initial.get(metric.replace("accuracies", "margins")) == 0:
            score = replace(score, before=None, shown_before="all tied")  # the model was its own reference
        scores.append(score)
    deciding = f"eval_{best_metric(run.job)}"
    return sorted(scores, key=lambda score: (score.metric != deciding, score.meaning.is_diagnostic))


def words_for(job: Job, metric: str) -> str:
    """Returns a metric's name as words, without "eval"."""
    meaning = Meaning.of(job, metric)
    name = meaning.name
    words = _TITLES.get(name, name.replace("_", " "))
    if name.startswith("rewards/") and name.endswith("/mean"):
        words = f"reward: {name.removeprefix('rewards/').removesuffix('/mean')}"
    return f"{words} on {meaning.source}" if meaning.source else words


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]
