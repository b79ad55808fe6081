"""The sizes of a checkpoint's tensors, read from the headers of its files, so that the driver downloads no weights."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import huggingface_hub as hf
import pyarrow as pa

from raytrain_app.errors import JobError, RunError, first_line
from raytrain_app.model.load.files import Files
from raytrain_app.model.load.files.hub import HubFiles
from raytrain_app.storage.hub_retries import retrying
from raytrain_app.storage.location import Location

_LENGTH_BYTES = 8  # a safetensors file begins with the length of its header
_LONGEST_HEADER = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class TensorSize:
    elements: int
    bytes: int

    @classmethod
    def of(cls, shape: Sequence[int], offsets: Sequence[int]) -> "TensorSize":
        return cls(math.prod(shape), offsets[1] - offsets[0])


def tensor_sizes(files: Files) -> dict[str, TensorSize]:
    """Returns the size of each stored tensor, by its key in the checkpoint."""
    sizes: dict[str, TensorSize] = {}
    for name in files.weights:
        try:
            sizes |= _sizes_in(files, name)
        except RunError:
            raise
        except Exception as error:  # storage, the hub's HTTP library and a damaged header each have their own types
            raise JobError(
                f"model.path: can't read {name} in {files.location} ({first_line(error)}); "
                "check that the file is whole, and that this machine can reach it."
            ) from None
    return sizes


def _sizes_in(files: Files, name: str) -> dict[str, TensorSize]:
    if not isinstance(files, HubFiles):
        return (Location.of(files.location) / name).read_with(_read_header)
    cached = hf.try_to_load_from_cache(files.location, name, revision=files.revision)
    if isinstance(cached, str):
        return Location.of(cached).read_with(_read_header)
    request = partial(hf.parse_safetensors_file_metadata, files.location, name, revision=files.revision)
    tensors = retrying(files.location, request).tensors
    return {key: TensorSize.of(tensor.shape, tensor.data_offsets) for key, tensor in tensors.items()}


def _read_header(file: pa.NativeFile) -> dict[str, TensorSize]:
    length = int.from_bytes(file.read_at(_LENGTH_BYTES, 0), "little")
    if length > _LONGEST_HEADER:
        raise ValueError("it is not a safetensors file")
    header = json.loads(file.read_at(length, _LENGTH_BYTES))
    header.pop("__metadata__", None)
    return {key: TensorSize.of(tensor["shape"], tensor["data_offsets"]) for key, tensor in header.items()}
