"""The collator and the model kind that all classifiers build on."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from raytrain_app.config.schema.job import Job
from raytrain_app.config.schema.objective import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from raytrain_app.data.batching.packing import Pack
from raytrain_app.data.examples import Example
from raytrain_app.errors import counted
from raytrain_app.model.kinds.backbones import is_an_encoder
from raytrain_app.model.kinds.classifiers.root import ClassifierWithLoss, trial_loss
from raytrain_app.model.kinds.pooling import PoolingKind
from raytrain_app.model.load.files.folder import LABELS
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.model.packed.micro_batch import Collator, MicroBatch
from raytrain_app.model.packed.mixers.sequences import Sequences
from raytrain_app.parallel.slices import Slices

_HEAD_SCALE = 0.02  # as in BERT and ViT


class PoolingCollator(Collator):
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
        sequences = Sequences(slices, places, self.context, self.device)
        return MicroBatch(
            inputs=inputs,
            scored=self._tensor(scored),
            targets=labels,
            counts=self._tensor(counts),
            owners=owners,
            entries=entries,
            positions=np.zeros_like(owners),
            pack=pack,
            context=self.context,
            sequences=sequences,
        )


class Classifier(PoolingKind):
    """No token is a target, so the model may see all of them."""

    head = "classes"
    root: ClassVar[type[ModelWithLoss]] = ClassifierWithLoss

    def notes(self, job: Job, source: ModelSource) -> list[str]:
        is_new = source.has_new_classes or job.model.weights == "random"
        head = "a new head" if is_new else "the checkpoint's own head"
        count = len(job.objective_settings.class_names)
        tasks = {
            SINGLE_LABEL: f"Classifying into {count:,} classes",
            MULTI_LABEL: f"Giving each row any number of {count:,} classes",
            REGRESSION: f"Predicting {counted(count, 'score')} by regression",
        }
        return [f"{tasks[job.objective_settings.head_problem_type]}, with {head}"]

    def class_names(self, config: PretrainedConfig) -> list[str]:
        return [str(config.id2label[index]) for index in sorted(config.id2label)]

    def trainable_tokens(self, source: ModelSource, token_ids: Iterable[int]) -> set[int]:
        return set()

    def head_scale(self, parameter: Tensor) -> float:
        return _HEAD_SCALE

    def finish_narrow_config(self, narrow: PretrainedConfig, config: PretrainedConfig, shrink_depth: bool) -> None:
        narrow.architectures = config.architectures

    def own_logits(self, model: PreTrainedModel, example: Example) -> Tensor:
        """Returns [classes]."""
        return model(**self.own_inputs(model.config, example)).logits[0]

    def own_loss(self, model: PreTrainedModel, example: Example) -> Tensor:
        return trial_loss(self.own_logits(model, example)[None], torch.tensor(example.labels).long())

    def own_pooled_logits(self, model: PreTrainedModel, examples: Sequence[Example]) -> Tensor:
        return torch.stack([self.own_logits(model, example) for example in examples]).float()

    def extra_files(self, source: ModelSource, is_adapter: bool) -> dict[str, Any]:
        recorded = {key: source.settings[key] for key in ("id2label", "problem_type")}
        labels = {LABELS: recorded} if is_adapter else {}
        return super().extra_files(source, is_adapter) | labels
