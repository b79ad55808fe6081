"""Canaries: weights that are wrong on purpose, by so much that a server which loads them can't help showing it.

A real update proves nothing. At a low learning rate, it changes a reply by less than rounding in bf16 does.
"""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save

from raytrain_app.model.load.files import ADAPTER

_STRENGTH = 4  # about twice the size of a layer's input is added to its output
_SIGN = 0x80  # in the last byte of a little-endian float


def write_adapter_canary(adapter: Path, canary: Path) -> None:
    """Writes the adapter with large random values for each B."""
    config = json.loads((adapter / ADAPTER.config).read_bytes())
    deviation = _STRENGTH * config["r"] ** 0.5 / config["lora_alpha"]
    generator = torch.Generator().manual_seed(0)
    tensors = load_file(adapter / ADAPTER.weights)
    for key in sorted(tensors):
        if ".lora_B." in key:
            tensors[key] = deviation * torch.randn(tensors[key].shape, generator=generator)
    (canary / ADAPTER.weights).write_bytes(save(tensors, metadata={"format": "pt"}))
    shutil.copyfile(adapter / ADAPTER.config, canary / ADAPTER.config)


def write_model_canary(model: Path, canary: Path) -> None:
    """Writes the model with another sign for the first value of each tensor in one file. The rest are links."""
    changed = min(model.glob("*.safetensors"))
    for file in set(model.iterdir()) - {changed}:
        (canary / file.name).symlink_to(Path("..", model.name, file.name))
    with shutil.copyfile(changed, canary / changed.name).open("r+b") as copy:
        header_bytes = int.from_bytes(copy.read(8), "little")
        header = json.loads(copy.read(header_bytes))
        for entry in header.values():
            size = {"F32": 4, "BF16": 2, "F16": 2}.get(entry.get("dtype"))
            if size and all(entry["shape"]):
                place = 8 + header_bytes + entry["data_offsets"][0] + size - 1
                copy.seek(place)
                flipped = copy.read(1)[0] ^ _SIGN
                copy.seek(place)
                copy.write(bytes([flipped]))
