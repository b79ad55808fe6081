"""Checkpoints that are published quantised, seen as ordinary ones. Only the rows that are read get dequantised."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_app.errors import JobError
from raytrain_app.model.bitsandbytes_import import bitsandbytes

Read = Callable[[str], Tensor]  # returns a tensor of the checkpoint, by key

BNB_4BIT = "bitsandbytes 4-bit"
BNB_STATE = ".quant_state.bitsandbytes__"
BNB_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_FP8_SCALE = "_scale_inv"
_ADVICE = "use the model in 16 bits, with model.quantize: nf4 to save memory."


@dataclass(frozen=True)
class Quantized:
    """One weight of a quantised checkpoint."""

    key: str  # that an ordinary checkpoint would have
    shape: tuple[int, ...]
    parts: list[str]  # the keys that it is stored under
    dequantize: Callable[[range], Tensor]  # returns those rows, of which there is at least one


@dataclass(frozen=True)
class PublishedWeights:
    stored: Mapping[str, Tensor]  # meta tensors
    read: Read
    settings: Mapping[str, Any]  # quantization_config
    dtype: torch.dtype  # to dequantise to
    has_conv1d: bool


def _bnb_weights(checkpoint: PublishedWeights) -> Iterator[Quantized]:
    def dequantize(key: str, parts: list[str], rows: range) -> Tensor:
        library = bitsandbytes()
        state = library.QuantState.from_dict({part: checkpoint.read(part) for part in parts}, torch.device("cpu"))
        codes = checkpoint.read(key)
        if checkpoint.has_conv1d:  # which is saved as a Linear, so its rows lie across all blocks
            return library.dequantize_4bit(codes, state).T[rows.start : rows.stop].contiguous()
        return _bnb_rows(codes, state, rows)

    for state in checkpoint.stored:
        key, is_state, _ = state.partition(BNB_STATE)
        if is_state:
            parts = [state, *(f"{key}.{part}" for part in BNB_PARTS if f"{key}.{part}" in checkpoint.stored)]
            shape = tuple(json.loads(checkpoint.read(state).numpy().tobytes())["shape"])
            shape = shape[::-1] if checkpoint.has_conv1d else shape
            yield Quantized(key, shape, [key, *parts], partial(dequantize, key, parts))


def _bnb_rows(codes: Tensor, state: Any, rows: range) -> Tensor:
    """Dequantises the blocks that these rows lie in. `state` is the whole weight's `QuantState`."""
    library = bitsandbytes()
    scales = state.absmax
    if state.nested:
        scales = library.dequantize_blockwise(scales, state.state2) + state.offset
    width = math.prod(state.shape[1:])
    first = rows.start * width // state.blocksize
    last = math.ceil(rows.stop * width / state.blocksize)
    block_bytes = state.blocksize // 2
    own_codes = codes.flatten().view(torch.uint8)[first * block_bytes : last * block_bytes]
    blocks = F.pad(own_codes, (0, -len(own_codes) % block_bytes)).view(-1, block_bytes)
    values = torch.ops.bitsandbytes.dequantize_4bit.default(
        blocks,
        scales[first:last].float(),
        state.blocksize,
        state.quant_type,
        [len(blocks), state.blocksize],
        state.dtype,
    )
    skipped = rows.start * width - first * state.blocksize
    return values.flatten()[skipped : skipped + len(rows) * width].view(len(rows), *state.shape[1:])


