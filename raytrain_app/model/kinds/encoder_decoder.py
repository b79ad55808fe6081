"""Encoder-decoder models, such as T5."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from transformers import AutoModelForSeq2SeqLM, PretrainedConfig

from raytrain_app.data.batching.packing import Pack
from raytrain_app.data.batching.prefixes import shared_sources
from raytrain_app.data.examples import IGNORED, Tokens
from raytrain_app.data.tokenize.encoder import RowEncoder
from raytrain_app.data.tokenize.encoder_decoder import EncoderDecoderRows
from raytrain_app.model.kinds.base import ModelKind
from raytrain_app.model.packed.attention.routing import EncoderDecoderSpans
from raytrain_app.model.packed.micro_batch import Collator, MicroBatch
from raytrain_app.parallel.slices import Slices


class EncoderDecoderCollator(Collator):
    def _collate(self, pack: Pack) -> MicroBatch:
        owners, sources = np.unique(shared_sources(pack), return_inverse=True)
        distinct = [pack[owner].input_ids for owner in owners]
        source = Slices.of(list(map(len, distinct)), self.context.size)
        target = Slices.of([len(example.labels) for example in pack], self.context.size)
        inputs = {
            "input_ids": self._row(source, distinct),
            "decoder_input_ids": self._row(target, [self._shift_right(example.labels) for example in pack]),
            "spans": EncoderDecoderSpans(
                source=self._spans(source, source, causal=False, positions=self._positions(source)),
                target=self._spans(target, target, causal=True, positions=self._positions(target)),
                cross=self._spans(target, source, causal=False, sources=sources.tolist()),
            ),
        }
        places = [np.arange(own.start, own.stop) for own in target.examples]
        return self._with_targets(inputs, pack, target, places)

    def _positions(self, slices: Slices) -> torch.Tensor:
        return self._row(slices, [np.arange(len(example)) for example in slices.examples])

    def _shift_right(self, labels: Tokens) -> np.ndarray:
        config = getattr(self.config, "decoder", self.config)  # T5Gemma's decoder has a config of its own
        start = config.decoder_start_token_id if config is self.config else config.bos_token_id
        return np.append(start, np.where(labels == IGNORED, config.pad_token_id, labels)[:-1])


class EncoderDecoder(ModelKind):
    """An encoder-decoder shares no prefixes, since each source token sees the whole source."""

    rows: ClassVar[type[RowEncoder]] = EncoderDecoderRows
    packed_collator = EncoderDecoderCollator
    padding_side = "right"
    task = "Seq2SeqLM"
    peft_task = "SEQ_2_SEQ_LM"

    def matches(self, config: PretrainedConfig) -> bool:
        return config.is_encoder_decoder

    def auto_class(self, config: PretrainedConfig) -> type:
        return AutoModelForSeq2SeqLM

    def prompt_positions(self, prompt_tokens: int) -> int:
        return 0

    def inseparable_tokens(self, config: PretrainedConfig, prompt: Sequence[int]) -> int:
        return len(prompt)

    def new_tokens(self, generated: torch.Tensor, prompt_tokens: int) -> torch.Tensor:
        return generated[:, 1:]  # after the decoder's start token
