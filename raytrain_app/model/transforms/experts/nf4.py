"""Fused experts in 4 bits. Each expert's matrix is quantised alone, so the bytes stay stacked by expert."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from raytrain_app.model.bitsandbytes_import import bitsandbytes
from raytrain_app.model.transforms.experts import CODES, SCALES, is_in_by_out, matrix_names
from raytrain_app.model.transforms.experts.products import product
from raytrain_app.model.transforms.quantization import nf4
from raytrain_app.parallel.opaque import opaque


def quantize_experts(experts: Any, scale_dtype: torch.dtype) -> None:
    """Replaces the matrices of a module on the meta device by their codes and scales."""
    bitsandbytes()
    experts.scale_dtype = scale_dtype
    experts.matrix_shapes = {}
    for name in matrix_names(experts):
        count, *experts.matrix_shapes[name] = getattr(experts, name).shape
        delattr(experts, name)
        blocks = math.ceil(math.prod(experts.matrix_shapes[name]) / nf4.BLOCK)
        for part, size in ((CODES, nf4.BLOCK // 2), (SCALES, scale_dtype.itemsize)):
            empty = torch.empty(count, blocks, size, dtype=torch.uint8, device="meta")
            experts.register_parameter(name + part, nn.Parameter(empty, requires_grad=False))


def initial_expert_bytes(experts: Any, name: str, read: Callable[[str], Tensor]) -> Tensor:
    """Returns some experts' codes or scales. `read` returns those experts' values of a matrix, by its name."""
    convert = nf4.codes_of if name.endswith(CODES) else nf4.scales_of
    matrices = read(name.removesuffix(CODES).removesuffix(SCALES))
    values = torch.empty(len(matrices), *getattr(experts, name).shape[1:], dtype=torch.uint8)
    for matrix, converted in zip(matrices, values, strict=True):
        converted.copy_(convert(matrix.flatten(), experts.scale_dtype))
    return values


def nf4_grouped_linear(experts: Any, name: str, rows: Tensor, ends: Tensor) -> Tensor:
    """Computes `grouped_linear` with one of the module's matrices."""
    stored = (getattr(experts, name + CODES), getattr(experts, name + SCALES))
    return _GroupedNf4Product.apply(
        rows, ends, *stored, experts.matrix_shapes[name], experts.scale_dtype, is_in_by_out(experts)
    )


def _product_shape(rows: Tensor, *rest: Any) -> Tensor:
    *_, shape, _, in_by_out = rest
    return rows.new_empty(rows.shape[0], shape[1] if in_by_out else shape[0])


@opaque("nf4_grouped_product", _product_shape)
def _product(
    rows: Tensor,
    ends: Tensor,
    codes: Tensor,
    scales: Tensor,
    shape: list[int],
    scale_dtype: torch.dtype,
    in_by_out: bool,
) -> Tensor:
    padded = [len(codes), codes.shape[1] * nf4.BLOCK]
    values = nf4.dequantized(codes.flatten(0, 1), scales, padded, scale_dtype, rows.dtype)
    return product(rows, values[:, : math.prod(shape)].reshape(len(codes), *shape), ends, in_by_out)


class _GroupedNf4Product(torch.autograd.Function):
    """Each pass dequantises the matrices anew, and drops them."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        ends: Tensor,
        codes: Tensor,
        scales: Tensor,
        shape: list[int],
        dtype: torch.dtype,
        in_by_out: bool,
    ) -> Tensor:
        ctx.save_for_backward(ends, codes, scales)
        ctx.settings = (shape, dtype, not in_by_out)
        return _product(rows, ends, codes, scales, shape, dtype, in_by_out)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _product(upstream, *ctx.saved_tensors, *ctx.settings), None, None, None, None, None, None
