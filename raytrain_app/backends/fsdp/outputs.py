"""What an objective may ask of the sharded model for one micro-batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from raytrain_app.data.examples import Example
from raytrain_app.model.loss.distillation import Divergence
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.model.packed.micro_batch import MicroBatch
from raytrain_app.model.transforms.experts import routed_layers
from raytrain_app.model.transforms.experts.routing import expert_load


@dataclass(frozen=True)
class FsdpOutputs:
    root: ModelWithLoss
    batch: MicroBatch
    teacher: ModelWithLoss | None

    @property
    def examples(self) -> Sequence[Example]:
        return self.batch.pack

    @property
    def peers(self) -> int:
        return self.batch.peers.count

    def summed_loss(self, scale: float) -> Tensor:
        return self.root(self.batch, scale)

    def log_probabilities(self) -> Tensor:
        return self.batch.sum_by_example(self.root(self.batch, output=self.root.log_probabilities))

    def scores(self) -> Tensor:
        return self.batch.sum_by_example(self.root(self.batch, output=self.root.scores))

    def class_logits(self) -> Tensor:
        return self.root(self.batch, output=self.root.class_logits)

    def expert_load(self) -> Tensor | None:
        layers = routed_layers(self.root.model)
        return expert_load(layers, self.batch) if layers else None

    def balancing_losses(self) -> Tensor:
        return self.root.balancing_losses(self.batch)

    def distillation_loss(self, scale: float, temperature: float, sft_weight: float) -> tuple[Tensor, Tensor]:
        assert self.teacher
        with torch.no_grad():
            teacher_logits = self.teacher(self.batch, output=self.teacher.teacher_logits)
        divergence = Divergence(teacher_logits, self.batch.targets, self.batch.counts, temperature, sft_weight)
        return self.root(self.batch, scale, divergence, output=self.root.distillation_loss), divergence.sums
