"""Matrix products by the fastest back end. torch calls MKL, which oneDNN beats on AMD's AVX-512 processors."""

import torch
import torch.nn.functional as F

from raytrain_app.parallel.compat import cpu_capabilities, onednn_linear

LEAST_FOR_ONEDNN = 64  # on each of a product's three sides; below it, rearranging the operands costs more than it saves

_CPU = cpu_capabilities()
_IS_AMD = "AMD" in _CPU.get("cpu_name", "")
USE_ONEDNN = onednn_linear is not None and _IS_AMD and _CPU.get("avx512_f", False)
# On AMD's processors, MKL multiplies a few rows by a matrix far more slowly than that matrix by a few columns.
_MOST_ROWS_TO_SWAP = 6
_WIDE = 8192  # outputs, as of an LM head; oneDNN is faster for such a matrix even with a whole batch of rows
_MOST_ROWS_IF_WIDE = 64


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Multiplies [rows, in] by [out, in], giving [rows, out]. It is not differentiable."""
    if USE_ONEDNN and _is_cpu_fp32(inputs, weight) and min(*inputs.shape, *weight.shape) >= LEAST_FOR_ONEDNN:
        return onednn_linear(inputs, weight, bias, "none", [], "")
    return F.linear(inputs, weight, bias)


def decoding_linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Returns `linear`, by the product that is fastest when reading the weight takes most of the time."""
    if not (_IS_AMD and _is_cpu_fp32(inputs, weight) and len(inputs) > 1):
        return linear(inputs, weight, bias)
    if onednn_linear is not None and len(weight) >= _WIDE and len(inputs) <= _MOST_ROWS_IF_WIDE:
        transposed = onednn_linear(weight, inputs.contiguous(), None, "none", [], "")
    elif len(inputs) <= _MOST_ROWS_TO_SWAP:
        transposed = weight @ inputs.T
    else:
        return linear(inputs, weight, bias)
    output = transposed.T.contiguous()
    return output if bias is None else output.add_(bias)


def _is_cpu_fp32(inputs: torch.Tensor, weight: torch.Tensor) -> bool:
    return type(inputs) is torch.Tensor and inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32
