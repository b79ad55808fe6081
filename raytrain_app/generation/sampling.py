"""Sampling that gives each row the same reply in any batch, on any worker."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import LogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from raytrain_app.config.schema.evaluation import SamplingSection


class TokenSampler(LogitsProcessor):
    """Draws each row's next token from a random stream of its own, and leaves greedy decoding only that choice."""

    def __init__(self, settings: SamplingSection, seed: int, rows: Sequence[int]) -> None:
        self._temperature = settings.temperature
        self._filters: list[LogitsProcessor] = []
        if settings.top_k:
            self._filters.append(TopKLogitsWarper(settings.top_k))
        if settings.top_p < 1:
            self._filters.append(TopPLogitsWarper(settings.top_p))
        self._streams = [np.random.default_rng([seed, row]) for row in rows]

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Returns 1 for each row's drawn token, and 0 for the others. scores: [rows, vocabulary]."""
        scores = (scores - scores.amax(-1, keepdim=True)).double() / self._temperature
        for keep_likeliest in self._filters:
            scores = keep_likeliest(input_ids, scores)
        cumulative = scores.softmax(-1).cumsum(-1)
        draws = torch.tensor([[1 - stream.random()] for stream in self._streams], dtype=torch.float64)
        chosen = torch.searchsorted(cumulative, draws.to(scores.device) * cumulative[:, -1:])
        return torch.zeros_like(scores, dtype=torch.float32).scatter_(-1, chosen, 1.0)


def token_sampler_for(settings: SamplingSection, seed: int, rows: Sequence[int]) -> TokenSampler | None:
    """Returns the sampler of these rows, or None for greedy decoding."""
    return TokenSampler(settings, seed, rows) if settings.temperature else None
