"""Sequence classifiers: an encoder such as BERT, or a decoder with a head on its last token."""

import inspect
from dataclasses import replace

import numpy as np
from torch import nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, PretrainedConfig, PreTrainedModel

from raytrain_app.config.schema.objective import REGRESSION
from raytrain_app.data.batching.packing import Pack
from raytrain_app.data.tokenize.class_rows import ClassRows, DecoderClassRows, token_types_of
from raytrain_app.model.kinds.backbones import has_vision_tower, is_an_encoder, is_built_for
from raytrain_app.model.kinds.causal import DecoderCollator
from raytrain_app.model.kinds.classifiers.base import Classifier, PoolingCollator
from raytrain_app.model.packed.micro_batch import MicroBatch
from raytrain_app.parallel.slices import Slices

# These give their first token the position after the pad token's id.
_COUNTING_FROM_PAD = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "data2vec-text", "mpnet", "longformer")


def _has_token_types(pack: Pack) -> bool:
    return any(example.token_type_ids is not None for example in pack)


class DecoderClassCollator(PoolingCollator, DecoderCollator):
    def _collate(self, pack: Pack) -> MicroBatch:
        if not _has_token_types(pack):
            return super()._collate(pack)
        batch = DecoderCollator._collate(replace(self, share_prefixes=False), pack)  # equal tokens may differ in type
        slices = Slices.of([len(example.input_ids) for example in pack], self.context.size)
        token_types = self._row(slices, list(map(token_types_of, pack)))
        return replace(batch, inputs=batch.inputs | {"token_type_ids": token_types})


class EncoderCollator(PoolingCollator):
    def _collate(self, pack: Pack) -> MicroBatch:
        slices = Slices.of([len(example.input_ids) for example in pack], self.context.size)
        positions = self._row(slices, [np.arange(len(own)) for own in slices.examples])
        inputs = {
            "input_ids": self._row(slices, [example.input_ids for example in pack]),
            "position_ids": positions,
            "spans": self._spans(slices, slices, causal=False, positions=positions),
        }
        if _has_token_types(pack):
            inputs["token_type_ids"] = self._row(slices, list(map(token_types_of, pack)))
        places = [np.arange(own.start, own.stop) for own in slices.examples]
        return self._with_targets(inputs, pack, slices, places)


class _SequenceClassifier(Classifier):
    def matches(self, config: PretrainedConfig) -> bool:
        """A head with one output is a reward model's, unless it is marked as a regression."""
        has_classes = config.num_labels > 1 or config.problem_type == REGRESSION
        return is_built_for(config, "SequenceClassification") and has_classes

    def token_types(self, config: PretrainedConfig) -> int:
        if has_vision_tower(config) or type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            return 0  # beside a tower, token types mark images
        forward = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)].forward
        if "token_type_ids" not in inspect.signature(forward).parameters:
            return 0
        return getattr(config, "type_vocab_size", config.vocab_size)  # GPT-2 embeds a type as it does a token

    def reserved_positions(self, config: PretrainedConfig) -> int:
        return config.pad_token_id + 1 if config.model_type in _COUNTING_FROM_PAD else 0

    def pooling_heads(self, model: PreTrainedModel) -> dict[str, nn.Module]:
        """Counts BERT's pooler as part of the head, since a masked language model's checkpoint may lack it."""
        pooler = getattr(model.base_model, "pooler", None)
        own = {f"{model.base_model_prefix}.pooler": pooler} if pooler and list(pooler.parameters()) else {}
        return own | super().pooling_heads(model)


class DecoderClassifier(_SequenceClassifier):
    rows = DecoderClassRows
    packed_collator = DecoderClassCollator
    can_share_prefixes = True


class EncoderClassifier(_SequenceClassifier):
    rows = ClassRows
    packed_collator = EncoderCollator

    def matches(self, config: PretrainedConfig) -> bool:
        return super().matches(config) and is_an_encoder(config)
