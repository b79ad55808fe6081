"""Scores a model on a bounded sample, and decides whether its export has kept what the run learned."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from raytrain_app.data.batching.sampler import sampler_for
from raytrain_app.data.examples import Example, micro_batch_groups
from raytrain_app.objectives.step import Tally
from raytrain_app.training.evaluation.evaluator import eval_batches
from raytrain_app.training.measuring import begin_step, totals_of
from raytrain_app.training.metrics.history import History
from raytrain_app.training.online.evaluation import evaluated_groups
from raytrain_app.training.online.metrics import of_evaluation
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Worker

MOST_ROWS = 64
_PARTS = 8  # of the sample, whose spread tells a real loss from the noise of rounding
_SHARE_OF_GAIN = 0.05  # that an export may lose
_SHARE_OF_LOSS = 0.001  # that it may lose in any case, since a run may have gained nothing


@dataclass(frozen=True)
class Sample:
    data: str  # eval or train
    rows: list[int]

    @classmethod
    def of(cls, spec: RunSpec) -> "Sample":
        """Returns rows from all over the eval set, or else the first step's."""
        # An objective that compares a batch's rows with each other has reference values only for the run's own batches.
        needs_whole_batch = spec.job.objective_settings.extra_passes > 0
        if spec.eval is not None:
            count = sum(spec.eval.rows_by_source())
            if not needs_whole_batch or (count <= MOST_ROWS and len(eval_batches(spec.job, spec.eval)) == 1):
                return cls("eval", np.linspace(0, count - 1, min(count, MOST_ROWS)).round().astype(int).tolist())
        assert spec.train is not None
        rows = list(sampler_for(spec.job, spec.train.rows_by_source()).rows(1))
        return cls("train", rows if needs_whole_batch else rows[:MOST_ROWS])

    def examples(self, spec: RunSpec) -> list[Example]:
        examples = spec.eval if self.data == "eval" else spec.train
        assert examples is not None
        return examples.take_rows(self.rows)

    def gain(self, history: History, trained: "SampleScores") -> float:
        """Returns how far the main metric has moved in training. `history` ends at the exported step."""
        if self.data == "eval":
            first = history.initial.get(f"eval_{trained.main}")
            last = history.lines[-1].get(f"eval_{trained.main}")
        else:
            first = history.lines[0][trained.main]
            last = trained.metrics[trained.main]
        return 0.0 if first is None or last is None else abs(first - last)


@dataclass(frozen=True)
class SampleScores:
    metrics: dict[str, float]
    losses: NDArray[np.float64]  # [parts]: each part's summed loss
    denominators: NDArray[np.float64]  # [parts]
    main: str = "loss"  # the metric that the parts add up to; they hold a reward negated

    @property
    def loss(self) -> float:
        return float(self.losses.sum() / self.denominators.sum())


@torch.no_grad()
def score(worker: Worker, examples: list[Example], in_parts: bool = True) -> SampleScores:
    """Returns the objective's loss and metrics, or an online objective's rewards. This is a collective."""
    if worker.job.online:
        return _rewards(worker, examples)
    objective = worker.spec.objective
    engine = worker.engine
    tally = Tally()
    groups = micro_batch_groups(examples)
    count = min(_PARTS, len(groups)) if in_parts else 1
    parts = [[example for group in groups[first::count] for example in group] for first in range(count)]
    with worker.watched():
        loss_of = partial(objective.loss, step=begin_step(worker, examples, 1.0, tally))
        with engine.evaluating():
            sums = []
            for part in parts:
                by_pack = [engine.forward(pack, loss_of) for pack in engine.packs(part)]
                sums.append(worker.sum_losses(by_pack))
    losses = worker.mesh.gather_from_device(*sums).sum(0).numpy()
    denominators = np.array([objective.denominator(part) for part in parts], np.float64)
    loss = float(losses.sum() / denominators.sum())
    totals = totals_of(worker, tally)
    metrics = {"loss": loss, **objective.metrics(totals), **objective.eval_metrics(totals, loss)}
    return SampleScores(metrics, losses, denominators)


def _rewards(worker: Worker, prompts: list[Example]) -> SampleScores:
    with worker.watched():
        groups = evaluated_groups(worker, prompts, worker.job.train.steps)
    losses = np.array([-(group.scores.totals[0] or 0.0) for group in groups])
    return SampleScores(of_evaluation(groups), losses, np.ones_like(losses), "reward")


def falls_short(exported: SampleScores, trained: SampleScores, gain: float) -> bool:
    """Tells whether the export's loss is higher than is allowed, by more than two standard errors."""
    lost = exported.loss - trained.loss
    if not math.isfinite(lost):
        return math.isfinite(trained.loss)
    allowed = max(_SHARE_OF_GAIN * gain, _SHARE_OF_LOSS * abs(trained.loss))
    residuals = exported.losses - trained.losses - lost * trained.denominators
    parts = len(residuals)
    standard_error = math.sqrt((residuals**2).sum() * parts / max(1, parts - 1)) / trained.denominators.sum()
    return lost > allowed + 2 * standard_error
