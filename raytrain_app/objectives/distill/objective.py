"""Distillation (Hinton et al., 2015): the divergence from a teacher's next-token distribution, over the targets."""

from collections.abc import Sequence

from torch import Tensor

from raytrain_app.data.examples import Example
from raytrain_app.objectives import Objective, Outputs
from raytrain_app.objectives.step import Step


class Distill(Objective):
    def denominator(self, examples: Sequence[Example]) -> float:
        return sum(example.targets for example in examples)

    def loss(self, outputs: Outputs, step: Step) -> Tensor:
        loss, (divergence, cross_entropy) = outputs.distillation_loss(
            step.scale, self.settings.temperature, self.settings.sft_weight
        )
        # Each context peer has only some of the targets, so only an equal share of their number counts here.
        targets = self.denominator(outputs.examples) / outputs.peers
        step.tally.add("kl", divergence, targets)
        step.tally.add("nll_loss", cross_entropy, targets)
        return loss
