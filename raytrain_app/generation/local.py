"""The generator that runs a whole model in this process."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from transformers import PretrainedConfig, PreTrainedModel
from transformers.generation.streamers import BaseStreamer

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
    streamer: BaseStreamer | None = None  # is given each token as it is chosen

    def generate(
        self, prompts: Mapping[int, Prompt], max_new_tokens: int, sampling: SamplingSection = GREEDY
    ) -> dict[int, list[int]]:
        replies = {}
        for number, prompt in prompts.items():
            limit = room_to_reply(self.config, len(prompt), max_new_tokens)
            sampler = token_sampler_for(sampling, self.seed, [number])
            (reply,) = generate_batch(
                self.model, self.config, self.device, [prompt], limit, self.stop_ids, sampler, streamer=self.streamer
            )
            replies[number] = reply
        return replies
