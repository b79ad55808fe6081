"""Classifiers: encoders such as BERT, decoders with a head on their last token, and image models such as ResNet."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForImageClassification

from raytrain_app.data.batching.packing import Pack
from raytrain_app.data.tokenize.class_rows import ClassRows, DecoderClassRows, ImageClassRows
from raytrain_app.data.tokenize.encoder import RowEncoder
from raytrain_app.model.images.pixels import Pixels
from raytrain_app.model.images.processor import Processor
from raytrain_app.model.kinds.causal import DecoderCollator
from raytrain_app.model.kinds.scoring import ScoringDecoder
from raytrain_app.model.packed.micro_batch import Collator, MicroBatch
from raytrain_app.model.packed.mixers.sequences import Sequences
from raytrain_app.parallel.slices import Slices


def is_an_encoder(config: Any) -> bool:
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)


class _PoolingCollator(Collator):
    """`scored` has the positions that the head's input is the mean of, and `counts` how many each example has."""

    def _pooled(self, place: np.ndarray) -> np.ndarray:
        if not is_an_encoder(self.config):
            return place[-1:]
        return place if getattr(self.config, "classifier_pooling", None) == "mean" else place[:1]

    def _with_targets(
        self, inputs: dict[str, Any], pack: Pack, slices: Slices, places: Sequence[np.ndarray]
    ) -> MicroBatch:
        pooled = [self._pooled(place) for place in places]
        counts = np.array(list(map(len, pooled)))
        scored = self._in_slice(slices)[np.concatenate(pooled)]
        owners = np.repeat(np.arange(len(pack)), counts)[scored >= 0]
        scored, entries = np.unique(scored[scored >= 0], return_inverse=True)  # equal texts may share their tokens
        labels = self._tensor(np.concatenate([example.labels for example in pack]))
        sequences = Sequences(slices, places, self.peers, self.device)
        rest = (owners, entries, pack, self.peers, sequences)
        return MicroBatch(inputs, self._tensor(scored), labels, self._tensor(counts), *rest)


class DecoderClassCollator(_PoolingCollator, DecoderCollator):
    pass


class EncoderCollator(_PoolingCollator):
    def _collate(self, pack: Pack) -> MicroBatch:
        slices = Slices.of([len(example.input_ids) for example in pack], self.peers.count)
        positions = self._row(slices, [np.arange(len(own)) for own in slices.examples])
        inputs = {
            "input_ids": self._row(slices, [example.input_ids for example in pack]),
            "position_ids": positions,
            "spans": self._spans(slices, slices, causal=False, positions=positions),
        }
        return self._with_targets(inputs, pack, slices, [np.arange(own.start, own.stop) for own in slices.examples])


class ImageCollator(_PoolingCollator):
    def _collate(self, pack: Pack) -> MicroBatch:
        pixels = Pixels.of_rows(Processor.of(self.config), pack, self.augment, pinned=self.device.type == "cuda")
        rows = np.arange(len(pack))[:, None]
        return replace(self._with_targets({}, pack, Slices.of([1] * len(pack), 1), list(rows)), pixels=pixels)


class DecoderClassifier(ScoringDecoder):
    rows: type[RowEncoder] = DecoderClassRows
    packed_collator: type[Collator] = DecoderClassCollator

    def check_masking(self, model: Any, tokens: torch.Tensor) -> None:
        """No token is a target, so the model may see all of them."""


class EncoderClassifier(DecoderClassifier):
    rows: type[RowEncoder] = ClassRows
    packed_collator: type[Collator] = EncoderCollator
    can_share_prefixes = False


class ImageClassifier(EncoderClassifier):
    rows: type[RowEncoder] = ImageClassRows
    packed_collator: type[Collator] = ImageCollator
    cannot_split: str | None = "an image goes through the model whole"
    task = "ImageClassification"
    peft_task: str | None = None
    pipeline_tag: str | None = "image-classification"

    def auto_class(self, config: Any) -> Any:
        return AutoModelForImageClassification
