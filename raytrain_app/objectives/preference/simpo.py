"""SimPO (Meng et al., 2024): a reply's reward is its mean log-probability, so no reference is needed."""

from torch import Tensor

from raytrain_app.objectives.outputs import Outputs
from raytrain_app.objectives.preference.sequence_level import (
    PairwiseObjective,
    ReplyValues,
    logistic_loss,
    record_pairs,
)
from raytrain_app.objectives.preference.settings import SimpoSettings
from raytrain_app.objectives.step import Step


class Simpo(PairwiseObjective[SimpoSettings]):
    def row_losses(self, outputs: Outputs, step: Step) -> Tensor:
        beta = self.settings.beta
        replies = ReplyValues.log_probabilities(outputs)
        chosen, rejected = replies.split(replies.values / replies.lengths())
        record_pairs(step, (beta * chosen, beta * rejected), (chosen, rejected))
        losses = logistic_loss(beta * (chosen - rejected) - self.settings.margin, self.settings.label_smoothing)
        return losses - self.settings.sft_weight * chosen
