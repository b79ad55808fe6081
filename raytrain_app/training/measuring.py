"""Collectives that work out values of whole examples, and a step's loss function and metrics."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from raytrain_app.data.examples import Example, by_reply
from raytrain_app.objectives.base import SAME_LABEL
from raytrain_app.objectives.outputs import OfOutputs
from raytrain_app.objectives.step import Confusion, Step, Tally, Totals, reference_values
from raytrain_app.parallel.mesh import all_gather_objects
from raytrain_app.training.experts.routing import load_metrics, with_routing
from raytrain_app.training.worker import Worker


@torch.no_grad()
def measure_examples(worker: Worker, examples: Sequence[Example], values_of: OfOutputs) -> NDArray[np.float64]:
    """Returns a value for each example, such as its log-probability, with dropout off."""
    engine = worker.engine
    index_of = {example: index for index, example in enumerate(examples)}
    with engine.evaluating():
        computed = [(pack, engine.forward(pack, values_of)) for pack in engine.packs(examples)]
    local: dict[int | None, float | list[float]] = {}
    for pack, values in computed:
        local.update(zip(map(index_of.get, pack), values.tolist(), strict=False))
    by_rank = all_gather_objects(local, worker.mesh.host_group)
    found = {index: value for of_rank in by_rank for index, value in of_rank.items()}
    return np.array([found[index_of[example]] for example in examples])


def log_probabilities(worker: Worker, examples: Sequence[Example]) -> NDArray[np.float64]:
    return measure_examples(worker, examples, lambda outputs: outputs.token_log_probabilities().sum_by_example())


class RowJudgement(NamedTuple):
    loss: float
    likelier_label: object  # None if the model agrees with the row, or the row has no label


def judge_rows(worker: Worker, rows: Sequence[Sequence[Example]]) -> list[RowJudgement]:
    """Returns each row's own loss, with dropout off. Any KL baseline is 0, since it would depend on the other rows."""
    objective = worker.spec.objective
    step = Step(1.0, worker.references, np.zeros(1), Tally())
    examples = [example for row in rows for example in row]
    values = measure_examples(worker, examples, partial(objective.judge_examples, step=step))
    judged = []
    for row, of_row in zip(rows, np.split(values, np.cumsum([len(row) for row in rows])[:-1]), strict=True):
        label = int(of_row[0, 1])
        loss = float(of_row[:, 0].sum()) / max(1, objective.denominator(row))
        judged.append(RowJudgement(loss, None if label == SAME_LABEL else objective.likelier_label(row, label)))
    return judged


def begin_step(worker: Worker, examples: Sequence[Example], scale: float, tally: Tally) -> Step:
    """Measures what the objective has to know of a whole step before its first micro-batch."""
    kl_examples = worker.spec.objective.kl_examples(examples)
    log_ratios = np.zeros(0)
    if kl_examples:
        log_ratios = log_probabilities(worker, kl_examples) - reference_values(worker.references, kl_examples)
    targets = sum(example.targets for example in examples)
    return Step(scale, worker.references, log_ratios, tally, len(by_reply(examples)), targets)


def training_loss(worker: Worker, examples: Sequence[Example], scale: float, tally: Tally) -> OfOutputs:
    """Returns the function that gives a micro-batch's part of `scale` times the step's loss."""
    objective = worker.spec.objective
    step = begin_step(worker, examples, scale / objective.denominator(examples), tally)
    return with_routing(worker, partial(objective.loss, step=step), examples, scale, tally)


def training_metrics(worker: Worker, tally: Tally) -> dict[str, float]:
    """Returns a step's metrics, from what `training_loss` has recorded on all ranks."""
    return worker.spec.objective.metrics(totals_of(worker, tally)) | load_metrics(worker, tally)


def _confusion(worker: Worker, tallies: Sequence[Tally]) -> Confusion:
    """Counts all ranks' predictions. The ranks of a context group have made the same ones."""
    if not tallies[0].outcomes:
        return Counter()
    local: Confusion = Counter()
    for tally in tallies:
        for read_outcomes in tally.outcomes:
            outcomes = read_outcomes()  # on every rank, since reading an engine's tensor may be a collective
            if worker.mesh.context_rank == 0:
                local.update(outcomes)
    return sum(all_gather_objects(local, worker.mesh.host_group), Counter())


def totals_of(worker: Worker, *tallies: Tally) -> Totals:
    """Adds up these tallies, and those of all other ranks."""
    return Totals(_means(worker, tallies), _confusion(worker, tallies))


def _means(worker: Worker, tallies: Sequence[Tally]) -> dict[str, float]:
    names = list(tallies[0].sums)
    if not names:
        return {}
    sums = [torch.stack([tally.sums[name] for tally in tallies]).sum() for name in names]
    totals = worker.mesh.gather_from_device(*sums).sum(0).tolist()
    local_counts = [sum(tally.counts[name] for tally in tallies) for name in names]
    counts = worker.mesh.gather(*local_counts).sum(0).tolist()
    counts = [1 if name in tallies[0].summed else count for name, count in zip(names, counts, strict=True)]
    return {name: total / count for name, total, count in zip(names, totals, counts, strict=True) if count}
