"""A micro-batch's sampled tokens, as an online loss needs them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from raytrain_app.data.examples import IGNORED, Sampled, by_reply
from raytrain_app.model.loss.distribution import Decoding
from raytrain_app.objectives.outputs import Outputs
from raytrain_app.parallel.transfer import to_device


class SampledTokens:
    """Runs the model. Every tensor is float64, with a value for each target that this context-parallel rank holds."""

    def __init__(self, outputs: Outputs, decoding: Decoding) -> None:
        self._examples = outputs.examples
        # A rank without examples has a stand-in with no targets.
        self._sampled = [example.sampled or Sampled(0.0) for example in self._examples]
        self._found = outputs.token_log_probabilities(replace(decoding, suppressed=self._sampled[0].never_drawn))
        self.log_probabilities = self._found.values
        replies = by_reply(self._examples)
        self._reply_of_example = np.repeat(np.arange(len(replies)), list(map(len, replies)))
        lengths = np.array([sum(example.targets for example in reply) for reply in replies])
        self.reply_lengths = self._for_each_token(lengths[self._reply_of_example])
        self.advantages = self._for_each_token(np.array([each.advantage for each in self._sampled]))

    def keep_as_start(self) -> Tensor:
        """Records the values as those of the model that the run began with."""
        for sampled, values in zip(self._sampled, self._found.split_by_example(), strict=True):
            sampled.at_start = values
        return self.log_probabilities

    def at_start(self) -> Tensor:
        return self._joined([each.at_start for each in self._sampled])

    def before_updates(self) -> Tensor:
        """Returns the values in the step's first update, which this records.

        The generator's own values differ by rounding, so with them a ratio would not be 1 before any update.
        """
        for sampled, values in zip(self._sampled, self._found.split_by_example(), strict=True):
            if sampled.before_updates is None:
                sampled.before_updates = values
        return self._joined([each.before_updates for each in self._sampled])

    def by_sampler(self) -> Tensor:
        """Returns the log-probabilities that the sampler reported."""
        found = self._found
        values = np.zeros(len(found.owners))
        for index, (example, sampled) in enumerate(zip(self._examples, self._sampled, strict=True)):
            if sampled.by_sampler is not None:
                number_of_target = np.cumsum(example.next_tokens() != IGNORED) - 1
                is_own = found.owners == index
                values[is_own] = sampled.by_sampler[number_of_target[found.positions[is_own]]]
        return to_device(values, self.log_probabilities.device, torch.float64)

    def mean_of_reply(self, values: Tensor) -> Tensor:
        """Gives each token the mean over its whole reply, which may have several turns, and lie on several ranks."""
        device = values.device
        by_example = self._found.sum_by_example(values)
        sums = torch.zeros_like(by_example).index_add(0, to_device(self._reply_of_example, device), by_example)
        return sums[to_device(self._reply_of_example[self._found.owners], device)] / self.reply_lengths

    def _for_each_token(self, by_example: np.ndarray) -> Tensor:
        return to_device(by_example[self._found.owners], self.log_probabilities.device, torch.float64)

    def _joined(self, by_example: Sequence[Tensor | None]) -> Tensor:
        empty = self.log_probabilities.new_zeros(0)
        return torch.cat([empty if values is None else values for values in by_example])
