"""Multiplies rows that are sorted by expert with their experts' matrices: by a grouped matmul, or else by a loop."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from raytrain_app.model import products
from raytrain_app.parallel.compat import grouped_mm
from raytrain_app.parallel.opaque import opaque

_ALIGNMENT = 16  # bytes, of the grouped matmul's operands and of their rows
_is_kernel_trusted = True


def trust_kernel(is_trusted: bool) -> None:
    """Chooses, for this whole process, between the grouped matmul wherever it applies and the loop."""
    global _is_kernel_trusted
    _is_kernel_trusted = is_trusted


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor, is_in_by_out: bool = False) -> Tensor:
    """Returns [rows, out]. rows: [rows, in]; weights: [experts, out, in]; ends: where each expert's rows end, int32."""
    return _GroupedLinear.apply(rows, weights, ends, is_in_by_out)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, ends: Tensor, is_in_by_out: bool) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weights, ends)
        ctx.is_in_by_out = is_in_by_out
        return _product(rows, weights, ends, is_in_by_out)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights, ends = ctx.saved_tensors
        left, right = (rows, upstream) if ctx.is_in_by_out else (upstream, rows)
        d_rows = _product(upstream, weights, ends, not ctx.is_in_by_out) if ctx.needs_input_grad[0] else None
        d_weights = _outer_products(left, right, ends) if ctx.needs_input_grad[1] else None
        return d_rows, d_weights, None, None


def product(rows: Tensor, weights: Tensor, ends: Tensor, is_in_by_out: bool) -> Tensor:
    """Computes `grouped_linear` without autograd."""
    rows = rows.contiguous()
    if _has_kernel(rows, weights):
        return grouped_mm(rows, weights if is_in_by_out else weights.mT, offs=ends)
    output = rows.new_empty(len(rows), weights.shape[2 if is_in_by_out else 1])
    for expert, own in _runs(ends):
        output[own] = products.linear(rows[own], weights[expert].T if is_in_by_out else weights[expert])
    return output


def _product_shape(rows: Tensor, weights: Tensor, ends: Tensor, is_in_by_out: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], weights.shape[2 if is_in_by_out else 1])


_product = opaque("grouped_product", _product_shape)(product)


@opaque("grouped_outer", lambda left, right, ends: left.new_empty(ends.shape[0], left.shape[1], right.shape[1]))
def _outer_products(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Returns `left.T @ right` over each expert's rows, which is zero for an expert without any."""
    left, right = left.contiguous(), right.contiguous()
    if _has_kernel(left, right):
        # CUDA's kernel leaves such an expert's matrix uninitialised, and multiplying by zero would keep a NaN.
        is_unused = ends.diff(prepend=ends.new_zeros(1)) == 0
        return grouped_mm(left.T, right, offs=ends).masked_fill_(is_unused[:, None, None], 0)
    output = left.new_zeros(len(ends), left.shape[1], right.shape[1])
    for expert, own in _runs(ends):
        output[expert] = products.linear(left[own].T, right[own].T)
    return output


def _has_kernel(*operands: Tensor) -> bool:
    first = operands[0]
    if grouped_mm is None or not _is_kernel_trusted or not len(first) or (first.is_cpu and products.USE_ONEDNN):
        return False
    if first.is_cuda and torch.cuda.get_device_capability(first.device)[0] < 8:
        return False
    sizes = [size * each.itemsize for each in operands for size in each.shape[1:]]
    offsets = [each.storage_offset() * each.itemsize for each in operands]
    return all(count % _ALIGNMENT == 0 for count in sizes + offsets)


def _runs(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """Yields each expert that has rows, with its rows."""
    bounds = enumerate(pairwise([0, *ends.tolist()]))
    return ((expert, slice(start, stop)) for expert, (start, stop) in bounds if start < stop)
