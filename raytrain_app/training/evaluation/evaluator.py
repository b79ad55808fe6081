"""Evaluation, spread over the workers, with each example counted once."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass

import torch

from raytrain_app.data.examples import Examples
from raytrain_app.job.run_folder import to_json
from raytrain_app.job.schema import SourceSection, listed
from raytrain_app.parallel.mesh import on_rank_zero
from raytrain_app.reporting.scores import Generation
from raytrain_app.training.evaluation.replies import Replies
from raytrain_app.training.watchdog import watched
from raytrain_app.training.worker import Worker

_EXAMPLES_AT_ONCE = 4096


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    generations: list[Generation]

    def generations_as_jsonl(self) -> str:
        return "".join(to_json(asdict(generation)) + "\n" for generation in self.generations)


@torch.no_grad()
def evaluate(worker: Worker) -> Evaluation | None:
    """Evaluates the model, or returns None if the job has no eval data. This is a collective."""
    examples, job = worker.spec.eval, worker.job
    if examples is None:
        return None
    parts = _parts_by_name(examples, listed(job.data.eval or job.data.train))
    with worker.engine.evaluating(), watched(worker.engine.model):
        sums = {name: _summed_loss(worker, examples, numbers) for name, numbers in parts.items()}
        total, denominator = map(sum, zip(*sums.values(), strict=True))
        replies = Replies(worker, examples) if worker.spec.generates and math.isfinite(total) else None

    def measured(loss: float, numbers: Iterable[int]) -> dict[str, float]:
        scores = on_rank_zero(lambda: replies.scores(numbers)) if replies else {}
        return {"loss": loss, **worker.spec.objective.metrics(loss), **scores}

    everything = range(len(examples))
    metrics = {f"eval_{key}": value for key, value in measured(total / denominator, everything).items()}
    for name in filter(None, parts):
        alone = measured(sums[name][0] / sums[name][1], parts[name])
        metrics |= {f"eval_{name}_{key}": value for key, value in alone.items()}
    return Evaluation(metrics, replies.to(everything) if replies else [])


def _parts_by_name(examples: Examples, sources: list[SourceSection]) -> dict[str | None, list[int]]:
    """Returns the examples of each named source, and under None all the others."""
    parts: dict[str | None, list[int]] = {}
    for number, source in enumerate(examples.sources().tolist()):
        parts.setdefault(sources[source].name, []).append(number)
    return parts


def _summed_loss(worker: Worker, examples: Examples, numbers: list[int]) -> tuple[float, float]:
    """Returns the examples' summed loss, and what it is divided by."""
    total = torch.zeros((), dtype=torch.float64, device=worker.mesh.device)
    denominator = 0.0
    for start in range(0, len(numbers), _EXAMPLES_AT_ONCE):
        chunk = examples.take(numbers[start : start + _EXAMPLES_AT_ONCE])
        denominator += worker.spec.objective.denominator(chunk)
        total += worker.sum_losses([worker.engine.forward(pack) for pack in worker.engine.packs(chunk)])
    return worker.mesh.gather_from_device(total).sum().item(), denominator
