"""Fused experts: the modules that stack all of a layer's experts in each parameter, along dimension 0."""

from typing import TYPE_CHECKING, Any

from torch import nn

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel


# What a matrix's name is followed by, in the names of the parameters that adapt it or hold it in 4 bits.
LORA_A, LORA_B = "_lora_A", "_lora_B"  # [experts, rank, in] and [experts, out, rank]
CODES, SCALES = "_codes", "_scales"  # [experts, blocks, bytes]


def fused_experts(model: nn.Module) -> dict[str, Any]:
    """Returns the modules of fused experts that `experts/forward.py` can run, by name."""
    return {name: module for name, module in model.named_modules() if _is_fused(module)}


def _is_fused(module: Any) -> bool:
    if hasattr(module, "has_gate"):  # it follows transformers' experts interface
        has_own_layers = any(any(True for _ in child.parameters()) for child in module.children())
        return not getattr(module, "has_post_expert_norm", False) and not has_own_layers
    matrices = (hasattr(module, name) or hasattr(module, name + CODES) for name in matrix_names(module))
    return hasattr(module, "expert_dim") and hasattr(module, "act_fn") and all(matrices)


def loop_over_other_experts(model: "PreTrainedModel") -> None:
    """Keeps trained experts that run the model's own code off the grouped matmul.

    On a GPU, that kernel leaves the gradient of an expert without tokens uninitialised.
    """
    others = (module for module in model.modules() if hasattr(module, "has_gate") and not _is_fused(module))
    if any(parameter.requires_grad for module in others for parameter in module.parameters(recurse=False)):
        model.set_experts_implementation("eager")


def is_given_every_token(experts: Any) -> bool:
    """Tells whether each expert gets a row for every token, of zeros unless it was chosen, as in Llama 4."""
    return not hasattr(experts, "has_gate")


def matrix_names(experts: Any) -> tuple[str, str]:
    first = "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj"
    return first, "down_proj"


def is_in_by_out(experts: Any) -> bool:
    """Tells whether an expert's matrices are [in, out], unlike those of `nn.Linear`."""
    return getattr(experts, "is_transposed", True)


def routed_layers(model: "PreTrainedModel") -> list[Any]:
    """Returns a decoder's fused experts that have run, and so know which tokens they were given."""
    if model.config.is_encoder_decoder:
        return []
    return [experts for experts in fused_experts(model).values() if hasattr(experts, "choices")]


def divisible_experts(model: nn.Module, parts: int) -> list[Any]:
    """Returns the modules that `parallel.experts` divides. A teacher's may be none."""
    return [module for module in fused_experts(model).values() if parts > 1 and module.num_experts % parts == 0]


def has_experts(config: "PretrainedConfig") -> bool:
    return any("experts" in name and value for name, value in config.get_text_config().to_dict().items())
