"""Evaluation, spread over the workers, with each example counted once."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from raytrain_app.config.schema.data import listed
from raytrain_app.config.schema.job import Job
from raytrain_app.data.examples import JOINING_ROLES, Examples
from raytrain_app.objectives.step import Tally
from raytrain_app.parallel.mesh import on_rank_zero
from raytrain_app.run.folder import to_json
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

    def generations_as_jsonl(self) -> str:
        lines = ({key: value for key, value in asdict(each).items() if value is not None} for each in self.generations)
        return "".join(to_json(line) + "\n" for line in lines)


@dataclass(frozen=True)
class _Sums:
    loss: float
    denominator: float
    tally: Tally


@torch.no_grad()
def evaluate(worker: Worker, before_own_metrics: Callable[[], None] | None = None, step: int = 0) -> Evaluation | None:
    """Evaluates the model, or returns None if the job has no eval data. This is a collective."""
    examples = worker.spec.eval
    if examples is None:
        return None
    parts = _parts_by_name(worker.job, examples)
    before_users_code = before_own_metrics or (lambda: None)
    replies: EvalReplies | EvalRollouts | None
    sums: dict[str | None, _Sums] = {}
    if worker.job.online:  # its rows have no replies, and so no loss
        before_users_code()
        with worker.watched():
            replies = EvalRollouts(worker, examples, step)
    else:
        sums, replies = _sums_and_replies(worker, examples, parts)
        if replies and (worker.spec.own_metrics or worker.spec.rewards):
            before_users_code()
        if replies:
            replies.apply_rewards(step)

    def measured(names: Collection[str | None], numbers: Iterable[int]) -> dict[str, float]:
        own = _loss_metrics(worker, [sums[name] for name in names]) if sums else {}
        scores = on_rank_zero(lambda: replies.scores(numbers, taken=own)) if replies else {}
        return own | scores

    metrics = {f"eval_{key}": value for key, value in measured(parts, range(len(examples))).items()}
    for name in filter(None, parts):
        for key, value in measured([name], parts[name]).items():
            if f"eval_{name}_{key}" in metrics:
                raise MetricError(
                    f"eval.metrics: {name}_{key} names both a metric and the {key} of the source {name}; rename one."
                )
            metrics[f"eval_{name}_{key}"] = value
    details = {}
    if sums:
        details = worker.spec.objective.eval_details(totals_of(worker, *(each.tally for each in sums.values())))
    return Evaluation(metrics, replies.generations() if replies else [], details)


def _sums_and_replies(
    worker: Worker, examples: Examples, parts: dict[str | None, list[int]]
) -> tuple[dict[str | None, _Sums], EvalReplies | None]:
    with worker.engine.evaluating(), worker.watched():
        sums = {name: _sums(worker, examples, numbers) for name, numbers in parts.items()}
        is_finite = all(math.isfinite(each.loss) for each in sums.values())
        return sums, EvalReplies(worker, examples) if worker.spec.generates and is_finite else None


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


def _sums(worker: Worker, examples: Examples, numbers: list[int]) -> _Sums:
    objective = worker.spec.objective
    tally = Tally()
    total = torch.zeros((), dtype=torch.float64, device=worker.mesh.device)
    denominator = 0.0
    for batch in map(examples.take, _batches(examples, numbers)):
        denominator += objective.denominator(batch)
        loss_of = partial(objective.loss, step=begin_step(worker, batch, 1.0, tally))
        losses = [worker.engine.forward(pack, loss_of) for pack in worker.engine.packs(batch)]
        total += worker.sum_losses(losses)
    return _Sums(worker.mesh.gather_from_device(total).sum().item(), denominator, tally)
