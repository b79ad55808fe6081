"""GRPO (Shao et al., 2024): a reply's advantage is its reward relative to the other replies to the same prompt."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from raytrain_app.data.examples import Example, by_reply
from raytrain_app.model.loss.distribution import Decoding
from raytrain_app.objectives.grpo import losses
from raytrain_app.objectives.grpo.settings import GrpoSettings
from raytrain_app.objectives.online import OnlineObjective
from raytrain_app.objectives.online.tokens import SampledTokens
from raytrain_app.objectives.outputs import Outputs
from raytrain_app.objectives.step import Step

_ADDED_TO_DEVIATION = 1e-4  # TRL's
_MOST_CORRECTION = 3.0  # of a token's weight, for having been drawn by a server; as in TRL's token_truncate
_MEANS_BY_REPLY = ("grpo", "gspo")  # the losses in which every reply has the same weight, whatever its length


class Grpo(OnlineObjective[GrpoSettings]):
    def advantages(self, rewards: NDArray[np.float64]) -> NDArray[np.float64]:
        known = np.ma.masked_invalid(rewards)
        advantages = known - known.mean(axis=1, keepdims=True)
        if self.settings.scale_rewards != "none":
            axis = 1 if self.settings.scale_rewards == "group" else None
            advantages = advantages / (known.std(axis=axis, ddof=1, keepdims=True) + _ADDED_TO_DEVIATION)
        differ = known.max(axis=1, keepdims=True) > known.min(axis=1, keepdims=True)  # a mean of equals is rounded
        return np.ma.filled(advantages * differ, 0.0)

    def denominator(self, examples: Sequence[Example]) -> float:
        replies = max(1, len(by_reply(examples)))
        if self.settings.loss in _MEANS_BY_REPLY:
            return replies
        if self.settings.loss == "dr_grpo":
            return replies * int(self.job.sampling.max_new_tokens)
        return max(1, sum(example.targets for example in examples))

    def loss(self, outputs: Outputs, step: Step) -> Tensor:
        settings = self.settings
        tokens = SampledTokens(outputs, Decoding.of(self.job.sampling, must_vary=True))
        current = tokens.log_probabilities
        before = tokens.before_updates()
        log_ratios = current - before
        low, high = settings.clip
        if settings.loss == "cispo":
            found = losses.cispo(current, log_ratios, tokens.advantages, high)
        else:
            compared = tokens.mean_of_reply(log_ratios) if settings.loss == "gspo" else log_ratios
            found = losses.clipped_surrogate(compared, tokens.advantages, low, high)
        token_losses = found.losses
        if self.job.sampling.server:
            differences = before - tokens.by_sampler()
            weights = differences.exp().clamp(max=_MOST_CORRECTION)
            token_losses = token_losses * weights
            step.tally.record({"sampling/importance_sampling_ratio/mean": weights})
            step.tally.record({"sampling/sampling_logp_difference/mean": differences.abs()})
        if settings.beta:
            kl = losses.kl_estimates(current, tokens.at_start(), log_ratios)
            token_losses = token_losses + settings.beta * kl
            step.tally.record({"kl": kl})
        self._record_clipping(found.clipped, tokens, step)
        if settings.loss in _MEANS_BY_REPLY:
            token_losses = token_losses / tokens.reply_lengths
        return token_losses.sum() * step.scale

    def _record_clipping(self, clipped: dict[str, Tensor], tokens: SampledTokens, step: Step) -> None:
        """Records shares of the whole step, whose replies without an advantage are never run, and never clipped."""
        by_reply_alone = self.settings.loss == "gspo"
        whole = step.replies if by_reply_alone else step.targets
        for name, flags in clipped.items():
            counts = flags / tokens.reply_lengths if by_reply_alone else flags.double()
            step.tally.add_share(name, counts.sum() / max(1, whole * self.settings.updates))
