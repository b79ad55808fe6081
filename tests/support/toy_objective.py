"""A whole objective in one file: it learns only a reply's first two tokens, and its loss is a mean over rows."""

from dataclasses import replace

import numpy as np

from raytrain_app.config.registry import OBJECTIVES
from raytrain_app.objectives.base import Objective

OBJECTIVES["openings"] = ObjectiveKind(f"{__name__}:Openings", "Openings")


class Openings(Objective):
    @staticmethod
    def encode_row(encoder, columns):
        encoded = encoder.encode(columns)
        return replace(encoded, examples=[_opening(example) for example in encoded.examples])

    def denominator(self, examples):
        return len(examples)

    def loss(self, outputs, step):
        return outputs.token_loss(step.scale / 2)

    def eval_metrics(self, loss):
        return {"bits": loss / np.log(2).item()}


def _opening(example):
    labels = example.labels.copy()
    labels[np.flatnonzero(labels != -100)[2:]] = -100
    return replace(example, labels=labels)
