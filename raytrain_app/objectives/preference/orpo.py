"""ORPO (Hong et al., 2024): the chosen reply's cross-entropy, plus a penalty on the pair's odds ratio."""

import torch
from torch import Tensor

from raytrain_app.objectives.outputs import Outputs
from raytrain_app.objectives.preference.sequence_level import (
    PairwiseObjective,
    ReplyValues,
    logistic_loss,
    record_pairs,
)
from raytrain_app.objectives.preference.settings import OrpoSettings
from raytrain_app.objectives.step import Step

_ALMOST_CERTAIN = -1e-7  # a log-probability that rounds to 0 would have infinite odds


class Orpo(PairwiseObjective[OrpoSettings]):
    def row_losses(self, outputs: Outputs, step: Step) -> Tensor:
        beta = self.settings.beta
        replies = ReplyValues.log_probabilities(outputs)
        chosen, rejected = replies.split(replies.values / replies.lengths())
        log_odds = _log_odds(chosen) - _log_odds(rejected)
        penalty = logistic_loss(log_odds)
        record_pairs(step, (beta * chosen, beta * rejected), (chosen, rejected))
        step.tally.record({"nll_loss": -chosen, "log_odds_ratio": -penalty, "log_odds_chosen": log_odds})
        return beta * penalty - chosen


def _log_odds(log_probabilities: Tensor) -> Tensor:
    capped = log_probabilities.clamp(max=_ALMOST_CERTAIN)
    return capped - torch.log(-torch.expm1(capped))
