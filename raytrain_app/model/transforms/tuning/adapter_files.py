"""An adapter's weights on disk. Their keys follow the base's whole architecture, and either naming is read."""

from collections.abc import Collection, Iterator

import torch
from safetensors import SafetensorError, safe_open

from raytrain_app.errors import JobError, first_line
from raytrain_app.model.kinds.towers import whole_model
from raytrain_app.model.load.files import ADAPTER
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.patterns import ending_in

# How the names of peft's parameters end in a model.
A = ".lora_A.default.weight"
B = ".lora_B.default.weight"
MAGNITUDE = ".lora_magnitude_vector.default.weight"
TOKENS = ".token_adapter.trainable_tokens_delta.default"

_PREFIX = "base_model.model."
_SAVED_B = ".lora_B.weight"


def saved_name(name: str, source: ModelSource) -> str:
    """Returns a trainable parameter's key in adapter_model.safetensors."""
    return _key(whole_model(source).outer_name(name))


def read_parameter(name: str, source: ModelSource) -> torch.Tensor:
    """Returns a trainable parameter's value in the adapter that the job starts from."""
    for file in _open_files(source):
        keys = set(file.keys())
        for key in (saved_name(name, source), _key(name)):
            if key in keys:
                return file.get_tensor(key)
    raise JobError(f"model.init_from: the adapter has no {saved_name(name, source)}; give one of this model.")


def read_token_rows(name: str, source: ModelSource) -> dict[int, torch.Tensor]:
    """Returns the rows of an embedding table or a head that the starting adapter holds, by token."""
    if not source.adapter:
        return {}
    indices = source.adapter.read_json(ADAPTER.config).get("trainable_token_indices")
    if isinstance(indices, dict):
        table = name.removesuffix(TOKENS)
        names = [table, whole_model(source).outer_name(table)]
        indices = next((ids for key, ids in indices.items() if ending_in(names, [key])), None)
    return dict(zip(indices, read_parameter(name, source), strict=True)) if indices else {}


def changed_layers(source: ModelSource, besides: Collection[str]) -> set[str]:
    """Returns the layers whose output the starting adapter changes, other than those in `besides`."""
    changed = set()
    for file in _open_files(source):
        for key in file.keys():  # noqa: SIM118 (not a dict)
            layer = whole_model(source).inner_name(key.removeprefix(_PREFIX).removesuffix(_SAVED_B))
            layer = layer.removesuffix(".base_layer")  # peft wraps a module once for each of its target_parameters
            if key.endswith(_SAVED_B) and layer not in besides and file.get_tensor(key).any():
                changed.add(layer)
    return changed


def _key(name: str) -> str:
    return _PREFIX + name.replace(MAGNITUDE, ".lora_magnitude_vector").replace(".default", "")


def _open_files(source: ModelSource) -> Iterator[safe_open]:
    if not source.adapter:
        return
    for path in source.adapter.weight_paths():
        try:
            file = safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise JobError(
                f"model.init_from: can't read {path} ({first_line(error)}); restore that file, or export the run again."
            ) from None
        with file:
            yield file
