"""LoRA on fused experts: matrices A and B for each expert, and `peft`'s way of storing them.

`peft` would add the adapter to a copy of every expert's weights in each pass, and keeps B with the experts innermost,
where they can't be divided among ranks. So its layout is used only on disk.
"""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from raytrain_app.config.schema.model import LoraSection
from raytrain_app.errors import JobError
from raytrain_app.model.kinds.towers import whole_model
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.patterns import ending_in
from raytrain_app.model.transforms.experts import (
    LORA_A,
    LORA_B,
    fused_experts,
    is_given_every_token,
    is_in_by_out,
    matrix_names,
)
from raytrain_app.model.transforms.experts.forward import take_over
from raytrain_app.model.transforms.tuning.adapter_files import A, B
from raytrain_app.model.transforms.tuning.whole_modules import parameters_of, whole_modules


def adapted_experts(model: PreTrainedModel, lora: LoraSection) -> dict[str, Any]:
    """Returns the modules of fused experts that get adapters, by name."""
    if not lora.experts:
        return {}
    found = fused_experts(model)
    if not found:
        raise JobError("model.lora.experts: this model has no fused experts; remove this key.")
    whole = parameters_of(whole_modules(model, lora.also_train))
    return {name: experts for name, experts in found.items() if whole.isdisjoint(experts.parameters())}


def adapted_matrices(model: PreTrainedModel, lora: LoraSection) -> list[str]:
    """Returns the names of the experts' stacked matrices that get adapters."""
    return _matrices_of(adapted_experts(model, lora))


def _matrices_of(modules: Mapping[str, nn.Module]) -> list[str]:
    return [f"{name}.{matrix}" for name, experts in modules.items() for matrix in matrix_names(experts)]


def check_same_experts(
    source: ModelSource, model: PreTrainedModel, lora: LoraSection, earlier_targets: list[str]
) -> None:
    """Raises `JobError` unless the `target_parameters` of the adapter in `init_from` are those that this job adapts."""
    outer_name = whole_model(source).outer_name
    found = {name for name, _ in model.named_parameters() if ending_in([name, outer_name(name)], earlier_targets)}
    if found == set(adapted_matrices(model, lora)):
        return
    if found and found != set(_matrices_of(fused_experts(model))):
        raise JobError("model.init_from: that adapter's target_parameters are not all of the experts; merge it first.")
    raise JobError(f"model.lora.experts: the adapter in model.init_from has {str(bool(found)).lower()}; use the same.")


def add_adapters(experts: Any, lora: LoraSection) -> None:
    """Adds the parameters to a module on the meta device."""
    take_over(experts)
    experts.lora_scaling = lora.alpha / (lora.rank**0.5 if lora.rslora else lora.rank)
    experts.lora_dropout = lora.dropout
    for name in matrix_names(experts):
        weights = getattr(experts, name)
        count, outputs, inputs = (weights.mT if is_in_by_out(experts) else weights).shape
        for part, shape in ((LORA_A, (count, lora.rank, inputs)), (LORA_B, (count, outputs, lora.rank))):
            experts.register_parameter(name + part, nn.Parameter(torch.empty(shape, device="meta")))


def is_expert_adapter(name: str) -> bool:
    return name.endswith((LORA_A, LORA_B))


def initial_adapter(name: str, shape: torch.Size, members: range, seed: int) -> Tensor:
    """Returns these experts' values. Each expert's A is drawn from peft's distribution, with a seed of its own."""
    values = torch.zeros(len(members), *shape[1:])
    if not name.endswith(LORA_A):
        return values
    bound = shape[2] ** -0.5
    for expert, matrix in zip(members, values, strict=True):
        generator = np.random.default_rng([seed, zlib.crc32(name.encode()), expert])
        matrix.copy_(torch.from_numpy(generator.uniform(-bound, bound, shape[1:])))
    return values


def is_adapted_matrix(name: str, adapter: Mapping[str, Tensor]) -> bool:
    """Tells whether a parameter of the base model is a stack of experts' matrices that the adapter adds to."""
    return name + LORA_A in adapter


def merged_experts(
    name: str, weights: Tensor, adapter: Mapping[str, Tensor], scaling: float, model: PreTrainedModel
) -> Tensor:
    """Returns the stacked matrices `name` of the base `model` in fp32, with each expert's adapter added."""
    experts = model.get_submodule(name.rpartition(".")[0])
    a, b = adapter[name + LORA_A], adapter[name + LORA_B]
    left, right = (a.mT, b.mT) if is_in_by_out(experts) else (b, a)
    return weights.to(torch.float32, copy=True).baddbmm_(left, right, alpha=scaling)


def peft_name(model: PreTrainedModel, name: str) -> str:
    """Returns peft's name for an adapter's parameter. It wraps the module for each matrix, the first innermost."""
    owner, _, attribute = name.rpartition(".")
    experts = model.get_submodule(owner)
    is_first = attribute.removesuffix(LORA_A).removesuffix(LORA_B) == matrix_names(experts)[0]
    if is_first:
        owner += ".base_layer"
    return owner + (A if _is_pefts_a(experts, name) else B)


def in_peft_layout(model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Converts the experts' adapters among these tensors, to [experts * rank, in] and [out, rank * experts]."""
    converted = {}
    for name, tensor in tensors.items():
        if is_expert_adapter(name):
            experts = model.get_submodule(name.rpartition(".")[0])
            tensor = tensor.mT if is_given_every_token(experts) else tensor
            tensor = tensor.flatten(0, 1) if _is_pefts_a(experts, name) else tensor.permute(1, 2, 0).flatten(1)
            converted[peft_name(model, name)] = tensor.contiguous()
        else:
            converted[name] = tensor
    return converted


def from_peft_layout(model: PreTrainedModel, name: str, stored: Tensor) -> Tensor:
    experts = model.get_submodule(name.rpartition(".")[0])
    if _is_pefts_a(experts, name):
        tensor = stored.unflatten(0, (experts.num_experts, -1))
    else:
        tensor = stored.unflatten(1, (-1, experts.num_experts)).permute(2, 0, 1)
    return tensor.mT if is_given_every_token(experts) else tensor


def _is_pefts_a(experts: Any, name: str) -> bool:
    """Llama 4 does not tell peft that its matrices are [in, out], so there A and B change places, transposed."""
    return name.endswith(LORA_A) != is_given_every_token(experts)
