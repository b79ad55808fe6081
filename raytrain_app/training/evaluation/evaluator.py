"""Evaluation, spread over the workers, with each example counted once."""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from raytrain_app.config.schema.data import listed
from raytrain_app.config.schema.job import Job
from raytrain_app.data.dataset import Examples
from raytrain_app.data.examples import JOINING_ROLES
from raytrain_app.objectives.step import Tally
from raytrain_app.parallel.mesh import on_rank_zero
from raytrain_app.run.folder import to_json
from raytrain_app.training.evaluation.jackknife import Groups, means_without_each
from raytrain_app.training.evaluation.own_metrics import MetricError
from raytrain_app.training.evaluation.replies import EvalReplies
from raytrain_app.training.evaluation.scores import Generation
from raytrain_app.training.measuring import begin_step, totals_of
from raytrain_app.training.online.evaluation import EvalRollouts
from raytrain_app.training.worker import Worker

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    generations: list[Generation]
    details: dict[str, dict[str, Any]] = field(default_factory=dict)  # see `Objective.eval_details`
    left_out: list[dict[str, float]] = field(default_factory=list)  # the metrics without each group of rows in turn

    def generations_as_jsonl(self) -> str:
        lines = ({key: value for key, value in asdict(each).items() if value is not None} for each in self.generations)
        return "".join(to_json(line) + "\n" for line in lines)


@dataclass(frozen=True)
class _Sums:
    loss: float
    denominator: float
    tally: Tally


_Scorer = EvalReplies | EvalRollouts


@torch.no_grad()
def evaluate(
    worker: Worker, before_own_metrics: Callable[[], None] | None = None, step: int = 0, groups: Groups | None = None
) -> Evaluation | None:
    """Evaluates the model, or returns None if the job has no eval data. This is a collective.

    Given each example's group, it also works out the metrics without each group in turn.
    """
    examples = worker.spec.eval
    if examples is None:
        return None
    parts = _parts_by_name(worker.job, examples)
    group_of = np.zeros(len(examples), np.int8) if groups is None else groups
    before_users_code = before_own_metrics or (lambda: None)
    replies: _Scorer | None
    sums: dict[str | None, dict[int, _Sums]] = {}
    if worker.job.online:  # its rows have no replies, and so no loss
        before_users_code()
        with worker.watched():
            replies = EvalRollouts(worker, examples, step)
    else:
        with worker.engine.evaluating(), worker.watched():
            sums = {name: _sums(worker, examples, numbers, group_of) for name, numbers in parts.items()}
            is_finite = all(math.isfinite(each.loss) for of_part in sums.values() for each in of_part.values())
            replies = EvalReplies(worker, examples) if worker.spec.generates and is_finite else None
        if replies and (worker.spec.own_metrics or worker.spec.rewards):
            before_users_code()
        if replies:
            replies.apply_rewards(step)

    measured = _Measured(worker, parts, group_of, sums, replies)
    metrics = measured.metrics()
    details = {}
    if sums:
        tallies = (each.tally for of_part in sums.values() for each in of_part.values())
        details = worker.spec.objective.eval_details(totals_of(worker, *tallies))
    left_out = [] if groups is None else measured.without_each_group(metrics)
    return Evaluation(metrics, replies.generations() if replies else [], details, left_out)


