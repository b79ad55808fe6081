"""Notices a step whose loss spikes, and names the rows that have the highest loss in it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from statistics import median

from raytrain_app.data.examples import Example
from raytrain_app.reporting.amounts import figure
from raytrain_app.reporting.events import Notice
from raytrain_app.reporting.stored_run import Line
from raytrain_app.run.folder import finite
from raytrain_app.training.measuring import judge_rows
from raytrain_app.training.worker import Worker

_WINDOW = 20  # steps
_FEWEST_STEPS = 4
_DEVIATIONS = 6  # median absolute deviations, or about four standard ones
_LEAST_RISE = 0.5  # of the usual loss
_NEGLIGIBLE = 0.2  # a smaller rise is no spike, however close to 0 the loss has come
_ROWS_NAMED = 3


def is_spike(loss: float, earlier: Sequence[float]) -> bool:
    """Tells whether a loss is not finite, or is far above the finite ones of the steps before it."""
    if not math.isfinite(loss):
        return True
    if len(earlier) < _FEWEST_STEPS:
        return False
    usual = median(earlier)
    spread = median(abs(each - usual) for each in earlier)
    return loss - usual > max(_DEVIATIONS * spread, _LEAST_RISE * abs(usual), _NEGLIGIBLE)


@dataclass
class SpikeWatch:
    """Watches one step. Every rank has the same losses, so all of them look for its worst rows together."""

    worker: Worker
    lines: Sequence[Line]  # of the steps before it
    examples: Sequence[Example]
    metrics: Line = field(default_factory=dict)

    def check(self, loss: float) -> None:
        """Call this before the update, while the model is the one that had this loss."""
        worker = self.worker
        # The loss of sampled replies says nothing about their rows.
        if worker.job.online or not worker.engine.measures_examples:
            return
        earlier = [line["loss"] for line in self.lines[-_WINDOW:] if line["loss"] is not None]
        if not is_spike(loss, earlier):
            return
        rows = [list(row) for _, row in groupby(self.examples, lambda example: example.place)]
        losses = {row[0].place: judged.loss for row, judged in zip(rows, judge_rows(worker, rows), strict=True)}
        by_loss = sorted(losses, key=lambda place: -losses[place] if math.isfinite(losses[place]) else -math.inf)
        worst = [finite({"row": place, "loss": losses[place]}) for place in by_loss[:_ROWS_NAMED]]
        self.metrics = {"worst_rows": worst}
        usual = f", after about {figure(median(earlier))}" if earlier else ""
        named = "; ".join(f"{each['row']} ({figure(each['loss'])})" for each in worst)
        shown = figure(loss if math.isfinite(loss) else None)
        worker.report(Notice(f"The loss of step {len(self.lines) + 1} is {shown}{usual}. Its worst rows: {named}."))
