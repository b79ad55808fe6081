"""Distillation (Hinton et al., 2015): the divergence from a teacher's next-token distribution, over the targets."""

from collections.abc import Sequence

from torch import Tensor

from raytrain_app.data.examples import Example
from raytrain_app.objectives.base import Objective
from raytrain_app.objectives.distill.divergence import Divergence
from raytrain_app.objectives.distill.settings import DistillSettings
from raytrain_app.objectives.outputs import Outputs
from raytrain_app.objectives.step import Step


class Distill(Objective[DistillSettings]):
    def denominator(self, examples: Sequence[Example]) -> float:
        return sum(example.targets for example in examples)

    def loss(self, outputs: Outputs, step: Step) -> Tensor:
        settings = self.settings
        token_loss = Divergence(outputs.teacher_logits(), outputs.targets, settings.temperature, settings.sft_weight)
        loss = outputs.token_loss(step.scale, token_loss)
        divergence, cross_entropy = token_loss.sums
        # Each context-parallel rank has only some of the targets, so it counts an equal share of their number.
        targets = self.denominator(outputs.examples) / outputs.context_size
        step.tally.add("kl", divergence, targets)
        step.tally.add("nll_loss", cross_entropy, targets)
        return loss
