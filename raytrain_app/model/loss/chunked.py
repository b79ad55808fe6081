"""The LM head fused with cross-entropy, a chunk of targets at a time, so the full logits are never in memory.

`F.linear_cross_entropy` has no soft cap, and rounds a half-precision model's loss to half precision.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from raytrain_app.model.loss.distribution import UNCHANGED, Decoding
from raytrain_app.model.products import linear

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel


CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 27}
# Each chunk passes over a trained head's whole gradient. A frozen head has none, so smaller chunks cost little.
FROZEN_CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 26}


def rows_in_a_chunk(device: str, vocabulary: int, head_is_trained: bool) -> int:
    return max(1, (CHUNK_LOGITS if head_is_trained else FROZEN_CHUNK_LOGITS)[device] // vocabulary)


@dataclass(frozen=True)
class LogitRule:
    """What a model does to its head's output. `verify/packing.py` detects a model that does anything else."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: "PretrainedConfig") -> "LogitRule":
        config = getattr(config, "decoder", None) or config.get_text_config()
        scale = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1.0
        scale /= vars(config).get("logits_scaling") or 1.0  # MiniCPM3's is a property, and applies before the head
        cap = getattr(config, "final_logit_softcapping", None) or getattr(config, "logits_soft_cap", None)
        return cls(scale, cap)

    def apply(self, logits: Tensor, copy: bool = False) -> Tensor:
        """Returns the model's logits in fp32, given its head's output, which may be overwritten unless `copy`."""
        logits = logits.to(torch.float32, copy=copy)
        if self.scale != 1:
            logits *= self.scale
        if self.cap:
            logits.div_(self.cap).tanh_().mul_(self.cap)
        return logits

    def backward(self, gradient: Tensor, logits: Tensor, factors: Tensor) -> Tensor:
        """Turns a gradient of what `apply` returned into `factors` times that of its input, overwriting both."""
        if self.cap:
            gradient *= logits.div_(self.cap).square_().neg_().add_(1)
        return gradient.mul_(factors * self.scale)


ChunkLoss = Callable[..., tuple[Tensor, Tensor | None]]
LogitsOfTargets = Callable[[Tensor], Tensor]  # from [rows] indices of targets to fp32 [rows, vocabulary]


def chunk_loss(
    logits: Tensor, targets: Tensor, factors: Tensor, rule: LogitRule, with_grad: bool, decoding: Decoding | None = None
) -> tuple[Tensor, Tensor | None]:
    """Returns a chunk's loss and, if asked, its gradient. logits: [rows, vocabulary]; targets, factors: [rows, 1].

    Eager code saves memory by working in place, so the logits may be overwritten.
    """
    dtype = logits.dtype
    is_compiling = torch.compiler.is_compiling()
    logits = rule.apply(logits, copy=is_compiling)
    log_probabilities = decoding.log_softmax(logits, targets) if decoding else logits.log_softmax(-1)
    loss = -(log_probabilities.gather(1, targets) * factors).sum()
    if not with_grad:
        return loss, None
    gradient = log_probabilities.exp_()
    if is_compiling:  # a comparison fuses with what surrounds it, and a scatter doesn't
        gradient -= (torch.arange(logits.shape[1], device=logits.device) == targets).float()
    else:
        gradient.scatter_add_(1, targets, logits.new_full(targets.shape, -1))
    if decoding:
        factors = factors / decoding.temperature
    return loss, rule.backward(gradient, logits, factors).to(dtype)


def head_loss(
    hidden: Tensor,
    head: "Head",
    targets: Tensor,
    rule: LogitRule,
    factors: Tensor,
    loss_of_chunk: ChunkLoss = chunk_loss,
) -> Tensor:
    """Returns the fp32 sum of each token's loss times its factor. hidden: [targets, hidden]; the others: [targets]."""
    weight, bias = head.weight, head.bias
    with_grad = torch.is_grad_enabled()
    return _HeadLoss.apply(hidden.to(weight.dtype), weight, bias, targets, rule, factors, with_grad, loss_of_chunk)


