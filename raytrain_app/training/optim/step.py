"""The optimizer step: the global gradient norm, clipping, and fp16's loss scale."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from raytrain_app.parallel.mesh import Mesh
from raytrain_app.training.engine import ShardedOptimizer
from raytrain_app.training.worker import Worker


@dataclass
class LossScale:
    """Dynamic loss scaling for fp16. It depends only on the global norm, so every rank has the same scale."""

    value: float = 2.0**12
    steps_since_change: int = 0

    def update(self, overflowed: bool) -> None:
        self.steps_since_change += 1
        if overflowed or self.steps_since_change == 200:
            self.value = max(1.0, self.value / 2) if overflowed else min(2.0**32, self.value * 2)
            self.steps_since_change = 0


@dataclass(frozen=True)
class Update:
    loss: float
    grad_norm: float  # before clipping
    learning_rate: float
    overflowed: bool  # the step was skipped because fp16 overflowed, which a lower loss scale may cure

    @classmethod
    def mean_of(cls, updates: Sequence["Update"]) -> "Update":
        """Sums up a step's updates. The step counts as skipped if any of them was."""
        loss = sum(each.loss for each in updates) / len(updates)
        grad_norm = sum(each.grad_norm for each in updates) / len(updates)
        skipped = [each for each in updates if each.skipped]
        overflowed = bool(skipped) and all(each.overflowed for each in skipped)
        return cls(loss, grad_norm, updates[0].learning_rate, overflowed)

    @property
    def skipped(self) -> bool:
        return not (math.isfinite(self.loss) and math.isfinite(self.grad_norm))


@dataclass
class Updater:
    optimizer: ShardedOptimizer
    mesh: Mesh
    clip_norm: float | None
    loss_scale: LossScale | None

    @classmethod
    def of(cls, worker: Worker) -> "Updater":
        optimizer = worker.engine.build_optimizer(worker.spec.optimizer)
        loss_scale = LossScale() if worker.execution.precision == "fp16" else None
        return cls(optimizer, worker.mesh, worker.job.train.clip_norm, loss_scale)

    @property
    def scale(self) -> float:
        return self.loss_scale.value if self.loss_scale else 1.0

    def step(
        self, scaled_loss: torch.Tensor, learning_rate: float, on_loss: Callable[[float], None] = lambda _: None
    ) -> Update:
        """Updates the weights, unless the loss or gradient is not finite. This is a collective.

        `scaled_loss` is this rank's part of the loss. The gradients have already been summed over ranks. `on_loss` is
        given the whole loss before the weights change.
        """
        scale = self.scale
        by_rank = self.mesh.gather_from_device(scaled_loss, self.optimizer.sum_of_squares())
        loss, squares = by_rank.sum(0).tolist()
        norm = math.sqrt(squares / self.mesh.layout.replicas) / scale
        overflowed = math.isfinite(loss) and not math.isfinite(norm) and scale > 1
        update = Update(loss / scale, norm, learning_rate, overflowed)
        on_loss(update.loss)
        if not update.skipped:
            clipping = min(1.0, self.clip_norm / (norm + 1e-6)) if self.clip_norm else 1.0
            self.optimizer.step(clipping / scale, learning_rate)
        self.optimizer.zero_grad()
        if self.loss_scale:
            self.loss_scale.update(update.skipped)
        return update
