"""What an objective may ask of the sharded model for one micro-batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from raytrain_app.data.examples import Example
from raytrain_app.model.loss.chunked import LogitsOfTargets
from raytrain_app.model.loss.distribution import UNCHANGED, Decoding
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.model.packed.micro_batch import MicroBatch, Targets, TokenValues
from raytrain_app.model.transforms.experts import routed_layers
from raytrain_app.model.transforms.experts.routing import expert_load
from raytrain_app.objectives.outputs import TokenLoss


@dataclass(frozen=True)
class FsdpOutputs:
    root: ModelWithLoss
    batch: MicroBatch
    teacher: ModelWithLoss | None

    @property
    def examples(self) -> Sequence[Example]:
        return self.batch.pack

    @property
    def context_size(self) -> int:
        return self.batch.context.size

    @property
    def targets(self) -> Targets:
        return Targets(self.batch.targets, self.batch.counts)

    def token_log_probabilities(self, decoding: Decoding = UNCHANGED) -> TokenValues:
        return self.batch.by_example(self.root(self.batch, decoding, output=self.root.log_probabilities))

    def token_loss(self, scale: float, loss: TokenLoss | None = None) -> Tensor:
        if loss is None:
            return self.root(self.batch, scale)
        return self.root(self.batch, scale, loss.of_chunk, output=self.root.chunked_loss)

    def pooled_logits(self) -> Tensor:
        return self.root(self.batch, output=self.root.pooled_logits)

    @torch.no_grad()
    def teacher_logits(self) -> LogitsOfTargets:
        assert self.teacher
        return self.teacher(self.batch, output=self.teacher.target_logits)

    def expert_load(self) -> Tensor | None:
        layers = routed_layers(self.root.model)
        return expert_load(layers, self.batch) if layers else None

    def balancing_losses(self) -> Tensor:
        return self.root.balancing_losses(self.batch)
