"""Checks the fast attention kernels on a device, forward and backward, before a run uses them."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from transformers import PretrainedConfig

from raytrain_app.errors import first_line
from raytrain_app.model.packed.attention import bucketed, fused, portable
from raytrain_app.model.packed.attention.spans import Kernels, Scoring, Spans
from raytrain_app.parallel.context import ContextParallelGroup
from raytrain_app.parallel.slices import Slices

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Spans, Scoring], torch.Tensor]

_LENGTHS = [150, 3, 68]
_HEADS = 4
_KEY_HEADS = 2
_TOLERANCE = 0.03  # relative; bf16 rounding gives under 0.01, and a misplaced mask over 0.3
_RESULTS = ("output", "query gradient", "key gradient", "value gradient", "gradient of the bias or sinks")


def head_dim_of(config: PretrainedConfig) -> int:
    config = config.get_text_config()
    heads = getattr(config, "num_attention_heads", None)  # a Mamba has none, and may use any kernel
    return getattr(config, "head_dim", None) or (config.hidden_size // heads if heads else 64)


def flash_fault(device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
    """Returns why variable-length flash attention can't be trusted on this device, or None if it can."""
    return _first_fault(_differences(fused.attend, device, dtype, head_dim, [Scoring(head_dim**-0.5)]))


def flash_sinks_fault(device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
    """Returns why flash attention can't be trusted with attention sinks, which read more of its results."""
    return _first_fault(_differences(fused.attend, device, dtype, head_dim, [_with_sinks(device, head_dim)]))


def _with_sinks(device: torch.device, head_dim: int) -> Scoring:
    return Scoring(head_dim**-0.5, sinks=torch.linspace(-1, 3, _HEADS, device=device).requires_grad_())


def bucketed_fault(device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
    """Returns why the bucketed kernel can't be trusted on this device, or None if it can."""
    plain = Scoring(head_dim**-0.5)
    bias = torch.randn(21, _HEADS, generator=torch.Generator().manual_seed(1)).to(device).requires_grad_()
    scorings = [plain, replace(plain, bias=bias), replace(plain, cap=1.5), _with_sinks(device, head_dim)]
    fault = _first_fault(_differences(bucketed.attend, device, dtype, head_dim, scorings))
    return fault or _first_fault(_dropout_differences(device, dtype, head_dim, scorings))


def _first_fault(differences: Iterator[str]) -> str | None:
    try:
        with torch.enable_grad():
            return next(differences, None)
    except Exception as error:  # another release's kernel may not even take our arguments
        return first_line(error)


def _case(
    device: torch.device, dtype: torch.dtype, head_dim: int, ranks: int, causal: bool
) -> tuple[Spans, list[torch.Tensor]]:
    """Returns the last context-parallel rank's spans, with a random query, key, value and upstream gradient."""
    slices = Slices.of(_LENGTHS, ranks)
    generator = torch.Generator().manual_seed(0)
    prefixes = [(), (range(40),), (range(9),)] if causal and ranks > 1 else ()
    context = ContextParallelGroup(ranks, local_ranks=(ranks - 1,))
    spans = Spans(slices, slices, causal, context, device, Kernels(flash=True, bucketed=True), prefixes)
    queries = (len(slices.indices([0])), _HEADS, head_dim)
    keys = (sum(_LENGTHS), _KEY_HEADS, head_dim)
    tensors = [torch.randn(shape, generator=generator) for shape in (queries, keys, keys, queries)]
    return spans, [tensor.to(device, dtype).requires_grad_() for tensor in tensors]


def _differences(
    attend: Attend, device: torch.device, dtype: torch.dtype, head_dim: int, scorings: list[Scoring]
) -> Iterator[str]:
    for ranks, causal, window in ((1, True, None), (2, True, None), (2, True, 9), (2, False, None), (1, False, 9)):
        spans, (q, k, v, upstream) = _case(device, dtype, head_dim, ranks, causal)
        for scoring in (replace(unwindowed, window=window) for unwindowed in scorings):
            inputs = [each for each in (q, k, v, scoring.bias, scoring.sinks) if each is not None]
            actual = attend(q, k, v, spans, scoring)
            expected = portable.attend(q.float(), k.float(), v.float(), spans, scoring).to(dtype)
            results = [(output, *torch.autograd.grad(output, inputs, upstream)) for output in (actual, expected)]
            for what, tested, reference in zip(_RESULTS, *results, strict=False):
                if not (tested - reference).float().norm() <= _TOLERANCE * reference.float().norm():
                    yield f"its {what} differs from the portable kernel's"


def _dropout_differences(
    device: torch.device, dtype: torch.dtype, head_dim: int, scorings: list[Scoring]
) -> Iterator[str]:
    """Checks that both passes use one dropout mask: by linearity, <output, output> = <value, its gradient> then."""
    spans, (q, k, v, _) = _case(device, dtype, head_dim, ranks=1, causal=True)
    for scoring in scorings:
        output = bucketed.attend(q, k, v, spans, replace(scoring, dropout=0.5))
        (gradient,) = torch.autograd.grad(output, v, output.detach())
        forward = output.float().square().sum()
        backward = (v.float() * gradient.float()).sum()
        if not (forward - backward).abs() <= _TOLERANCE * forward:
            yield "its backward pass drops other weights than its forward pass"
