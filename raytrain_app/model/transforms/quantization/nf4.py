"""Frozen linear layers in 4 bits, with bitsandbytes' NF4 format and kernels.

A weight is flattened and cut into blocks of 64 values. Each block is one row of two byte tensors: its 4-bit codes, and
its 16-bit scale. FSDP shards and gathers those rows like any other parameter's, so no layout can split a block.

That is the format that `transformers` serves, and it dequantised 12 times as fast as torchao's on a CPU core. torchao's
`NF4Tensor` also needs each shard to be a multiple of 16,384 values, so it refuses SmolLM2's matrices and most worker
counts.

A weight is two ordinary parameters of bytes, with a row for each block, so FSDP shards it with no tensor subclass.
Double quantisation would save 0.015 bytes a weight, but ties each block to the mean of the whole tensor.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from raytrain_app.model.bitsandbytes_import import bitsandbytes
from raytrain_app.model.products import linear
from raytrain_app.parallel.opaque import opaque

BLOCK = 64
BYTES_PER_VALUE = 0.5 + 2 / BLOCK
_BLOCKS_AT_ONCE = 1 << 12  # the library's quantiser makes several fp32 copies of its input

ReadRows = Callable[[slice], Tensor]  # returns rows of a weight as it is stored


class Nf4Linear(nn.Linear):
    codes: nn.Parameter  # uint8 [blocks, 32]
    scales: nn.Parameter  # uint8 [blocks, 2]; as bytes, so that FSDP does not cast them to the precision
    scale_dtype: torch.dtype
    compute_dtype: torch.dtype
    is_transposed: bool  # the layer was a Conv1D, whose weight is [in, out]

    def forward(self, inputs: Tensor) -> Tensor:
        shape = [self.out_features, self.in_features]
        output = _Nf4Product.apply(inputs, self.codes, self.scales, shape, self.scale_dtype)
        return output if self.bias is None else output + self.bias

    def forward_with_lora(self, inputs: Tensor, low_rank: Tensor, b: Tensor) -> Tensor:
        """Returns the layer's output plus `low_rank @ b.T`. inputs: [rows, in]; low_rank: [rows, rank]."""
        return self(inputs).addmm_(low_rank, b.T)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The dequantised weight, for code that reads it directly, as DoRA and Mamba do."""
        shape = [self.out_features, self.in_features]
        weight = dequantized(self.codes, self.scales, shape, self.scale_dtype, self.compute_dtype)
        return weight.T if self.is_transposed else weight

    def initial_value(self, name: str, read: ReadRows, blocks: slice) -> Tensor:
        """Returns some rows of `codes` or `scales`. It reads only the rows of the weight that those blocks lie in."""
        first, last, _ = blocks.indices(len(self.codes))
        start, stop = first * BLOCK, last * BLOCK
        width = self.in_features
        rows = slice(start // width, math.ceil(stop / width))
        weight = read(slice(None)).T[rows] if self.is_transposed else read(rows)
        values = weight.flatten()[start % width :][: stop - start]
        convert = codes_of if name == "codes" else scales_of
        return convert(values, self.scale_dtype)


def quantize_linear(layer: Any, scale_dtype: torch.dtype, compute_dtype: torch.dtype) -> None:
    """Turns a layer on the meta device into `Nf4Linear`, in place, so that adapters and FSDP units still hold it."""
    bitsandbytes()
    layer.is_transposed = isinstance(layer, Conv1D)
    weight = layer.weight.T if layer.is_transposed else layer.weight
    layer.out_features, layer.in_features = weight.shape
    layer.scale_dtype = scale_dtype
    layer.compute_dtype = compute_dtype
    blocks = math.ceil(layer.weight.numel() / BLOCK)
    del layer.weight
    layer.__class__ = Nf4Linear
    for name, size in (("codes", BLOCK // 2), ("scales", scale_dtype.itemsize)):
        empty = torch.empty(blocks, size, dtype=torch.uint8, device="meta")
        layer.register_parameter(name, nn.Parameter(empty, requires_grad=False))


def as_quantized(weight: Tensor, scale_dtype: torch.dtype) -> Tensor:
    """Returns in fp32 the values that a 4-bit layer computes with. weight: [out, in]."""
    values = weight.flatten()
    codes = codes_of(values, scale_dtype)
    scales = scales_of(values, scale_dtype)
    return dequantized(codes, scales, list(weight.shape), scale_dtype, torch.float32)


def codes_of(values: Tensor, scale_dtype: torch.dtype) -> Tensor:
    """Quantises on the CPU whatever the device, so that every worker and every export rounds alike."""

    def quantize(blocks: Tensor) -> Tensor:
        return bitsandbytes().quantize_4bit(blocks, blocksize=BLOCK, quant_type="nf4")[0]

    return _by_block(values, scale_dtype, quantize, BLOCK // 2)


def scales_of(values: Tensor, scale_dtype: torch.dtype) -> Tensor:
    return _by_block(values, scale_dtype, lambda blocks: blocks.abs().amax(1).view(torch.uint8), scale_dtype.itemsize)


def _by_block(values: Tensor, dtype: torch.dtype, convert: Callable[[Tensor], Tensor], size: int) -> Tensor:
    """Converts each block to `size` bytes. The last block is filled with zeros, which don't change its scale."""
    converted = torch.empty(math.ceil(len(values) / BLOCK), size, dtype=torch.uint8)
    for first in range(0, len(converted), _BLOCKS_AT_ONCE):
        part = values[first * BLOCK :][: _BLOCKS_AT_ONCE * BLOCK].to(dtype)
        blocks = F.pad(part, (0, -len(part) % BLOCK)).view(-1, BLOCK)
        converted[first : first + len(blocks)] = convert(blocks).view(-1, size)
    return converted


def dequantized(
    codes: Tensor, scales: Tensor, shape: list[int], scale_dtype: torch.dtype, dtype: torch.dtype
) -> Tensor:
    absmax = scales.flatten().view(scale_dtype).float()
    blocks = torch.ops.bitsandbytes.dequantize_4bit.default(codes, absmax, BLOCK, "nf4", [len(codes), BLOCK], dtype)
    return blocks.flatten()[: shape[0] * shape[1]].view(shape)


def _product_shape(
    inputs: Tensor, codes: Tensor, scales: Tensor, shape: list[int], scale_dtype: torch.dtype, is_backward: bool
) -> Tensor:
    return inputs.new_empty(*inputs.shape[:-1], shape[1] if is_backward else shape[0])


# If the compiler saw the dequantised weight, it would keep that for the backward pass: the whole model in 16 bits.
@opaque("nf4_product", _product_shape)
def _product(
    inputs: Tensor, codes: Tensor, scales: Tensor, shape: list[int], scale_dtype: torch.dtype, is_backward: bool
) -> Tensor:
    weight = dequantized(codes, scales, shape, scale_dtype, inputs.dtype)
    output = linear(torch.atleast_2d(inputs).flatten(0, -2), weight.T if is_backward else weight)
    width = shape[1] if is_backward else shape[0]
    return output.view(*inputs.shape[:-1], width).detach()  # or autograd would forbid changing it in place


class _Nf4Product(torch.autograd.Function):
    """Computes `inputs @ weight.T`. Each pass dequantises the weight anew, and drops it."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, codes: Tensor, scales: Tensor, shape: list[int], scale_dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(codes, scales)
        ctx.shape = shape
        ctx.scale_dtype = scale_dtype
        return _product(inputs, codes, scales, shape, scale_dtype, False)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _product(upstream, *ctx.saved_tensors, ctx.shape, ctx.scale_dtype, True), None, None, None, None