def head_log_probabilities(
    hidden: Tensor,
    head: "Head",
    targets: Tensor,
    rule: LogitRule,
    loss_of_chunk: ChunkLoss = chunk_loss,
    decoding: Decoding = UNCHANGED,
) -> Tensor:
    """Returns each target's log-probability in fp32. hidden: [targets, hidden]; the targets and result: [targets]."""
    weight, bias = head.weight, head.bias
    if decoding != UNCHANGED:
        loss_of_chunk = partial(chunk_loss, decoding=decoding)
    return _LogProbabilities.apply(hidden.to(weight.dtype), weight, bias, targets, rule, loss_of_chunk, decoding)


class Head(NamedTuple):
    weight: Tensor  # [vocabulary, hidden]
    bias: Tensor | None

    @classmethod
    def of(cls, model: "PreTrainedModel") -> "Head":
        layer = model.get_output_embeddings()
        if hasattr(model, "final_logits_bias"):  # BART's family keeps its bias in a buffer of the model
            return cls(layer.weight, model.final_logits_bias[0].to(layer.weight.dtype))
        return cls(layer.weight, getattr(layer, "original_module", layer).bias)  # peft's wrapper shows only the weight


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    device = "cpu" if hidden.is_cpu else "cuda"
    rows = rows_in_a_chunk(device, len(weight), weight.requires_grad)
    return [slice(start, start + rows) for start in range(0, len(hidden), rows)]


def _loss_and_gradients(
    inputs: tuple[Tensor, Tensor, Tensor | None],
    needed: Sequence[bool],
    targets: Tensor,
    rule: LogitRule,
    factors: Tensor,
    loss_of_chunk: ChunkLoss,
) -> tuple[Tensor, list[Tensor | None]]:
    """Returns the summed loss, and its gradient for each of `inputs` (hidden, weight, bias) that is `needed`."""
    hidden, weight, bias = inputs
    chunks = _chunks(hidden, weight)
    sum_dtype = torch.float32 if len(chunks) > 1 else weight.dtype  # half precision would lose small terms
    d_hidden, d_weight, d_bias = (
        torch.zeros_like(tensor, dtype=dtype) if tensor is not None and is_needed else None
        for tensor, is_needed, dtype in zip(inputs, needed, (hidden.dtype, sum_dtype, sum_dtype), strict=True)
    )
    total = hidden.new_zeros((), dtype=torch.float32)
    for part in chunks:
        chunk = hidden[part]
        labels = targets[part, None].clone()  # a view would be recompiled
        factor = factors[part, None].clone()
        loss, d_logits = loss_of_chunk(linear(chunk, weight, bias), labels, factor, rule, any(needed))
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
    return total, [None if grad is None else grad.to(weight.dtype) for grad in (d_hidden, d_weight, d_bias)]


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
        needed = [with_grad and each for each in ctx.needs_input_grad[:3]]
        inputs = (hidden, weight, bias)
        total, ctx.gradients = _loss_and_gradients(inputs, needed, targets, rule, factors, loss_of_chunk)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [None if gradient is None else gradient.mul_(upstream) for gradient in ctx.gradients]
        del ctx.gradients
        return (*gradients, None, None, None, None, None)


class _LogProbabilities(torch.autograd.Function):
    """Computes the logits again in the backward pass, since only then is each token's weight in the loss known."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        rule: LogitRule,
        loss_of_chunk: ChunkLoss,
        decoding: Decoding,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.rule = rule
        ctx.loss_of_chunk = loss_of_chunk
        found = hidden.new_empty(len(targets), dtype=torch.float32)
        for part in _chunks(hidden, weight):
            logits = rule.apply(linear(hidden[part], weight, bias))
            drawn = targets[part, None]
            found[part] = decoding.log_softmax(logits, drawn).gather(1, drawn).squeeze(1)
        return found

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        inputs = (hidden, weight, bias)
        needed = ctx.needs_input_grad[:3]
        _, gradients = _loss_and_gradients(inputs, needed, targets, ctx.rule, -upstream, ctx.loss_of_chunk)
        return (*gradients, None, None, None, None)
