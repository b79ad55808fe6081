"""Regression: the squared error of each row's score, or the mean over its scores."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raytrain_app.data.examples import Example
from raytrain_app.data.tokenize.class_rows import encode_scored
from raytrain_app.objectives.base import PREDICTION, Columns, TrainedModel
from raytrain_app.objectives.classify.objective import Classify
from raytrain_app.objectives.step import Outcome, Totals
from raytrain_app.parallel.transfer import to_device

Scores = NDArray[np.float64]


class Regression(Classify):
    encode_row = staticmethod(encode_scored)

    def row_losses(self, logits: Tensor, examples: Sequence[Example]) -> Tensor:
        blank = np.zeros(logits.shape[1], np.float32)
        scores = np.stack([blank if example.scores is None else example.scores for example in examples])
        return (logits - to_device(scores, logits.device, torch.float32)).square().mean(-1)

    def predicted(self, logits: Tensor) -> Tensor:
        return logits

    def outcome(self, example: Example, predicted: NDArray[Any]) -> Outcome:
        assert example.scores is not None
        return tuple(example.scores.tolist()), tuple(predicted.tolist())

    def metrics(self, totals: Totals) -> dict[str, float]:
        return totals.means | {"mae": fmean(np.abs(labels - found).mean() for labels, found in _by_output(totals))}

    def eval_metrics(self, totals: Totals, loss: float) -> dict[str, float]:
        """With several scores, a correlation is the mean of theirs."""
        outputs = _by_output(totals)
        return {
            "rmse": fmean(np.square(labels - found).mean() for labels, found in outputs) ** 0.5,
            "pearson": fmean(_correlation(labels, found) for labels, found in outputs),
            "spearman": fmean(_correlation(_ranks(labels), _ranks(found)) for labels, found in outputs),
        }

    def predict(self, model: TrainedModel, rows: Mapping[int, Sequence[Example]]) -> dict[int, Columns]:
        """Gives each row its score, or the list of its scores."""
        found = model.measure([row[0] for row in rows.values()], lambda outputs: outputs.pooled_logits())
        predictions = found[:, 0] if found.shape[1] == 1 else found
        return {number: {PREDICTION: scores} for number, scores in zip(rows, predictions.tolist(), strict=True)}


def _by_output(totals: Totals) -> Scores:
    """Returns the labels and the predictions of each output: [outputs, 2, rows]."""
    return np.array(list(totals.confusion.elements())).T


def _correlation(first: Scores, second: Scores) -> float:
    """Returns Pearson's correlation. It is taken to be 0 if either side is constant, so that it always ranks."""
    if not np.ptp(first) or not np.ptp(second):
        return 0.0
    return float(np.corrcoef(first, second)[0, 1])


def _ranks(values: Scores) -> Scores:
    """Ranks the values. Equal ones share the mean of their ranks."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[groups]
