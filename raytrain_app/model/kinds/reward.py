"""Reward models: a decoder or an encoder-decoder, with a head that gives one score."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from raytrain_app.config.schema.job import Job
from raytrain_app.data.examples import Example
from raytrain_app.data.tokenize.reward_rows import ScoredDecoderRows, ScoredEncoderDecoderRows, ScoredImageChatRows
from raytrain_app.errors import JobError
from raytrain_app.model.images import READING
from raytrain_app.model.kinds import pooling_heads
from raytrain_app.model.kinds.backbones import is_built_for
from raytrain_app.model.kinds.causal import DecoderCollator
from raytrain_app.model.kinds.encoder_decoder import EncoderDecoderCollator
from raytrain_app.model.kinds.pooling import PoolingKind
from raytrain_app.model.kinds.vision_language import KindWithTower, VisionLanguageWithLoss
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.model.packed.micro_batch import CachedPass, Collator, MicroBatch
from raytrain_app.model.parts import arguments_of


class RewardRoot(ModelWithLoss):
    def pooled_logits(self, batch: MicroBatch) -> Tensor:
        (head,) = pooling_heads(self.model).values()
        scores = head(self._scored(batch)).squeeze(1).float()
        return batch.by_example(scores).sum_by_example()[:, None]

    def hidden_states(self, batch: MicroBatch | CachedPass) -> Tensor:
        if self._packing:
            self._packing.begin(batch)
        return self._run(self.model.base_model, batch).last_hidden_state.flatten(0, 1)

    def trace(self, batch: MicroBatch) -> None:
        self.hidden_states(batch)


class _RewardModel(PoolingKind):
    head = "score"
    root = RewardRoot

    def matches(self, config: PretrainedConfig) -> bool:
        return is_built_for(config, "SequenceClassification") and config.num_labels == 1

    def check(self, job: Job, source: ModelSource, model: PreTrainedModel) -> None:
        super().check(job, source, model)
        if len(self.pooling_heads(model)) != 1:
            raise JobError(f"model.path: {type(model).__name__} has no single head to train; use another model family.")

    def head_scale(self, parameter: Tensor) -> float:
        return parameter.shape[-1] ** -0.5  # a head that starts near zero learns much more slowly

    def own_pooled_logits(self, model: PreTrainedModel, examples: Sequence[Example]) -> Tensor:
        tokens = (torch.tensor(example.input_ids).long()[None] for example in examples)
        return torch.cat([model(input_ids=each, use_cache=False).logits for each in tokens]).double()


class DecoderRewardModel(_RewardModel):
    rows = ScoredDecoderRows
    packed_collator: ClassVar[type[Collator]] = DecoderCollator
    can_share_prefixes = True


class VisionLanguageRewardRoot(VisionLanguageWithLoss, RewardRoot):
    """Pools as a reward model does, and keeps a tower's batch statistics frozen."""


class VisionLanguageRewardModel(KindWithTower, DecoderRewardModel):
    rows = ScoredImageChatRows
    root = VisionLanguageRewardRoot

    def matches(self, config: PretrainedConfig) -> bool:
        return hasattr(config, READING) and super().matches(config)

    def check(self, job: Job, source: ModelSource, model: PreTrainedModel) -> None:
        super().check(job, source, model)
        if "pixel_values" not in arguments_of(model.base_model):
            raise JobError(
                f"model.path: {type(model).__name__} has no vision tower, so nothing could show the reward model an "
                "image; use a family such as Gemma 3, or set model.vision: none to train on the text alone."
            )

    def own_pooled_logits(self, model: PreTrainedModel, examples: Sequence[Example]) -> Tensor:
        inputs = (self.own_inputs(model.config, example) for example in examples)
        return torch.cat([model(**each, use_cache=False).logits for each in inputs]).double()


class EncoderDecoderRewardModel(_RewardModel):
    rows = ScoredEncoderDecoderRows
    packed_collator = EncoderDecoderCollator
    cannot_run_unpacked = "as a reward model, an encoder-decoder has to be packed"

    def matches(self, config: PretrainedConfig) -> bool:
        return config.is_encoder_decoder and super().matches(config)
