"""The head and the loss together, a chunk of targets at a time, so all logits never exist at once.

`F.linear_cross_entropy` has no soft cap, and rounds a half-precision model's loss to half precision.
"""

from dataclasses import dataclass
from typing import Any

import torch

from raytrain_app.model.products import linear

CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 27}


@dataclass(frozen=True)
class LogitRule:
    """What a model does to its head's output. The probe finds out if it does something else."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitRule":
        config = config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(config, "final_logit_softcapping", None))


def head_loss(
    hidden: torch.Tensor, head: Any, targets: torch.Tensor, rule: LogitRule, factors: torch.Tensor
) -> torch.Tensor:
    """The sum of each token loss times its factor, in fp32. hidden: [targets, hidden]; the others: [targets]."""
    weight, bias = head.weight, getattr(head, "original_module", head).bias  # peft's wrapper shows only the weight
    return _HeadLoss.apply(hidden.to(weight.dtype), weight, bias, targets, rule, factors, torch.is_grad_enabled())


class _HeadLoss(torch.autograd.Function):
    """Each chunk yields its gradients at once. The factors are in them already, which keeps fp16 in range."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        rule: LogitRule,
        factors: torch.Tensor,
        learning: bool,
    ) -> torch.Tensor:
        d_hidden, d_weight, d_bias = (
            torch.zeros_like(tensor) if tensor is not None and learning and needed else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        )
        total = hidden.new_zeros((), dtype=torch.float32)
        rows = max(1, CHUNK_LOGITS[hidden.device.type] // len(weight))
        for start in range(0, len(targets), rows):
            some = slice(start, start + rows)
            chunk, wanted, factor = hidden[some], targets[some, None], factors[some, None]
            logits = linear(chunk, weight, bias).float()
            if rule.scale != 1:
                logits *= rule.scale
            if rule.cap:
                logits.div_(rule.cap).tanh_().mul_(rule.cap)
            log_probabilities = logits.log_softmax(-1)
            total -= (log_probabilities.gather(1, wanted) * factor).sum()
            if not learning:
                continue
            d_logits = log_probabilities.exp_().scatter_add_(1, wanted, logits.new_full(wanted.shape, -1))
            if rule.cap:
                d_logits *= logits.div_(rule.cap).square_().neg_().add_(1)
            d_logits = d_logits.mul_(factor * rule.scale).to(weight.dtype)
            if d_hidden is not None:
                d_hidden[some] = linear(d_logits, weight.T)
            if d_weight is not None:
                d_weight.addmm_(d_logits.T, chunk)
            if d_bias is not None:
                d_bias += d_logits.sum(0)
            del logits, log_probabilities, d_logits  # before the next chunk's are made
        ctx.gradients = (d_hidden, d_weight, d_bias)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = [None if gradient is None else gradient.mul_(upstream) for gradient in ctx.gradients]
        del ctx.gradients
        return (*gradients, None, None, None, None)
