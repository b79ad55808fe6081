"""A whole objective in one file. It learns a reply's first tokens, each half as much as the one before."""

import math
from unittest.mock import patch

import numpy as np
import torch

from raytrain_app.config import registry, support
from raytrain_app.config.schema.fields import COUNT, Count, field
from raytrain_app.config.schema.objective import ObjectiveSettings
from raytrain_app.objectives.base import Objective


class OpeningsSettings(ObjectiveSettings):
    implementation = f"{__name__}:Openings"
    title = "Openings"
    metrics = ("first_token_probability",)
    eval_only_metrics = ("bits",)
    lower_is_better = ("bits",)

    tokens: Count = field(2, COUNT)


class Openings(Objective):
    prediction_columns = ("prediction_opening",)
    encode_input = staticmethod(Objective.encode_row)

    def denominator(self, examples):
        return len(examples)

    def loss(self, outputs, step):
        found = outputs.token_log_probabilities()
        first = found.sum_by_example(found.values * (self._places(outputs, found) == 0))
        is_real = torch.tensor([example.targets > 0 for example in outputs.examples])
        step.tally.record({"first_token_probability": first[is_real].exp()})
        return -self._weighted(outputs, found).sum() * (step.scale / outputs.context_size)

    def eval_metrics(self, totals, loss):
        return {"bits": loss / math.log(2)}

    def predict(self, model, rows):
        examples = [row[0] for row in rows.values()]
        values = model.measure(examples, lambda outputs: self._weighted(outputs, outputs.token_log_probabilities()))
        return {number: {"prediction_opening": value} for number, value in zip(rows, values.tolist(), strict=True)}

    def _weighted(self, outputs, found):
        places = self._places(outputs, found)
        return found.sum_by_example(found.values * 0.5**places * (places < self.settings.tokens))

    def _places(self, outputs, found):
        """Returns each target's place in its reply."""
        starts = np.array([np.argmax(example.next_tokens() != -100) for example in outputs.examples])
        return torch.from_numpy(found.positions - starts[found.owners])


def registered():
    row = support.Support(("openings",), (support.DECODER,), (support.TEXT,), ("cpu", "cuda"))
    return [
        patch.dict(registry.OBJECTIVES, openings=f"{__name__}:OpeningsSettings"),
        patch.object(support, "SUPPORTED", [*support.SUPPORTED, row]),
    ]
