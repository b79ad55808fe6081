"""Single-label classification: the cross-entropy of each row's one class."""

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
from raytrain_app.objectives.base import PREDICTION, SAME_LABEL, Columns, TrainedModel
from raytrain_app.objectives.classify.objective import PROBABILITY, Classify
from raytrain_app.objectives.outputs import Outputs
from raytrain_app.objectives.step import Outcome, Totals
from raytrain_app.parallel.transfer import to_device

_SHOWN_MISTAKES = 10


class SingleLabel(Classify):
    def row_losses(self, logits: Tensor, examples: Sequence[Example]) -> Tensor:
        return F.cross_entropy(logits, _classes(examples, logits.device), reduction="none")

    def likelier_classes(self, logits: Tensor, examples: Sequence[Example]) -> Tensor:
        predicted = self.predicted(logits)
        return torch.where(predicted == _classes(examples, logits.device), SAME_LABEL, predicted)

    def likelier_label(self, row: Sequence[Example], number: int) -> object:
        return self.written_names[number]

    def predicted(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1)

    def outcome(self, example: Example, predicted: NDArray[Any]) -> Outcome:
        return int(example.labels[0]), int(predicted)

    def metrics(self, totals: Totals) -> dict[str, float]:
        right = sum(count for (label, predicted), count in totals.confusion.items() if label == predicted)
        return totals.means | {"accuracy": right / totals.confusion.total()}

    def eval_metrics(self, totals: Totals, loss: float) -> dict[str, float]:
        """Returns the macro F1 over the classes that occur or are predicted. A step has too few rows for it."""
        occurrences: Counter[int] = Counter()
        for (label, predicted), count in totals.confusion.items():
            occurrences[label] += count
            occurrences[predicted] += count
        return {"macro_f1": fmean(2 * totals.confusion[label, label] / count for label, count in occurrences.items())}

    def eval_details(self, totals: Totals) -> dict[str, dict[str, Any]]:
        """Returns the commonest mistakes, for the report."""
        names = self.settings.class_names
        confusion = totals.confusion
        mistakes = [(label, predicted) for label, predicted in confusion if label != predicted]
        mistakes.sort(key=lambda mistake: (-confusion[mistake], mistake))
        commonest = [
            {
                "label": names[label],
                "prediction": names[predicted],
                "rows": confusion[label, predicted],
                "rows_of_label": sum(count for (actual, _), count in confusion.items() if actual == label),
            }
            for label, predicted in mistakes[:_SHOWN_MISTAKES]
        ]
        return {"confusions": {"commonest": commonest}}

    def predict(self, model: TrainedModel, rows: Mapping[int, Sequence[Example]]) -> dict[int, Columns]:
        """Gives each row its likeliest class, and that class's probability."""
        found = model.measure([row[0] for row in rows.values()], self._likeliest)
        columns = {}
        for number, (indices, probabilities) in zip(rows, found.tolist(), strict=True):
            best = {PREDICTION: self.written_names[int(indices[0])], PROBABILITY: probabilities[0]}
            columns[number] = best | self.top_classes(map(int, indices), probabilities)
        return columns

    def _likeliest(self, outputs: Outputs) -> Tensor:
        """Returns each example's likeliest classes, and their probabilities: [examples, 2, top_k]."""
        count = min(self.settings.top_k or 1, len(self.written_names))
        probabilities, indices = outputs.pooled_logits().softmax(-1).topk(count)
        return torch.stack([indices.float(), probabilities], dim=1)


def _classes(examples: Sequence[Example], device: torch.device) -> Tensor:
    return to_device(np.concatenate([example.labels for example in examples]).clip(0), device)
