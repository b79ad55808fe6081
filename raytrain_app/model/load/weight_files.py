"""A checkpoint's safetensors files, read a tensor at a time under the checkpoint's own keys."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers.pytorch_utils import Conv1D

from raytrain_app.errors import JobError, first_line
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.transforms.quantization.published import (
    PublishedWeights,
    Quantized,
    quantized_weights,
    refuse_raw_codes,
)

ALL_ROWS = slice(None)


class WeightFiles:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.folder = paths[0].parent
        self.stored: dict[str, torch.Tensor] = {}  # meta tensors
        self._paths: dict[str, Path] = {}
        self._quantized: dict[str, Quantized] = {}
        for path in paths:
            self._index(path)

    @classmethod
    def of(cls, source: ModelSource, model: nn.Module, dtype: torch.dtype) -> "WeightFiles":
        """Opens the source's weights. A quantised checkpoint then reads as an ordinary checkpoint of `dtype`."""
        files = cls(source.files.weight_paths())
        if source.quantization:
            has_conv1d = any(isinstance(module, Conv1D) for module in model.modules())
            files._dequantize(source.quantization, dtype, has_conv1d)
        return files

    def check_readable(self, key: str, name: str) -> None:
        """Raises `JobError` if the tensor at `key` can't give the values of the parameter `name`."""
        refuse_raw_codes(name, self.stored[key], self.folder)

    def _dequantize(self, settings: Mapping[str, Any], dtype: torch.dtype, has_conv1d: bool) -> None:
        published = PublishedWeights(self.stored, self._read_stored, settings, dtype, has_conv1d)
        for weight in quantized_weights(published):
            for part in weight.parts:
                self.stored.pop(part, None)
            self.stored[weight.key] = torch.empty(weight.shape, dtype=dtype, device="meta")
            self._quantized[weight.key] = weight

    def read(self, key: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        """Returns some consecutive rows of a tensor, or all of a scalar."""
        if key not in self._quantized:
            tensor = self._read_stored(key)
            return tensor[rows] if tensor.ndim else tensor
        stored = self.stored[key]
        wanted = range(len(stored))[rows]
        if not wanted:
            return torch.empty(0, *stored.shape[1:], dtype=stored.dtype)
        try:
            return self._quantized[key].dequantize(wanted).to(stored.dtype)
        except (KeyError, ValueError, RuntimeError) as error:
            raise JobError(
                f"model.path: can't dequantise {key} in {self.folder} ({first_line(error)}); "
                "restore the model's files, or use the model in 16 bits."
            ) from None

    def _read_stored(self, key: str) -> torch.Tensor:
        """Returns a memory-mapped tensor: only the pages that are used get read, and they are freed with it."""
        with safe_open(self._paths[key], "pt") as file:
            return file.get_tensor(key)

    def _index(self, path: Path) -> None:
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    self._paths[key] = path
                    self.stored[key] = file.get_tensor(key).to("meta")
        except (SafetensorError, OSError) as error:
            raise JobError(
                f"model.path: can't read {path} ({first_line(error)}); every node needs that file, whole."
            ) from None
