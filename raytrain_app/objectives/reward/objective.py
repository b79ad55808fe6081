"""Reward modelling: a scalar head, trained with the Bradley-Terry loss to score the chosen reply higher."""

import torch.nn.functional as F
from torch import Tensor

from raytrain_app.objectives import Outputs
from raytrain_app.objectives.preference.sequence_level import PairwiseObjective, Replies, logistic_loss, wins
from raytrain_app.objectives.step import Step


class Reward(PairwiseObjective):
    def row_losses(self, outputs: Outputs, step: Step) -> Tensor:
        replies = Replies(outputs.examples, outputs.scores())
        chosen, rejected = replies.split(replies.values)
        margins = chosen - rejected
        step.tally.record({"accuracy": wins(margins), "margin": margins, "mean_reward": (chosen + rejected) / 2})
        return logistic_loss(margins)

    def trial_loss(self, outputs: Outputs, scale: float) -> Tensor:
        return F.softplus(outputs.scores()).sum() * scale
