"""Which of a model's layers QLoRA quantises, and the dtype of their scales."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from raytrain_app.config.schema.model import LoraSection
from raytrain_app.model.kinds.towers import text_modules, whole_model
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.load.weights import Weights
from raytrain_app.model.transforms.experts import matrix_names
from raytrain_app.model.transforms.experts.adapters import adapted_experts
from raytrain_app.model.transforms.experts.nf4 import initial_expert_bytes, quantize_experts
from raytrain_app.model.transforms.quantization.compat import is_skipped_in_4bit, modules_kept_in_fp32
from raytrain_app.model.transforms.quantization.nf4 import Nf4Linear, quantize_linear


def quantizable_layers(
    model: PreTrainedModel, source: ModelSource, lora: LoraSection, trained: Collection[nn.Parameter]
) -> dict[str, nn.Module]:
    """Returns the frozen linear layers and the adapted fused experts, by name."""
    return _linear_layers(model, source, trained) | adapted_experts(model, lora)


def _linear_layers(
    model: PreTrainedModel, source: ModelSource, trained: Collection[nn.Parameter]
) -> dict[str, nn.Module]:
    """Returns the layers that `transformers` quantises with `load_in_4bit`, less a tower's and the trained ones.

    If the base is published in 4 bits, the layers that its publisher kept in 16 are left out too.
    """
    text = text_modules(model)
    kept = modules_kept_in_fp32(model)
    skipped = (source.quantization or {}).get("llm_int8_skip_modules")
    return {
        name: layer
        for name, layer in model.named_modules()
        if type(layer) in (nn.Linear, Conv1D)
        and layer is not model.get_output_embeddings()
        and layer.weight not in trained
        and name in text
        and kept.isdisjoint(name.split("."))
        and not (skipped and is_skipped_in_4bit(whole_model(source).outer_name(name), skipped))
    }


def quantize_layers(layers: Iterable[nn.Module], scale_dtype: torch.dtype, compute_dtype: torch.dtype) -> None:
    """Gives linear layers and fused experts on the meta device their 4-bit parameters, in place."""
    for layer in layers:
        if isinstance(layer, nn.Linear | Conv1D):
            quantize_linear(layer, scale_dtype, compute_dtype)
        else:
            quantize_experts(layer, scale_dtype)


def initial_bytes(layer: nn.Module, name: str, weights: Weights, rows: slice) -> torch.Tensor:
    """Returns some rows of a 4-bit layer's codes or scales. `name` is the parameter's, in a model without adapters."""
    owner, _, attribute = name.rpartition(".")
    if isinstance(layer, Nf4Linear):
        return layer.initial_value(attribute, partial(weights.read_for_two, f"{owner}.weight"), rows)
    return initial_expert_bytes(layer, attribute, lambda matrix: weights.read_for_two(f"{owner}.{matrix}", rows))


def quantized_weights(layers: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Maps the name of each weight that these layers will hold in 4 bits to its layer."""
    return {f"{name}.{weight}": layer for name, layer in layers.items() for weight in _weight_names(layer)}


def _weight_names(layer: nn.Module) -> tuple[str, ...]:
    return ("weight",) if isinstance(layer, nn.Linear | Conv1D) else matrix_names(layer)


def scale_dtype_of(source: ModelSource) -> torch.dtype:
    """Returns the dtype of the scales. A scale is its block's largest magnitude, so the weights' own dtype is exact."""
    return torch.float16 if source.config().dtype == torch.float16 else torch.bfloat16
