"""The divergence from a teacher, a chunk of targets at a time, so that neither model's full logits are in memory."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_app.model.loss.chunked import LogitRule, LogitsOfTargets
from raytrain_app.model.packed.micro_batch import Targets


@dataclass
class Divergence:
    """The `TokenLoss` of distillation.

    The loss is `(1 - sft_weight) * temperature**2 * KL(teacher || student) + sft_weight * cross-entropy`.
    """

    teacher: LogitsOfTargets
    targets: Targets
    temperature: float
    sft_weight: float
    sums: Tensor = field(init=False)  # of the divergence and the cross-entropy over the chunks so far

    def __post_init__(self) -> None:
        self.sums = self.targets.counts.new_zeros(2, dtype=torch.float64)

    def of_chunk(
        self, logits: Tensor, rows: Tensor, factors: Tensor, rule: LogitRule, with_grad: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the chunk's loss and, if asked, its gradient. logits: [rows, vocabulary]; the others: [rows, 1]."""
        dtype = logits.dtype
        targets = self.targets.ids[rows]
        logits = rule.apply(logits)
        teacher = self._teacher_probabilities(rows.squeeze(1), logits.shape[1])
        plain = logits.log_softmax(-1)
        soft = plain if self.temperature == 1 else (logits / self.temperature).log_softmax(-1)
        divergence = torch.xlogy(teacher, teacher).addcmul_(teacher, soft, value=-1).sum(1, keepdim=True)
        cross_entropy = -plain.gather(1, targets)
        by_target = torch.cat([divergence, cross_entropy], dim=1) * self.targets.counts[rows]
        self.sums += by_target.sum(0, dtype=torch.float64)
        weight = (1 - self.sft_weight) * self.temperature
        loss = ((weight * self.temperature * divergence + self.sft_weight * cross_entropy) * factors).sum()
        if not with_grad:
            return loss, None
        gradient = teacher.neg_().add_(soft.exp_()).mul_(weight)
        if self.sft_weight:
            gradient.add_(soft if soft is plain else plain.exp_(), alpha=self.sft_weight)
            gradient.scatter_add_(1, targets, logits.new_full(targets.shape, -self.sft_weight))
        return loss, rule.backward(gradient, logits, factors).to(dtype)

    def plainly(self, logits: Tensor) -> Tensor:
        teacher = self.teacher(torch.arange(len(logits)))
        student, teacher = ((each / self.temperature).log_softmax(-1) for each in (logits, teacher))
        divergence = F.kl_div(student, teacher, reduction="sum", log_target=True)
        cross_entropy = F.cross_entropy(logits, self.targets.ids, reduction="sum").double()
        return (1 - self.sft_weight) * self.temperature**2 * divergence + self.sft_weight * cross_entropy

    def _teacher_probabilities(self, rows: Tensor, vocabulary: int) -> Tensor:
        """Returns the teacher's probabilities at the student's size, as two models may pad their heads differently."""
        probabilities = self.teacher(rows)[:, :vocabulary].div_(self.temperature).softmax(-1)
        missing = vocabulary - probabilities.shape[1]
        return F.pad(probabilities, (0, missing)) if missing else probabilities
