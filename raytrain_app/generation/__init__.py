"""Generates replies from a model, and reads them as messages."""

from collections.abc import Mapping
from typing import Protocol

from raytrain_app.config.schema.evaluation import SamplingSection

Prompt = tuple[int, ...]
GREEDY = SamplingSection()


class Generator(Protocol):
    """Replies to prompts with the model's current weights."""

    def generate(
        self, prompts: Mapping[int, Prompt], max_new_tokens: int, sampling: SamplingSection = GREEDY
    ) -> dict[int, list[int]]:
        """Returns the reply to each numbered prompt, without its stop token. The number keys its random stream."""
