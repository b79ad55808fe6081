"""A run's best eval score, and the ranking of runs by it. Only scores that measure the same thing are ranked."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from raytrain_app.config.schema.job import Job, meanings_of_best
from raytrain_app.run.folder import RunFolder
from raytrain_app.storage.location import storage_errors

# The metrics whose scale the objective's settings decide. DPO's loss and margins, for example, follow its beta.
_SCALED_BY_THE_OBJECTIVE = ("loss", "kl", "rewards/margins", "rewards/chosen", "rewards/rejected")


@dataclass(frozen=True)
class BestScore:
    metric: str  # as `eval.best` names it, without `eval_`
    value: float
    step: int
    direction: Literal["min", "max"]
    basis: dict[str, str]  # the settings that decide what the score measures, by key

    @property
    def sort_key(self) -> float:
        """A number that is lower for a better score."""
        return self.value if self.direction == "min" else -self.value


def read_best_score(run: str) -> BestScore | None:
    """Returns the best score of the run in a folder, finished or not, or None if no step has been evaluated."""
    folder, job, _ = RunFolder.find(run)
    with storage_errors(folder.path):
        content = folder.metrics.read_bytes() if folder.metrics.exists() else b""
    return best_score(job, evaluated_lines(content))


def evaluated_lines(metrics_file: bytes) -> list[dict[str, object]]:
    """Parses only the lines of metrics.jsonl that have an evaluation, and skips those that are damaged."""
    lines = []
    for text in metrics_file.splitlines():
        if b'"eval_' in text:
            try:
                lines.append(dict(json.loads(text)))
            except (ValueError, TypeError):
                continue
    return lines


def best_score(job: Job, lines: Iterable[Mapping[str, object]]) -> BestScore | None:
    """Returns the best of the steps' `eval.best` scores. The earlier step wins a tie, as it does for the export."""
    metric = job.objective_settings.main_metric if job.eval.best == "auto" else job.eval.best
    is_lower_better = job.eval.direction == "min" or (job.eval.direction == "auto" and metric == "loss")
    basis = _basis(job, metric)
    scores = []
    for line in lines:
        value = line.get(f"eval_{metric}")
        step = line.get("step")
        if isinstance(step, int) and isinstance(value, int | float) and abs(value) < math.inf:
            scores.append(BestScore(metric, value, step, "min" if is_lower_better else "max", basis))
    return min(scores, key=lambda score: score.sort_key, default=None)


def differing_keys(scores: Sequence[BestScore]) -> list[str]:
    """Returns the job keys because of which these scores measure different things. If none, they can be ranked."""
    for key, values in (
        ("eval.best", {score.metric for score in scores}),
        ("eval.direction", {score.direction for score in scores}),
    ):
        if len(values) > 1:
            return [key]
    keys = dict.fromkeys(key for score in scores for key in score.basis)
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


def _basis(job: Job, metric: str) -> dict[str, str]:
    data = job.data.model_dump(include={"train", "eval", "eval_fraction"})
    settings = {"data.eval": data["eval"]}
    if not data["eval"]:
        settings |= {"data.train": data["train"], "data.eval_fraction": data["eval_fraction"]}
    names = {metric, *meanings_of_best(job)}
    objective = job.objective_settings
    if not names.isdisjoint(_SCALED_BY_THE_OBJECTIVE):
        settings |= {"objective.kind": objective.kind, "data.targets": job.data.targets}
        settings |= {f"objective.{key}": value for key, value in objective.hyperparameters.items()}
    if not names.isdisjoint(("reward", *job.eval.pass_at)):
        settings["sampling.rewards"] = job.sampling.model_dump()["rewards"]
        settings["objective.rewards"] = objective.model_dump().get("rewards")
    return {key: json.dumps(value, sort_keys=True) for key, value in settings.items()}
