"""The generator that runs a whole model in this process."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PretrainedConfig, PreTrainedModel

from raytrain_app.config.schema.evaluation import SamplingSection
from raytrain_app.generation import GREEDY, Prompt
from raytrain_app.generation.batched import generate_batch, room_to_reply
from raytrain_app.generation.sampling import token_sampler_for


@dataclass(frozen=True)
class LocalGenerator:
    model: PreTrainedModel
    config: PretrainedConfig  # the whole model's, of which `model` may have only a part
    device: torch.device
    stop_ids: list[int]
    seed: int
    streamer: Any = None  # `transformers`' own, which is given each token as it is chosen

    def generate(
        self, prompts: Mapping[int, Prompt], max_new_tokens: int, sampling: SamplingSection = GREEDY
    ) -> dict[int, list[int]]:
        replies = {}
        for number, prompt in prompts.items():
            limit = room_to_reply(self.config, len(prompt), max_new_tokens)
            batch = ([prompt], limit, self.stop_ids, token_sampler_for(sampling, self.seed, [number]))
            (replies[number],) = generate_batch(self.model, self.config, self.device, *batch, streamer=self.streamer)
        return replies
