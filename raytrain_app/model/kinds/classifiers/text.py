"""Sequence classifiers: an encoder such as BERT, or a decoder with a head on its last token."""

import numpy as np
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from raytrain_app.data.batching.packing import Pack
from raytrain_app.data.tokenize.class_rows import ClassRows, DecoderClassRows
from raytrain_app.model.kinds.backbones import is_an_encoder, is_built_for
from raytrain_app.model.kinds.causal import DecoderCollator
from raytrain_app.model.kinds.classifiers.base import Classifier, PoolingCollator
from raytrain_app.model.packed.micro_batch import MicroBatch
from raytrain_app.parallel.slices import Slices

# These give their first token the position after the pad token's id.
_COUNTING_FROM_PAD = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "data2vec-text", "mpnet", "longformer")


class DecoderClassCollator(PoolingCollator, DecoderCollator):
    pass


class EncoderCollator(PoolingCollator):
    def _collate(self, pack: Pack) -> MicroBatch:
        slices = Slices.of([len(example.input_ids) for example in pack], self.context.size)
        positions = self._row(slices, [np.arange(len(own)) for own in slices.examples])
        inputs = {
            "input_ids": self._row(slices, [example.input_ids for example in pack]),
            "position_ids": positions,
            "spans": self._spans(slices, slices, causal=False, positions=positions),
        }
        places = [np.arange(own.start, own.stop) for own in slices.examples]
        return self._with_targets(inputs, pack, slices, places)


class _SequenceClassifier(Classifier):
    def matches(self, config: PretrainedConfig) -> bool:
        return is_built_for(config, "SequenceClassification") and config.num_labels > 1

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
