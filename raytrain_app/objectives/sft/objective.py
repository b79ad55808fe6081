"""Supervised fine-tuning: the mean cross-entropy over a step's target tokens."""

import math
from collections.abc import Sequence

from torch import Tensor

from raytrain_app.data.examples import Example
from raytrain_app.objectives.base import Objective
from raytrain_app.objectives.outputs import Outputs
from raytrain_app.objectives.sft.settings import SftSettings
from raytrain_app.objectives.step import Step, Totals

_LARGEST_EXPONENT = 700  # math.exp overflows soon after


class Supervised(Objective[SftSettings]):
    def denominator(self, examples: Sequence[Example]) -> float:
        return sum(example.targets for example in examples)

    def loss(self, outputs: Outputs, step: Step) -> Tensor:
        return outputs.token_loss(step.scale)

    def eval_metrics(self, totals: Totals, loss: float) -> dict[str, float]:
        return {"perplexity": math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)}
