"""Decoder-only models, such as Llama and GPT-2."""

import inspect
from typing import ClassVar

import numpy as np
import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PretrainedConfig,
    PreTrainedModel,
)

from raytrain_app.data.batching.packing import Pack
from raytrain_app.data.batching.prefixes import Suffix, places, unshared_suffixes
from raytrain_app.data.tokenize.decoder import DecoderRows
from raytrain_app.data.tokenize.encoder import RowEncoder
from raytrain_app.errors import JobError
from raytrain_app.model.kinds.base import ModelKind
from raytrain_app.model.packed.attention.windows import chunk_size
from raytrain_app.model.packed.micro_batch import Collator, MicroBatch
from raytrain_app.parallel.slices import Slices


class DecoderCollator(Collator):
    def _collate(self, pack: Pack) -> MicroBatch:
        return self._collate_suffixes(pack, self._suffixes(pack))

    def _suffixes(self, pack: Pack) -> list[Suffix]:
        return unshared_suffixes(pack, self.share_prefixes, self.keep_tails)

    def _collate_suffixes(self, pack: Pack, suffixes: list[Suffix]) -> MicroBatch:
        ranges = places(suffixes)
        slices = Slices.of([len(suffix.positions) for suffix in suffixes], self.context.size)
        positions = [np.arange(suffix.shared, suffix.positions.stop) for suffix in suffixes]
        tokens = [suffix.example.input_ids[kept] for suffix, kept in zip(suffixes, positions, strict=True)]
        prefixes = [parts[:-1] for parts in ranges] if self.share_prefixes else []
        position_ids = self._row(slices, positions)
        chunk = chunk_size(self.config)
        inputs = {
            "input_ids": self._row(slices, tokens),
            "position_ids": position_ids,
            "spans": self._spans(slices, slices, causal=True, prefixes=prefixes, positions=position_ids, chunk=chunk),
        }
        by_example = dict(zip((suffix.index for suffix in suffixes), ranges, strict=True))
        in_pack = [np.concatenate([np.arange(r.start, r.stop) for r in by_example[at]]) for at in range(len(pack))]
        return self._with_targets(inputs, pack, slices, in_pack)


class Causal(ModelKind):
    rows: ClassVar[type[RowEncoder]] = DecoderRows
    packed_collator: ClassVar[type[Collator]] = DecoderCollator
    can_share_prefixes = True
    task = "CausalLM"
    peft_task = "CAUSAL_LM"
    pipeline_tag = "text-generation"

    def matches(self, config: PretrainedConfig) -> bool:
        return True

    def auto_class(self, config: PretrainedConfig) -> type:
        has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
        if has_own_code or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or not _has_optional_images(config):
            return AutoModelForCausalLM
        return AutoModelForImageTextToText  # this decoder comes only with its vision tower

    @torch.no_grad()
    def check_masking(self, model: PreTrainedModel, tokens: torch.Tensor) -> None:
        half = tokens.shape[1] // 2
        changed = torch.cat([tokens[:, :half], tokens[:, half:] + 1], dim=1)
        first, second = (model(input_ids=row, use_cache=False).logits[0, :half] for row in (tokens, changed))
        if (first - second).norm() > 1e-4 * first.norm():
            raise JobError(
                "model.path: this model's attention is not causal, so it would read its own targets; "
                "use a decoder or an encoder-decoder."
            )


def _has_optional_images(config: PretrainedConfig) -> bool:
    """Tells whether this is a vision-language model that also runs on text alone. BLIP-2, for example, does not."""
    if "text_config" not in config.sub_configs or type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return False
    arguments = inspect.signature(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)].forward).parameters
    return "pixel_values" not in arguments or arguments["pixel_values"].default is None
