"""The outcome of a sweep, read from its runs' folders: the trials in the order of their scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import JsonValue

from raytrain_app.errors import either
from raytrain_app.reporting.best_score import BestScore, differing_keys, rankings, read_best_score
from raytrain_app.reporting.run_state import RunState
from raytrain_app.run.folder import RunFolder
from raytrain_app.storage.location import storage_errors
from raytrain_app.tools.sweep.history import has_diverged
from raytrain_app.tools.sweep.trials import Sweep, Trial

TrialState = Literal["finished", "running", "stopped", "diverged", "failed"]


@dataclass(frozen=True)
class TrialResult:
    name: str
    folder: str
    values: dict[str, JsonValue]  # of the swept keys
    state: TrialState
    reason: str | None = None  # why it has not finished
    rank: int | None = None  # from 1, among the finished trials whose scores measure the same thing
    metric: str | None = None
    score: float | None = None  # the best of the run's evaluations
    step: int | None = None  # of that evaluation
    exported_step: int | None = None


@dataclass(frozen=True)
class SweepResult:
    """`best` is the folder of the best finished run. It is None if none finished, or if they can't be compared."""

    best: str | None
    page: str | None  # the comparison
    not_comparable: list[str]  # the keys because of which the finished trials' scores measure different things
    trials: list[TrialResult]  # the best first


def read_result(sweep: Sweep, errors: Mapping[str, str]) -> SweepResult:
    """Ranks the trials. `errors` has the message of each that failed, by name, since some fail without a folder."""
    read = [_read_trial(trial, errors.get(trial.job.name)) for trial in sweep.trials]
    finished = [score if trial.state == "finished" else None for trial, score in read]
    groups = rankings(finished)
    ranked = [replace(read[at][0], rank=rank) for group in groups for rank, at in enumerate(group, 1)]
    others = [trial for (trial, _), score in zip(read, finished, strict=True) if score is None]
    best = ranked[0].folder if len(groups) == 1 else None
    return SweepResult(best, None, differing_keys(list(filter(None, finished))), [*ranked, *others])


def why_not_comparable(keys: Sequence[str]) -> str:
    """Says which keys keep the trials' scores from being compared, and what would make them comparable."""
    advice = "set eval.best to a metric that does not depend on that, such as exact_match or accuracy"
    if any(key.startswith("data.") and key != "data.targets" for key in keys):
        advice = "give them the same rows as data.eval"
    elif any(key.endswith(".rewards") for key in keys):
        advice = "score them all with the same sampling.rewards"
    elif any(key.startswith("eval.") or key == "objective.kind" for key in keys):
        advice = "give them one objective and one eval.best, or compare their exports with raytrain evaluate"
    return f"The scores of trials that differ in {either(keys)} measure different things; to rank them all, {advice}."


def _read_trial(trial: Trial, error: str | None) -> tuple[TrialResult, BestScore | None]:
    folder = RunFolder.of(trial.job)
    result = TrialResult(trial.job.name, str(folder.path), trial.values, "failed", error)
    if not folder.stored():
        return result, None
    with storage_errors(folder.path):
        has_ended_badly = has_diverged(folder)
        run = RunState.read(folder.path)
    if error and not has_ended_badly:  # under --fresh, the folder may still hold the run that was to be replaced
        return result, None
    result = replace(result, state="diverged" if has_ended_badly else run.state, reason=error or run.reason)
    finished = folder.result()
    if finished:
        result = replace(result, exported_step=finished.metrics.get("exported_step", run.step))
    score = read_best_score(str(folder.path))
    if score:
        result = replace(result, metric=score.metric, score=score.value, step=score.step)
    return result, score