def _fp8_weights(checkpoint: PublishedWeights) -> Iterator[Quantized]:
    def dequantize(key: str, rows: range) -> Tensor:
        stored = checkpoint.read(key)
        scales = checkpoint.read(key + _FP8_SCALE)
        scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()  # E8M0 as bytes
        height, width = checkpoint.settings.get("weight_block_size") or stored.shape[-2:]
        scales = scales.reshape(*stored.shape[:-2], -(-stored.shape[-2] // height), -1)
        if stored.ndim > 2:  # the rows are experts
            stored = stored[rows.start : rows.stop]
            scales = scales[rows.start : rows.stop]
            rows = range(stored.shape[-2])
        weight = torch.empty(*stored.shape[:-2], len(rows), stored.shape[-1], dtype=checkpoint.dtype)
        for index in range(rows.start // height, math.ceil(rows.stop / height)):
            top = max(rows.start, index * height)
            bottom = min(rows.stop, (index + 1) * height)
            by_column = scales[..., index, None, :].repeat_interleave(width, -1)[..., : stored.shape[-1]]
            weight[..., top - rows.start : bottom - rows.start, :] = stored[..., top:bottom, :].float() * by_column
        return weight

    for key, tensor in checkpoint.stored.items():
        if tensor.dtype == torch.float8_e4m3fn and key + _FP8_SCALE in checkpoint.stored:
            layer = key.removesuffix("weight") if key.endswith(".weight") else f"{key}_"
            parts = [key, key + _FP8_SCALE, f"{layer}activation_scale", f"{layer}input_scale"]
            yield Quantized(key, tuple(tensor.shape), parts, partial(dequantize, key))


def _mxfp4_weights(checkpoint: PublishedWeights) -> Iterator[Quantized]:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def dequantize(parts: list[str], shape: tuple[int, ...], experts: range) -> Tensor:
        blocks, scales = map(checkpoint.read, parts)
        if len(scales) != len(blocks):
            raise ValueError("its scales are for another number of experts")
        weight = torch.empty(len(experts), *shape[1:], dtype=checkpoint.dtype)
        for matrix, expert in zip(weight, experts, strict=True):
            one = slice(expert, expert + 1)
            matrix.copy_(convert_moe_packed_tensors(blocks[one], scales[one], dtype=checkpoint.dtype)[0])
        return weight

    for name, blocks in checkpoint.stored.items():
        key = name.removesuffix("_blocks")
        if key != name and f"{key}_scales" in checkpoint.stored and blocks.ndim == 4:
            experts, outputs, groups, group_bytes = blocks.shape
            parts = [name, f"{key}_scales"]
            shape = (experts, groups * group_bytes * 2, outputs)
            yield Quantized(key, shape, parts, partial(dequantize, parts, shape))


_FORMATS = {BNB_4BIT: _bnb_weights, "fp8": _fp8_weights, "mxfp4": _mxfp4_weights}


def without_quantization(settings: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """Returns a config.json without its `quantization_config`, and that key's value."""
    plain = dict(settings)
    quantization = plain.pop("quantization_config") if plain.get("quantization_config") else None
    if isinstance(plain.get("text_config"), dict):
        plain["text_config"], inner = without_quantization(plain["text_config"])
        quantization = quantization or inner
    return plain, quantization


def format_of(settings: Any) -> str:
    """Returns the name of the format that a `quantization_config` describes."""
    if not isinstance(settings, Mapping):
        return "an unnamed format"
    if settings.get("quant_method", "bitsandbytes") != "bitsandbytes":
        return str(settings["quant_method"])
    bits = [bits for bits in (4, 8) if settings.get(f"load_in_{bits}bit") or settings.get(f"_load_in_{bits}bit")]
    return f"bitsandbytes {bits[0]}-bit" if bits else "an unnamed format"


def refuse_unknown_format(settings: Any, location: str) -> None:
    if format_of(settings) not in _FORMATS:
        raise JobError(
            f"model.path: {location} is quantised with {format_of(settings)}, and only bitsandbytes 4-bit, block FP8 "
            f"and MXFP4 can be read; {_ADVICE}"
        )


def quantized_weights(checkpoint: PublishedWeights) -> list[Quantized]:
    return list(_FORMATS[format_of(checkpoint.settings)](checkpoint))


def refuse_raw_codes(name: str, stored: Tensor, folder: object) -> None:
    """Refuses a weight that is still quantised. Without its scales, it would load as plausible but wrong numbers."""
    if stored.itemsize == 1:
        kind = str(stored.dtype).removeprefix("torch.")
        raise JobError(
            f"model.path: {name} is stored as {kind} in {folder}, with no scales that can be read; {_ADVICE}"
        )
