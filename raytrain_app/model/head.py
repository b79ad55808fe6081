"""The LM head fused with cross-entropy, a chunk of targets at a time, so the full logits are never in memory.

`F.linear_cross_entropy` has no soft cap, and rounds a half-precision model's loss to half precision.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from raytrain_app.model.products import linear

CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 27}
# Each chunk passes over a trained head's whole gradient. A frozen head has none, so smaller chunks cost little.
FROZEN_CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 26}


def rows_in_a_chunk(device: str, vocabulary: int, head_is_trained: bool) -> int:
    return max(1, (CHUNK_LOGITS if head_is_trained else FROZEN_CHUNK_LOGITS)[device] // vocabulary)


@dataclass(frozen=True)
class LogitRule:
    """What a model does to its head's output. `probe.py` detects a model that does anything else."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitRule":
        config = config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(config, "final_logit_softcapping", None))


ChunkLoss = Callable[..., tuple[Tensor, Tensor | None]]


def chunk_loss(
    logits: Tensor, targets: Tensor, factors: Tensor, rule: LogitRule, with_grad: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns a chunk's loss and, if asked, its gradient. logits: [rows, vocabulary]; targets, factors: [rows, 1].

    Eager code saves memory by working in place, so the logits may be overwritten.
    """
    dtype = logits.dtype
    is_compiling = torch.compiler.is_compiling()
    logits = logits.to(torch.float32, copy=is_compiling)
    if rule.scale != 1:
        logits *= rule.scale
    if rule.cap:
        logits.div_(rule.cap).tanh_().mul_(rule.cap)
    log_probabilities = logits.log_softmax(-1)
    loss = -(log_probabilities.gather(1, targets) * factors).sum()
    if not with_grad:
        return loss, None
    gradient = log_probabilities.exp_()
    if is_compiling:  # a comparison fuses with what surrounds it, and a scatter doesn't
        gradient -= (torch.arange(logits.shape[1], device=logits.device) == targets).float()
    else:
        gradient.scatter_add_(1, targets, logits.new_full(targets.shape, -1))
    if rule.cap:
        gradient *= logits.div_(rule.cap).square_().neg_().add_(1)
    return loss, gradient.mul_(factors * rule.scale).to(dtype)


def head_loss(
    hidden: Tensor, head: Any, targets: Tensor, rule: LogitRule, factors: Tensor, loss_of_chunk: ChunkLoss = chunk_loss
) -> Tensor:
    """Returns the fp32 sum of each token's loss times its factor. hidden: [targets, hidden]; the others: [targets]."""
    weight, bias = head.weight, getattr(head, "original_module", head).bias  # peft's wrapper shows only the weight
    with_grad = torch.is_grad_enabled()
    return _HeadLoss.apply(hidden.to(weight.dtype), weight, bias, targets, rule, factors, with_grad, loss_of_chunk)


class _HeadLoss(torch.autograd.Function):
    """Computes each chunk's gradients in the forward pass. They include the factors, which keeps fp16 in range."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        rule: LogitRule,
        factors: Tensor,
        with_grad: bool,
        loss_of_chunk: ChunkLoss,
    ) -> Tensor:
        rows = rows_in_a_chunk("cpu" if hidden.is_cpu else "cuda", len(weight), weight.requires_grad)
        sum_dtype = torch.float32 if len(targets) > rows else weight.dtype  # half precision would lose small terms
        d_hidden = torch.zeros_like(hidden) if with_grad and ctx.needs_input_grad[0] else None
        d_weight, d_bias = (
            torch.zeros_like(tensor, dtype=sum_dtype) if tensor is not None and with_grad and needed else None
            for tensor, needed in zip((weight, bias), ctx.needs_input_grad[1:], strict=False)
        )
        total = hidden.new_zeros((), dtype=torch.float32)
        for start in range(0, len(targets), rows):
            part = slice(start, start + rows)
            chunk = hidden[part]
            labels, factor = targets[part, None].clone(), factors[part, None].clone()  # a view would be recompiled
            loss, d_logits = loss_of_chunk(linear(chunk, weight, bias), labels, factor, rule, with_grad)
            total += loss
            if d_logits is None:
                continue
            if d_hidden is not None:
                d_hidden[part] = linear(d_logits, weight.T)
            if d_weight is not None and d_weight.dtype == chunk.dtype:
                d_weight.addmm_(d_logits.T, chunk)
            elif d_weight is not None:
                d_weight += d_logits.T @ chunk
            if d_bias is not None:
                d_bias += d_logits.sum(0, dtype=sum_dtype)
            del d_logits  # before the next chunk's are made
        ctx.gradients = [None if grad is None else grad.to(weight.dtype) for grad in (d_hidden, d_weight, d_bias)]
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [None if gradient is None else gradient.mul_(upstream) for gradient in ctx.gradients]
        del ctx.gradients
        return (*gradients, None, None, None, None, None)
