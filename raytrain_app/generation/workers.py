"""The generator that runs on the training workers."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from transformers import PretrainedConfig

from raytrain_app.config.schema.evaluation import SamplingSection
from raytrain_app.generation import GREEDY, Prompt
from raytrain_app.generation.batched import room_to_reply
from raytrain_app.generation.sampling import TokenSampler, token_sampler_for
from raytrain_app.parallel.mesh import Mesh, all_gather_objects

# Takes a batch of prompts, the limit on new tokens, the stop tokens and any sampler. This is a collective.
GenerateBatch = Callable[[Sequence[Prompt], int, list[int], TokenSampler | None], list[list[int]]]


@dataclass(frozen=True)
class WorkersGenerator:
    """Generates in batches, which are made before they are assigned to ranks, so the layout can't change them.

    Prompts of similar length pad least, so each run of `window` numbers is sorted by length.
    """

    generate_batch: GenerateBatch
    config: PretrainedConfig
    mesh: Mesh
    stop_ids: list[int]
    seed: int
    batch_size: int
    window: int = sys.maxsize

    def generate(
        self, prompts: Mapping[int, Prompt], max_new_tokens: int, sampling: SamplingSection = GREEDY
    ) -> dict[int, list[int]]:
        """Returns all replies on every rank. This is a collective."""
        local: dict[int, list[int]] = {}
        for limit, batches in self._batches_by_limit(prompts, max_new_tokens).items():
            for start in range(0, len(batches), self.mesh.workers):
                # Every rank takes part in each gather of parameters, so a rank with no batch left repeats another's.
                batch = batches[min(start + self.mesh.rank, len(batches) - 1)]
                sampler = token_sampler_for(sampling, self.seed, batch)
                replies = self.generate_batch([prompts[number] for number in batch], limit, self.stop_ids, sampler)
                local |= zip(batch, replies, strict=True)
        return {number: reply for replies in all_gather_objects(local) for number, reply in replies.items()}

    def _batches_by_limit(self, prompts: Mapping[int, Prompt], max_new_tokens: int) -> dict[int, list[list[int]]]:
        """Groups the batches by their limit on new tokens.

        A rank that has finished keeps stepping until all have, so concurrent batches need the same limit.
        """

        def window_and_limit(number: int) -> tuple[int, int]:
            return number // self.window, room_to_reply(self.config, len(prompts[number]), max_new_tokens)

        by_length = sorted(prompts, key=lambda number: (number // self.window, len(prompts[number])))
        by_limit: dict[int, list[list[int]]] = {}
        for (_, limit), group in groupby(by_length, window_and_limit):
            numbers = list(group)
            starts = range(0, len(numbers), self.batch_size)
            by_limit.setdefault(limit, []).extend(numbers[start : start + self.batch_size] for start in starts)
        return by_limit
