"""Micro-batches in a few fixed shapes, for generation and for models that don't pack. An example has its own row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from raytrain_app.data.batching.packing import Pack
from raytrain_app.data.examples import IGNORED, Example

if TYPE_CHECKING:
    from transformers import PretrainedConfig

SHORTEST = 64

Arrays = dict[str, np.ndarray]  # the model's keyword arguments, each [rows, length]


@dataclass(frozen=True)
class Shapes:
    devices: int
    micro_tokens: int  # for each device, padding included
    batch_size: int
    positions: int | None  # the model's limit on sequence length
    fixed_tokens: int | None = None  # of every example, if all have one size

    def length(self, tokens: int) -> int:
        if self.fixed_tokens:
            return self.fixed_tokens
        power = max(SHORTEST, 1 << (tokens - 1).bit_length())
        return min(power, self.positions or power)

    def whole_rows(self, examples: int) -> int:
        return self.devices * math.ceil(examples / self.devices)

    def packs(self, examples: Sequence[Example]) -> list[Pack]:
        """Groups examples of similar length into micro-batches."""
        packs: list[Pack] = []
        lengths = (0, 0)
        for example in sorted(examples, key=self._lengths, reverse=True):
            example_lengths = self._lengths(example)
            lengths = max(lengths[0], example_lengths[0]), max(lengths[1], example_lengths[1])
            if not packs or len(packs[-1]) >= self._rows(lengths):
                packs.append([])
                lengths = example_lengths
            packs[-1].append(example)
        return packs

    def shape_of(self, pack: Pack) -> tuple[int, int]:
        """Returns the rows and the length of a micro-batch that has no decoder tokens."""
        lengths = max(map(self._lengths, pack))
        return self._rows(lengths), lengths[0]

    def padded(self, pack: Pack) -> tuple[Arrays, np.ndarray]:
        """Returns the model's inputs, and the target (or IGNORED) of each position that the model scores."""
        source, target = map(max, zip(*map(self._lengths, pack), strict=True))
        rows = self._rows((source, target))
        inputs = _model_inputs([example.input_ids for example in pack], rows, source, mask_padding=target > 0)
        if not target:
            return inputs, pad_rows([example.labels[1:] for example in pack], rows, source, IGNORED)
        labels = pad_rows([example.labels for example in pack], rows, target, IGNORED)
        return inputs | {"labels": labels}, labels  # from which the model makes its decoder's input

    def for_generation(
        self, config: "PretrainedConfig", prompts: Sequence[Sequence[int]], batch_size: int, new_tokens: int
    ) -> tuple[Arrays, np.ndarray, np.ndarray]:
        """Returns the model's inputs, the input that replies are written into, and each row's last position."""
        rows = self.whole_rows(batch_size)
        longest = max(map(len, prompts))
        if not config.is_encoder_decoder:
            inputs = _model_inputs(prompts, rows, self.length(longest + new_tokens - 1), mask_padding=False)
            last_positions = pad_rows([[len(prompt) - 1] for prompt in prompts], rows, 1, 0)
            return inputs, inputs["input_ids"], last_positions
        inputs = _model_inputs(prompts, rows, self.length(longest), mask_padding=True)
        starts = [[config.decoder_start_token_id]] * len(prompts)
        inputs["decoder_input_ids"] = pad_rows(starts, rows, self.length(new_tokens), 0)
        return inputs, inputs["decoder_input_ids"], np.zeros((rows, 1), np.int64)

    def _lengths(self, example: Example) -> tuple[int, int]:
        target = example.decoder_tokens
        return self.length(len(example.input_ids)), self.length(target) if target else 0

    def _rows(self, lengths: tuple[int, int]) -> int:
        rows_per_device = max(1, self.micro_tokens // sum(lengths))
        return min(self.whole_rows(self.batch_size), self.devices * rows_per_device)


def _model_inputs(tokens: Sequence[Sequence[int] | np.ndarray], rows: int, length: int, mask_padding: bool) -> Arrays:
    """Pads the tokens. Every query keeps a key, or it could be NaN. Causal attention needs no padding mask."""
    mask = pad_rows([np.ones(len(row)) for row in tokens], rows, length, int(not mask_padding))
    mask[:, 0] = 1
    return {"input_ids": pad_rows(tokens, rows, length, 0), "attention_mask": mask}


def pad_rows(sequences: Sequence[Sequence[int] | np.ndarray], rows: int, length: int, padding: int) -> np.ndarray:
    filled = np.full((rows, length), padding, np.int64)
    for row, values in zip(filled, sequences, strict=False):
        row[: len(values)] = values
    return filled
