"""Multi-label classification: the binary cross-entropy of each class, averaged over the classes."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from raytrain_app.data.examples import Example
from raytrain_app.data.tokenize.class_rows import encode_multi_label
from raytrain_app.objectives.base import PREDICTION, SAME_LABEL, Columns, TrainedModel
from raytrain_app.objectives.classify.objective import PROBABILITY, Classify
from raytrain_app.objectives.step import Confusion, Outcome, Totals
from raytrain_app.parallel.transfer import to_device


class MultiLabel(Classify):
    """A row is predicted to have each class whose probability is above one half."""

    encode_row = staticmethod(encode_multi_label)

    def row_losses(self, logits: Tensor, examples: Sequence[Example]) -> Tensor:
        return _class_losses(logits, examples).mean(-1)

    def likelier_classes(self, logits: Tensor, examples: Sequence[Example]) -> Tensor:
        worst, classes = _class_losses(logits, examples).max(-1)
        return torch.where(worst > math.log(2), classes, SAME_LABEL)

    def likelier_label(self, row: Sequence[Example], number: int) -> object:
        """Returns the row's classes, with the one that the model most disagrees about added or taken out."""
        assert row[0].class_set is not None
        return [self.written_names[index] for index in sorted({*row[0].class_set.tolist()} ^ {number})]

    def predicted(self, logits: Tensor) -> Tensor:
        return logits > 0

    def outcome(self, example: Example, predicted: NDArray[Any]) -> Outcome:
        assert example.class_set is not None
        return frozenset(example.class_set.tolist()), frozenset(np.flatnonzero(predicted).tolist())

    def metrics(self, totals: Totals) -> dict[str, float]:
        """A row is accurate if it has exactly the right classes."""
        right = sum(count for (label, predicted), count in totals.confusion.items() if label == predicted)
        hits, occurrences = _by_class(totals.confusion)
        micro_f1 = 2 * hits.total() / max(1, occurrences.total())
        return totals.means | {"accuracy": right / totals.confusion.total(), "micro_f1": micro_f1}

    def eval_metrics(self, totals: Totals, loss: float) -> dict[str, float]:
        """Returns the macro F1 over the classes that occur or are predicted."""
        hits, occurrences = _by_class(totals.confusion)
        scores = [2 * hits[index] / count for index, count in occurrences.items()]
        return {"macro_f1": fmean(scores) if scores else 0.0}

    def predict(self, model: TrainedModel, rows: Mapping[int, Sequence[Example]]) -> dict[int, Columns]:
        """Gives each row the list of its classes, the likeliest first, and the list of their probabilities."""
        found = model.measure([row[0] for row in rows.values()], lambda outputs: outputs.pooled_logits().sigmoid())
        return dict(zip(rows, map(self._columns, found), strict=True))

    def _columns(self, probabilities: NDArray[np.float64]) -> Columns:
        ranked = np.argsort(-probabilities, kind="stable")
        chosen = ranked[probabilities[ranked] > 0.5]
        names = [self.written_names[index] for index in chosen]
        top = self.top_classes(ranked.tolist(), probabilities[ranked].tolist())
        return {PREDICTION: names, PROBABILITY: probabilities[chosen].tolist()} | top


def _class_losses(logits: Tensor, examples: Sequence[Example]) -> Tensor:
    """Returns the binary cross-entropy of each class: [examples, classes]."""
    multi_hot = np.zeros(logits.shape, np.float32)
    for row, example in zip(multi_hot, examples, strict=True):
        if example.class_set is not None:
            row[example.class_set] = 1
    targets = to_device(multi_hot, logits.device, torch.float32)
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none")


def _by_class(confusion: Confusion) -> tuple[Counter[int], Counter[int]]:
    """Returns each class's true positives, and how often it is a label plus how often it is predicted."""
    hits: Counter[int] = Counter()
    occurrences: Counter[int] = Counter()
    for (label, predicted), count in confusion.items():
        hits.update(dict.fromkeys(label & predicted, count))
        occurrences.update(dict.fromkeys(label, count))
        occurrences.update(dict.fromkeys(predicted, count))
    return hits, occurrences
