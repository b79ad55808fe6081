"""Direct Preference Optimization (Rafailov et al., 2023), with the losses of IPO and of SLiC's hinge."""

from torch import Tensor

from raytrain_app.objectives.outputs import Outputs
from raytrain_app.objectives.preference.sequence_level import (
    PairwiseObjective,
    ReplyValues,
    logistic_loss,
    record_pairs,
)
from raytrain_app.objectives.preference.settings import DpoSettings
from raytrain_app.objectives.step import Step


class Dpo(PairwiseObjective[DpoSettings]):
    def row_losses(self, outputs: Outputs, step: Step) -> Tensor:
        beta = self.settings.beta
        replies = ReplyValues.log_probabilities(outputs)
        ratios = replies.log_ratios(step)
        lengths = replies.lengths()
        record_pairs(step, replies.split(beta * ratios), replies.split(replies.values))

        chosen, rejected = replies.split(ratios / lengths if self.settings.loss == "ipo" else ratios)
        if self.settings.loss == "ipo":
            losses = (chosen - rejected - 1 / (2 * beta)) ** 2
        elif self.settings.loss == "hinge":
            losses = (1 - beta * (chosen - rejected)).relu()
        else:
            losses = logistic_loss(beta * (chosen - rejected), self.settings.label_smoothing)
        chosen_likelihood, _ = replies.split(replies.values / lengths)
        return losses - self.settings.sft_weight * chosen_likelihood
