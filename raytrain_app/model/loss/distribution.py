"""The distribution that tokens are drawn from, which the generator and an online loss must agree on."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from raytrain_app.config.schema.evaluation import SamplingSection


@dataclass(frozen=True)
class Decoding:
    """How each token is chosen. At temperature 0 it is the likeliest."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    suppressed: tuple[int, ...] = ()  # tokens that are never drawn

    @classmethod
    def of(cls, sampling: SamplingSection, must_vary: bool = False) -> "Decoding":
        return cls(sampling.resolved_temperature(must_vary), sampling.top_p, sampling.top_k)

    def restricted(self, scores: Tensor) -> Tensor:
        """Sets the score of each token that can't be drawn to -inf. scores: [rows, vocabulary], and is overwritten."""
        for token in self.suppressed:
            scores[:, token] = -torch.inf
        if self.top_k:
            scores = TopKLogitsWarper(self.top_k)(None, scores)
        if self.top_p < 1:
            scores = TopPLogitsWarper(self.top_p)(None, scores)
        return scores

    def log_softmax(self, logits: Tensor, drawn: Tensor) -> Tensor:
        """Returns log-probabilities among the tokens that can be drawn. logits: [rows, vocabulary]; drawn: [rows, 1].

        A token that was drawn always counts among them, though rounding or an update may have moved it past the cut.
        """
        if self == UNCHANGED:
            return logits.log_softmax(-1)
        scores = self.restricted(logits / self.temperature)
        return scores.scatter_(1, drawn, logits.gather(1, drawn) / self.temperature).log_softmax(-1)


GREEDY = Decoding()
UNCHANGED = Decoding(temperature=1.0)  # the model's own distribution
