"""Reward modelling: a scalar head, trained with the Bradley-Terry loss to score the chosen reply higher."""

from collections.abc import Mapping, Sequence

import torch.nn.functional as F
from torch import Tensor

from raytrain_app.data.examples import Example
from raytrain_app.data.tokenize.reward_rows import encode_for_scoring
from raytrain_app.objectives.base import PREDICTION, Columns, TrainedModel
from raytrain_app.objectives.outputs import Outputs
from raytrain_app.objectives.preference.sequence_level import PairwiseObjective, ReplyValues, logistic_loss, wins
from raytrain_app.objectives.reward.settings import RewardSettings
from raytrain_app.objectives.step import Step

_CHOSEN, _REJECTED = "prediction_chosen", "prediction_rejected"


class RewardModelling(PairwiseObjective[RewardSettings]):
    prediction_columns = (PREDICTION, _CHOSEN, _REJECTED)
    margin_metric = "margin"
    encode_input = staticmethod(encode_for_scoring)

    def row_losses(self, outputs: Outputs, step: Step) -> Tensor:
        replies = ReplyValues(outputs.examples, _scores(outputs))
        chosen, rejected = replies.split(replies.values)
        margins = chosen - rejected
        step.tally.record({"accuracy": wins(margins), "margin": margins, "mean_reward": (chosen + rejected) / 2})
        return logistic_loss(margins)

    def trial_loss(self, outputs: Outputs, scale: float) -> Tensor:
        return F.softplus(_scores(outputs)).sum() * scale

    def predict(self, model: TrainedModel, rows: Mapping[int, Sequence[Example]]) -> dict[int, Columns]:
        """Scores each row's reply. A pair's prediction is its margin, and each of its scores has a column too."""
        examples = [example for row in rows.values() for example in row]
        score_of = dict(zip(examples, model.measure(examples, _scores).tolist(), strict=True))
        return {number: _columns(*(score_of[example] for example in row)) for number, row in rows.items()}


def _scores(outputs: Outputs) -> Tensor:
    return outputs.pooled_logits()[:, 0]


def _columns(score: float, rejected: float | None = None) -> Columns:
    if rejected is None:
        return {PREDICTION: score}
    return {PREDICTION: score - rejected, _CHOSEN: score, _REJECTED: rejected}
