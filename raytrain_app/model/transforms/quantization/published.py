"""Checkpoints that are published quantised, seen as ordinary ones. Each tensor is dequantised when it is read."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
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
    dequantize: Callable[[], Tensor]


@dataclass(frozen=True)
class PublishedWeights:
    stored: Mapping[str, Tensor]  # meta tensors
    read: Read
    settings: Mapping[str, Any]  # quantization_config
    dtype: torch.dtype  # to dequantise to
    has_conv1d: bool


def _bnb_weights(checkpoint: PublishedWeights) -> Iterator[Quantized]:
    def dequantize(key: str, parts: list[str]) -> Tensor:
        library = bitsandbytes()
        state = library.QuantState.from_dict({part: checkpoint.read(part) for part in parts}, torch.device("cpu"))
        weight = library.dequantize_4bit(checkpoint.read(key), state)
        return weight.T.contiguous() if checkpoint.has_conv1d else weight  # a Conv1D is saved as a Linear

    for state in checkpoint.stored:
        key, is_state, _ = state.partition(BNB_STATE)
        if is_state:
            parts = [state, *(f"{key}.{part}" for part in BNB_PARTS if f"{key}.{part}" in checkpoint.stored)]
            shape = tuple(json.loads(checkpoint.read(state).numpy().tobytes())["shape"])
            shape = shape[::-1] if checkpoint.has_conv1d else shape
            yield Quantized(key, shape, [key, *parts], partial(dequantize, key, parts))


def _fp8_weights(checkpoint: PublishedWeights) -> Iterator[Quantized]:
    def dequantize(key: str) -> Tensor:
        stored = checkpoint.read(key)
        scales = checkpoint.read(key + _FP8_SCALE)
        scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()  # E8M0 as bytes
        height, width = checkpoint.settings.get("weight_block_size") or stored.shape[-2:]
        scales = scales.reshape(*stored.shape[:-2], -(-stored.shape[-2] // height), -1)
        weight = torch.empty(stored.shape, dtype=checkpoint.dtype)
        for index, top in enumerate(range(0, stored.shape[-2], height)):  # the last blocks may be cut short
            by_column = scales[..., index, None, :].repeat_interleave(width, -1)[..., : stored.shape[-1]]
            weight[..., top : top + height, :] = stored[..., top : top + height, :].float() * by_column
        return weight

    for key, tensor in checkpoint.stored.items():
        if tensor.dtype == torch.float8_e4m3fn and key + _FP8_SCALE in checkpoint.stored:
            layer = key.removesuffix("weight") if key.endswith(".weight") else f"{key}_"
            parts = [key, key + _FP8_SCALE, f"{layer}activation_scale", f"{layer}input_scale"]
            yield Quantized(key, tuple(tensor.shape), parts, partial(dequantize, key))


def _mxfp4_weights(checkpoint: PublishedWeights) -> Iterator[Quantized]:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def dequantize(parts: list[str], shape: tuple[int, ...]) -> Tensor:
        weight = torch.empty(shape, dtype=checkpoint.dtype)
        for expert, (blocks, scales) in enumerate(zip(*map(checkpoint.read, parts), strict=True)):
            weight[expert] = convert_moe_packed_tensors(blocks[None], scales[None], dtype=checkpoint.dtype)[0]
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
