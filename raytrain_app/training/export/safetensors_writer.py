"""Writes safetensors files one tensor at a time. The library's own writer needs a whole file in memory."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory

MAX_FILE_BYTES = 5 * 10**9

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def write_model(folder: Path, plan: Mapping[str, torch.Tensor], tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
    """Writes the tensors into one or more files. `plan` holds a meta tensor for each of them, in the same order."""
    shards = split_state_dict_into_shards_factory(
        dict(plan),
        # The library would move a tensor above the limit ahead of others, and the tensors come in order.
        get_storage_size=lambda tensor: min(tensor.nbytes, MAX_FILE_BYTES),
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=MAX_FILE_BYTES,
    )
    for name, keys in shards.filename_to_tensors.items():
        _write_file(folder / name, {key: plan[key] for key in keys}, tensors)
    if not shards.is_sharded:
        return
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in plan.values())},
        "weight_map": shards.tensor_to_filename,
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _write_file(path: Path, plan: Mapping[str, torch.Tensor], tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
    """Writes one file, taking as many of `tensors` as `plan` has entries."""
    entries = {}
    offsets = {}
    end = 0
    widest_first = sorted(plan.items(), key=lambda item: -item[1].itemsize)  # keeps every tensor aligned
    for key, meta in widest_first:
        offsets[key] = end
        end += meta.nbytes
        entries[key] = {"dtype": _DTYPES[meta.dtype], "shape": list(meta.shape), "data_offsets": [offsets[key], end]}
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for planned, meta in plan.items():
            key, tensor = next(tensors)
            assert (key, tensor.shape, tensor.dtype) == (planned, meta.shape, meta.dtype)
            file.seek(8 + len(header) + offsets[key])
            file.write(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
            del tensor  # before the next one is gathered
