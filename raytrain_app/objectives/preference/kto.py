"""KTO (Ethayarajh et al., 2024): each reply is good or bad on its own, relative to a baseline of the whole step."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from raytrain_app.data.examples import Example, Role, by_reply
from raytrain_app.data.formats.preferences import encode_unpaired
from raytrain_app.objectives.outputs import Outputs
from raytrain_app.objectives.preference.sequence_level import ReplyValues, SequenceLevelObjective, record_sides
from raytrain_app.objectives.preference.settings import KtoSettings
from raytrain_app.objectives.step import Step, Totals

_ROLES = (Role.DESIRABLE, Role.UNDESIRABLE)


class Kto(SequenceLevelObjective[KtoSettings]):
    encode_row = staticmethod(encode_unpaired)

    def kl_examples(self, examples: Sequence[Example]) -> list[Example]:
        """Returns each row's prompt and images with the reply of the row before it, or for the first of the last."""
        rows = [reply[-1] for reply in by_reply(examples)]
        turns = [row.last_turn() for row in rows]
        mismatched = []
        for index, (prompt, _) in enumerate(turns):
            _, previous_reply = turns[index - 1]
            example = examples[0].from_reply(prompt, previous_reply)
            mismatched.append(replace(example, images=rows[index].images, reply_start=len(prompt)))
        return [self._within_the_limit(example) for example in mismatched]

    def row_losses(self, outputs: Outputs, step: Step) -> Tensor:
        beta = self.settings.beta
        baseline = max(0.0, float(step.kl_log_ratios.mean()))
        replies = ReplyValues.log_probabilities(outputs)
        good, bad = replies.split(replies.log_ratios(step), _ROLES)
        good_losses = self.settings.desirable_weight * torch.sigmoid(beta * (baseline - good))
        bad_losses = self.settings.undesirable_weight * torch.sigmoid(beta * (bad - baseline))
        losses = torch.cat([good_losses, bad_losses])
        record_sides(step, (beta * good, beta * bad), replies.split(replies.values, _ROLES))
        step.tally.record({"kl": torch.full_like(losses, baseline)})
        return losses

    def metrics(self, totals: Totals) -> dict[str, float]:
        means = totals.means
        if not {"rewards/chosen", "rewards/rejected"} <= means.keys():
            return means
        return {"rewards/margins": means["rewards/chosen"] - means["rewards/rejected"], **means}

    def _within_the_limit(self, example: Example) -> Example:
        limit = int(self.job.data.max_length)
        if len(example.input_ids) <= limit:
            return example
        return replace(example, input_ids=example.input_ids[:limit], labels=example.labels[:limit])
