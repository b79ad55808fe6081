"""Classification: the mean cross-entropy over a step's rows."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_app.data.examples import IGNORED, Example
from raytrain_app.data.formats.forms import Forms
from raytrain_app.data.rows import Row
from raytrain_app.data.tokenize.class_rows import encode_unlabelled
from raytrain_app.model.load.source import ModelSource
from raytrain_app.objectives.base import PREDICTION, Columns, Objective, TrainedModel
from raytrain_app.objectives.classify.labels import chosen_classes, labels_in
from raytrain_app.objectives.classify.settings import ClassifySettings
from raytrain_app.objectives.outputs import Outputs
from raytrain_app.objectives.step import Step, Totals
from raytrain_app.parallel.transfer import to_device

_PROBABILITY = "prediction_probability"
_SHOWN_MISTAKES = 10


class Classify(Objective[ClassifySettings]):
    prediction_columns = (PREDICTION, _PROBABILITY)
    encode_input = staticmethod(encode_unlabelled)

    def settings_from_data(
        self, rows: Iterable[tuple[Row, Forms]] | None, starting_model: Callable[[], ModelSource]
    ) -> dict[str, Any]:
        """Resolves `labels`. Data that is not read is taken to have two classes."""
        if self.settings.labels or rows is None:
            return {"labels": self.settings.class_names or ["0", "1"]}
        known = starting_model().known_classes if self.job.model.weights == "pretrained" else []
        return {"labels": chosen_classes(labels_in(rows), known)}

    def denominator(self, examples: Sequence[Example]) -> float:
        return len(examples)

    def loss(self, outputs: Outputs, step: Step) -> Tensor:
        logits = outputs.pooled_logits()
        labels = np.concatenate([example.labels for example in outputs.examples])
        step.tally.predictions.append((labels, logits.detach().argmax(-1)))
        losses = F.cross_entropy(logits, to_device(labels.clip(0), logits.device), reduction="none")
        scales = np.where(labels == IGNORED, 0, step.scale / outputs.context_size)
        return (losses * to_device(scales, logits.device, torch.float32)).sum()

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
        """Gives each row its likeliest class, as a number if all classes are numbers, and that class's probability."""
        names: Sequence[str | int] = self.settings.class_names
        if all(re.fullmatch(r"0|-?[1-9][0-9]{0,14}", str(name)) for name in names):
            names = list(map(int, names))
        found = model.measure([row[0] for row in rows.values()], _likeliest).tolist()
        return {
            number: {PREDICTION: names[int(index)], _PROBABILITY: probability}
            for number, (index, probability) in zip(rows, found, strict=True)
        }


def _likeliest(outputs: Outputs) -> Tensor:
    """Returns each example's likeliest class and its probability: [examples, 2]."""
    probabilities, indices = outputs.pooled_logits().softmax(-1).max(-1)
    return torch.stack([indices.float(), probabilities], dim=1)
