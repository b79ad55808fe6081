"""Merging an adapter into the base model's weights, one tensor at a time."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from raytrain_app.model.transforms.tuning.adapter_files import MAGNITUDE, TOKENS, A, B
from raytrain_app.model.transforms.tuning.lora_config import scale_of

if TYPE_CHECKING:
    from peft import LoraConfig


def merged(
    name: str, weight: torch.Tensor, adapter: Mapping[str, torch.Tensor], config: "LoraConfig", model: PreTrainedModel
) -> torch.Tensor:
    """Returns a parameter of the base `model`, with what the adapter adds to it or replaces in it."""
    layer, _, kind = name.rpartition(".")
    if name in adapter:
        return adapter[name]
    if kind == "weight" and layer + A in adapter:
        scaling = scale_of(config.lora_alpha, config.r, config.use_rslora)
        is_transposed = isinstance(model.get_submodule(layer), Conv1D)
        a, b = adapter[layer + A], adapter[layer + B]
        left, right = (a.T, b.T) if is_transposed else (b, a)
        weight = weight.to(torch.float32, copy=True).addmm_(left, right, alpha=scaling)
        if config.use_dora:
            by_output = weight.T if is_transposed else weight
            by_output *= (adapter[layer + MAGNITUDE] / by_output.norm(dim=1))[:, None]
        return weight
    table = _table_with_trained_tokens(name, adapter, model)
    if table:
        indices = config.trainable_token_indices
        rows = torch.tensor(indices[table] if isinstance(indices, dict) else indices)
        return weight.to(torch.float32, copy=True).index_copy_(0, rows, adapter[table + TOKENS])
    return weight


def is_changed(name: str, adapter: Mapping[str, torch.Tensor], model: PreTrainedModel) -> bool:
    """Tells whether the adapter changes this parameter of the base `model`."""
    layer, _, kind = name.rpartition(".")
    is_adapted = kind == "weight" and layer + A in adapter
    return is_adapted or name in adapter or _table_with_trained_tokens(name, adapter, model) is not None


def _table_with_trained_tokens(name: str, adapter: Mapping[str, torch.Tensor], model: PreTrainedModel) -> str | None:
    layer, _, kind = name.rpartition(".")
    for table in (key.removesuffix(TOKENS) for key in adapter if key.endswith(TOKENS)):
        # Compared by identity, since peft may not wrap the tied name that the checkpoint uses, as in Marian.
        if model.get_submodule(table).weight is getattr(model.get_submodule(layer), kind):
            return table
    return None