@dataclass(frozen=True)
class _Measured:
    """What the model did on the eval set, from which the metrics of any of its groups follow, as collectives."""

    worker: Worker
    parts: dict[str | None, list[int]]
    group_of: Groups
    sums: dict[str | None, dict[int, _Sums]]  # by part, and then by group
    replies: _Scorer | None

    def metrics(self, without: int | None = None) -> dict[str, float]:
        """Returns the metrics of all the examples and of each named source. Without a group, the user's are missing."""
        metrics: dict[str, float] = {}
        for prefix, names in self._prefixes().items():
            for key, value in self._of_parts(names, without).items():
                if prefix + key in metrics:
                    raise MetricError(
                        f"eval.metrics: {names[0]}_{key} names both a metric and the {key} of the source {names[0]}; "
                        "rename one."
                    )
                metrics[prefix + key] = value
        return metrics

    def without_each_group(self, whole: dict[str, float]) -> list[dict[str, float]]:
        groups = range(int(self.group_of.max()) + 1)
        left_out = [self.metrics(without=group) for group in groups]
        if self.replies and self.worker.spec.own_metrics:
            own = on_rank_zero(lambda: self._own_without_each_group(whole, groups))
            for name, values in own.items():
                for metrics, value in zip(left_out, values, strict=True):
                    metrics[name] = value
        return left_out

    def _own_without_each_group(self, whole: dict[str, float], groups: range) -> dict[str, list[float]]:
        """Calls the user's metrics on each group alone. They may be costly, and so see each reply only once more."""
        assert self.replies
        found = {}
        for prefix, names in self._prefixes().items():
            numbers = self._numbers(names)
            by_group = [numbers[self.group_of[numbers] == group].tolist() for group in groups]
            with suppress(MetricError):  # a metric may need more rows than a group has
                scores = [self.replies.own_scores(each, ()) if each else {} for each in by_group]
                for key in {key for each in scores for key in each if prefix + key in whole}:
                    sizes = [len(each) * (key in score) for each, score in zip(by_group, scores, strict=True)]
                    values = means_without_each(whole[prefix + key], [each.get(key, 0) for each in scores], sizes)
                    if values:
                        found[prefix + key] = values
        return found

    def _prefixes(self) -> dict[str, list[str | None]]:
        return {"eval_": list(self.parts)} | {f"eval_{name}_": [name] for name in self.parts if name}

    def _numbers(self, names: list[str | None]) -> NDArray[np.intp]:
        return np.sort(np.concatenate([self.parts[name] for name in names]))

    def _of_parts(self, names: list[str | None], without: int | None) -> dict[str, float]:
        numbers = self._numbers(names)
        kept = numbers[self.group_of[numbers] != without].tolist()
        if not kept:
            return {}
        sums = [each for name in names for group, each in self.sums.get(name, {}).items() if group != without]
        metrics = _loss_metrics(self.worker, sums) if sums else {}
        replies = self.replies
        if replies is None:
            return metrics

        def with_scores() -> dict[str, float]:
            built_in = metrics | replies.scores(kept)
            return built_in | replies.own_scores(kept, built_in) if without is None else built_in

        return on_rank_zero(with_scores)


def _loss_metrics(worker: Worker, sums: Collection[_Sums]) -> dict[str, float]:
    objective = worker.spec.objective
    loss = sum(each.loss for each in sums) / sum(each.denominator for each in sums)
    totals = totals_of(worker, *(each.tally for each in sums))
    return {"loss": loss, **objective.metrics(totals), **objective.eval_metrics(totals, loss)}


def eval_batches(job: Job, examples: Examples) -> list[list[int]]:
    """Returns the numbers of the examples that an evaluation takes together, as training takes a step's."""
    return [batch for numbers in _parts_by_name(job, examples).values() for batch in _batches(examples, numbers)]


def _parts_by_name(job: Job, examples: Examples) -> dict[str | None, list[int]]:
    """Returns the examples of each named source, and under None all the others."""
    sources = listed(job.data.eval or job.data.train)
    parts: dict[str | None, list[int]] = {}
    for number, source in enumerate(examples.sources().tolist()):
        parts.setdefault(sources[source].name, []).append(number)
    return parts


def _batches(examples: Examples, numbers: list[int]) -> list[list[int]]:
    """Cuts the examples into batches, but never inside a preference pair."""
    cuts = np.flatnonzero(~np.isin(examples.roles()[numbers], JOINING_ROLES))[::_ROWS_AT_ONCE]
    return [batch.tolist() for batch in np.split(np.array(numbers), cuts[1:])]


def _sums(worker: Worker, examples: Examples, numbers: list[int], group_of: Groups) -> dict[int, _Sums]:
    """Returns the sums of each group that these examples have."""
    objective = worker.spec.objective
    groups = np.unique(group_of[numbers]).tolist()
    tallies = {group: Tally() for group in groups}
    totals = {group: torch.zeros((), dtype=torch.float64, device=worker.mesh.device) for group in groups}
    denominators = dict.fromkeys(groups, 0.0)
    for of_batch in _batches(examples, numbers):
        batch = examples.take(of_batch)
        step = begin_step(worker, batch, 1.0, Tally())
        for group in np.unique(group_of[of_batch]).tolist():
            members = list(compress(batch, group_of[of_batch] == group))
            denominators[group] += objective.denominator(members)
            loss_of = partial(objective.loss, step=replace(step, tally=tallies[group]))
            losses = [worker.engine.forward(pack, loss_of) for pack in worker.engine.packs(members)]
            totals[group] += worker.sum_losses(losses)
    gathered = worker.mesh.gather_from_device(*totals.values()).sum(0).tolist()
    return {
        group: _Sums(loss, denominators[group], tallies[group]) for group, loss in zip(groups, gathered, strict=True)
    }
