"""Values that all ranks work out together: of whole examples, and of an objective's metrics. Each is a collective."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from raytrain_app.data.examples import IGNORED, Example
from raytrain_app.objectives.outputs import OfOutputs
from raytrain_app.objectives.step import Confusion, Step, Tally, Totals, reference_values
from raytrain_app.parallel.mesh import all_gather_objects
from raytrain_app.training.worker import Worker


@torch.no_grad()
def measure_examples(worker: Worker, examples: Sequence[Example], values_of: OfOutputs) -> NDArray[np.float64]:
    """Returns a value for each example, such as its log-probability, with dropout off."""
    engine, index_of = worker.engine, {example: index for index, example in enumerate(examples)}
    with engine.evaluating():
        computed = [(pack, engine.forward(pack, values_of)) for pack in engine.packs(examples)]
    local = [pair for pack, values in computed for pair in zip(map(index_of.get, pack), values.tolist(), strict=False)]
    found = dict(pair for pairs in all_gather_objects(local, worker.mesh.host_group) for pair in pairs)
    return np.array([found[index_of[example]] for example in examples])


def log_probabilities(worker: Worker, examples: Sequence[Example]) -> NDArray[np.float64]:
    return measure_examples(worker, examples, lambda outputs: outputs.token_log_probabilities().sum_by_example())


def begin_step(worker: Worker, examples: Sequence[Example], scale: float, tally: Tally) -> Step:
    """Measures what the objective has to know of a whole step before its first micro-batch."""
    kl_examples = worker.spec.objective.kl_examples(examples)
    log_ratios = np.zeros(0)
    if kl_examples:
        log_ratios = log_probabilities(worker, kl_examples) - reference_values(worker.references, kl_examples)
    return Step(scale, worker.references, log_ratios, tally)


def _confusion(worker: Worker, tallies: Sequence[Tally]) -> Confusion:
    """Counts all ranks' predictions. The ranks of a context group have made the same ones."""
    if not tallies[0].predictions:
        return Counter()
    batches = (batch for tally in tallies for batch in tally.predictions)  # on XLA, reading them is a collective
    pairs = (pair for labels, classes in batches for pair in zip(labels.tolist(), classes.tolist(), strict=True))
    local = Counter(pair for pair in pairs if pair[0] != IGNORED and worker.mesh.context_rank == 0)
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
    counts = worker.mesh.gather(*(sum(tally.counts[name] for tally in tallies) for name in names)).sum(0).tolist()
    return {name: total / count for name, total, count in zip(names, totals, counts, strict=True) if count}
