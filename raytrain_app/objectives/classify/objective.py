"""Classification: the mean cross-entropy over a step's rows."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_app.data.examples import IGNORED, Example
from raytrain_app.objectives import Objective, Outputs
from raytrain_app.objectives.step import Confusion, Step
from raytrain_app.parallel.transfer import to_device


class Classify(Objective):
    def denominator(self, examples: Sequence[Example]) -> float:
        return len(examples)

    def loss(self, outputs: Outputs, step: Step) -> Tensor:
        logits, labels = outputs.class_logits(), np.concatenate([example.labels for example in outputs.examples])
        step.tally.predictions.append((labels, logits.detach().argmax(-1)))
        losses = F.cross_entropy(logits, to_device(labels.clip(0), logits.device), reduction="none")
        scales = np.where(labels == IGNORED, 0, step.scale / outputs.peers)
        return (losses * to_device(scales, logits.device, torch.float32)).sum()

    def confusion_metrics(self, confusion: Confusion, is_evaluation: bool) -> dict[str, float]:
        """Macro F1 is over the classes that occur or are predicted. A step has too few rows for it to mean much."""
        occurrences: Counter[int] = Counter()
        for (label, predicted), count in confusion.items():
            occurrences[label] += count
            occurrences[predicted] += count
        metrics = {"accuracy": sum(confusion[label, label] for label in occurrences) / confusion.total()}
        f1_scores = (2 * confusion[label, label] / count for label, count in occurrences.items())
        return metrics | {"macro_f1": fmean(f1_scores)} if is_evaluation else metrics
