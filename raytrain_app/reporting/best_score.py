"""A run's best eval score, and the ranking of runs by it. Only scores that measure the same thing are ranked."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from raytrain_app.config.schema.data import RowReading, listed
from raytrain_app.config.schema.job import Job
from raytrain_app.reporting.units import Direction, Meaning
from raytrain_app.run.folder import RunFolder
from raytrain_app.run.record import Record
from raytrain_app.storage.location import storage_errors

# The metrics whose scale the objective's settings decide. DPO's loss and margins, for example, follow its beta.
_SCALED_BY_THE_OBJECTIVE = ("loss", "kl", "rewards/margins", "rewards/chosen", "rewards/rejected")
_SCALED_BY_THE_TOKENIZER = ("loss", "perplexity", "nll_loss", "kl")  # these are means over tokens
_DECIDE_THE_TOKENS = ("data.eval", "data.train", "data.targets", "model.path")


@dataclass(frozen=True)
class BestScore:
    metric: str  # as `eval.best` names it, without `eval_`
    value: float
    step: int
    direction: Direction
    shown: str  # the value with its unit
    basis: dict[str, str]  # the settings that decide what the score measures, by key
    tokens: str | None  # the fingerprint of the tokens that the eval rows are, or are split from

    @property
    def sort_key(self) -> float:
        """A number that is lower for a better score."""
        return self.value if self.direction == "min" else -self.value


def read_best_score(run: str) -> BestScore | None:
    """Returns the best score of the run in a folder, finished or not, or None if no step has been evaluated."""
    folder, job, record = RunFolder.find(run)
    return best_score(job, record, evaluated_lines(folder))


def evaluated_lines(folder: RunFolder) -> list[dict[str, object]]:
    """Parses only the lines of metrics.jsonl that have an evaluation, and skips those that are damaged."""
    content = b""
    with storage_errors(folder.path), suppress(FileNotFoundError):
        content = folder.metrics.read_bytes()
    lines = []
    for text in content.splitlines():
        if b'"eval_' in text:
            with suppress(ValueError, TypeError):
                lines.append(dict(json.loads(text)))
    return lines


def best_metric(job: Job) -> str:
    return job.objective_settings.main_metric if job.eval.best == "auto" else job.eval.best


def best_score(job: Job, record: Record, lines: Iterable[Mapping[str, object]]) -> BestScore | None:
    """Returns the best of the steps' `eval.best` scores. The earlier step wins a tie, as it does for the export."""
    metric = best_metric(job)
    values: dict[int, float] = {}
    for line in lines:
        value = line.get(f"eval_{metric}")
        step = line.get("step")
        if isinstance(step, int) and isinstance(value, int | float) and abs(value) < 1e300:
            values[step] = value
    if not values:
        return None
    meaning = Meaning.of(job, metric)
    direction = meaning.direction or "max"
    best_step = (min if direction == "min" else max)(values, key=values.__getitem__)
    best = values[best_step]
    tokens = record.content.get("data.eval" if job.data.eval else "data.train")
    return BestScore(metric, best, best_step, direction, meaning.show(best), _basis(job, meaning.name, tokens), tokens)


def differing_keys(scores: Sequence[BestScore]) -> list[str]:
    """Returns the job keys because of which these scores measure different things. If none, they can be ranked."""
    for key, values in (
        ("eval.best", {score.metric for score in scores}),
        ("eval.direction", {score.direction for score in scores}),
        ("objective.kind", {score.basis.get("objective.kind") for score in scores}),
    ):
        if len(values) > 1:
            return [key]
    keys = list(dict.fromkeys(key for score in scores for key in score.basis))
    fingerprints = {score.tokens for score in scores}
    if len(fingerprints) == 1 and None not in fingerprints:  # the same tokens, whatever their files are called
        keys = [key for key in keys if key not in _DECIDE_THE_TOKENS]
    return [key for key in keys if len({score.basis.get(key) for score in scores}) > 1]


def rankings(scores: Sequence[BestScore | None]) -> list[list[int]]:
    """Returns the positions of the scores, in groups that measure the same thing, each with its best first."""
    present = {position: score for position, score in enumerate(scores) if score}
    groups: list[list[int]] = []
    for position, score in present.items():
        group = next((each for each in groups if not differing_keys([present[each[0]], score])), None)
        if group is None:
            groups.append([position])
        else:
            group.append(position)
    return [sorted(group, key=lambda position: present[position].sort_key) for group in groups]


def _basis(job: Job, name: str, tokens: str | None) -> dict[str, str]:
    """Other tokens from as many rows of the same files are the same test, under another prompt or template."""
    not_about_rows = {"name", "repeat", *RowReading.model_fields}
    files = [source.model_dump(exclude=not_about_rows) for source in listed(job.data.eval or job.data.train)]
    examples = (tokens or "").partition(",")[0]
    settings: dict[str, object] = {"data.eval": (files, examples)}
    if not job.data.eval:
        settings = {"data.train": (files, examples), "data.eval_fraction": job.data.eval_fraction}
    objective = job.objective_settings
    if name in _SCALED_BY_THE_TOKENIZER and objective.generates:
        settings |= {"model.path": job.model.path, "data.targets": job.data.targets}
    if name in _SCALED_BY_THE_OBJECTIVE:
        settings["objective.kind"] = objective.kind
        settings |= {f"objective.{key}": value for key, value in objective.hyperparameters.items()}
    if name == "reward" or name in job.eval.pass_at:
        settings["sampling.rewards"] = job.sampling.model_dump()["rewards"]
        settings["objective.rewards"] = objective.model_dump().get("rewards")
    return {key: json.dumps(value, sort_keys=True) for key, value in settings.items()}
