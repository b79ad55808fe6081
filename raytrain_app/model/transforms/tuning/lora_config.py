"""Which layers get LoRA adapters, and the `peft` config that says so."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from raytrain_app.config.schema.model import LoraSection
from raytrain_app.errors import JobError
from raytrain_app.model.compat import is_refused_by_peft
from raytrain_app.model.kinds import input_layer, kind_of, output_layer
from raytrain_app.model.kinds.towers import text_modules, whole_model
from raytrain_app.model.load.building import meta_model
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.patterns import ending_in, matched
from raytrain_app.model.transforms.experts.adapters import adapted_matrices
from raytrain_app.model.transforms.tuning.adapter_files import changed_layers
from raytrain_app.model.transforms.tuning.bypassing import bypass_error, bypassed_layers
from raytrain_app.model.transforms.tuning.whole_modules import parameters_of, whole_modules

if TYPE_CHECKING:
    from peft import LoraConfig


TokenIndices = list[int] | dict[str, list[int]] | None  # peft's `trainable_token_indices`: token ids, perhaps by table


def adapted_layers(model: PreTrainedModel, lora: LoraSection, source: ModelSource) -> list[str]:
    """Returns the layers to adapt. Text never reaches a tower, so a tower's layers are left out.

    They are kept if the job trains the tower, where a target names no other layer, or where the adapter that the job
    starts from changes them.
    """
    head = output_layer(model)
    text = text_modules(model)
    layers = {name: m for name, m in model.named_modules() if _is_linear(m) and m is not head}
    names = list(layers)
    wanted = text | changed_layers(source, besides=text)
    if source.trains_tower:
        wanted.update(names)
    if lora.targets == "all-linear":
        bypassed = bypassed_layers(model)
        names = [name for name in names if name not in bypassed and not is_refused_by_peft(model, name)]
    else:
        names = matched("model.lora.targets", lora.targets, names, "the blocks have no linear layer")
        for target in lora.targets:
            named = ending_in(names, [target])
            if text.isdisjoint(named):
                wanted.update(named)
    whole = parameters_of(whole_modules(model, lora.also_train))
    adapted = [name for name in names if name in wanted and layers[name].weight not in whole]
    if not adapted and not lora.also_train and whole:
        raise JobError("model.lora: this model has no linear layers to adapt but its head; use model.freeze instead.")
    if whole and not adapted:
        raise JobError(
            "model.lora.also_train: it holds every target, so no layer is left to adapt; list fewer modules."
        )
    return adapted


def refuse_bypassed_targets(lora: LoraSection | None, source: ModelSource) -> None:
    """Raises `JobError` if a target's adapter would get no gradient.

    Call it only for a new run. A run or an adapter that has such a target has to go on with it.
    """
    if lora is None or lora.targets == "all-linear" or source.adapter:
        return
    model = meta_model(source.config(), source.trust_remote_code)
    adapted = adapted_layers(model, lora, source)
    bypassed = bypassed_layers(model)
    for target in lora.targets:
        named = ending_in(adapted, [target])
        if named and bypassed.issuperset(named):
            raise bypass_error(named[0])


def _is_linear(module: nn.Module) -> bool:
    """Tells whether peft can adapt the module. Llama 4's router is an `nn.Linear`, but returns a tuple."""
    return isinstance(module, nn.Linear | Conv1D) and not type(module).__name__.endswith("Router")


def _target_modules(model: PreTrainedModel, layers: list[str]) -> list[str]:
    """Returns the layers' last names where those pick the same layers, and otherwise their whole names."""
    if any(parameter.ndim == 3 for parameter in model.parameters()):
        return layers  # peft takes a bare `up_proj` to mean the fused experts as well
    short = sorted({name.rpartition(".")[2] for name in layers})
    return short if ending_in([name for name, _ in model.named_modules()], short) == layers else layers


def scale_of(alpha: float, rank: int, is_rank_stabilised: bool) -> float:
    """Returns the factor of an adapter's product BA."""
    return alpha / (rank**0.5 if is_rank_stabilised else rank)


def _whole_if_possible(number: float) -> float:
    return int(number) if number == int(number) else number


def peft_config(model: PreTrainedModel, lora: LoraSection, source: ModelSource) -> "LoraConfig":
    """Returns peft's `LoraConfig` for `model`, which must have no adapters yet. It leaves `also_train` out."""
    from peft import LoraConfig  # seconds to import, which a full fine-tune need not wait for

    ids = source.trained_ids
    token_indices: TokenIndices = ids or None
    whole = parameters_of(whole_modules(model, lora.also_train))
    ends = (input_layer(model), output_layer(model))
    frozen_ends = [end for end in ends if end and end.weight not in whole]
    if ids and (len(frozen_ends) < 2 or not getattr(model.config, "tie_word_embeddings", False)):
        token_indices = {name: ids for name, module in model.named_modules() if module in frozen_ends} or None
    return LoraConfig(
        task_type=kind_of(model.config).peft_task,
        base_model_name_or_path=source.files.location,
        revision=source.files.revision,
        r=lora.rank,
        lora_alpha=_whole_if_possible(lora.alpha),
        lora_dropout=lora.dropout,
        use_dora=lora.dora,
        use_rslora=lora.rslora,
        target_modules=_target_modules(model, adapted_layers(model, lora, source)),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        trainable_token_indices=token_indices,
    )


def saved_config(model: PreTrainedModel, lora: LoraSection, source: ModelSource) -> "LoraConfig":
    """Returns the contents of adapter_config.json, which names layers as the base's whole architecture does."""
    config = peft_config(model, lora, source)
    whole = whole_model(source)
    layers = [whole.outer_name(name) for name in adapted_layers(model, lora, source)]
    config.inference_mode = True
    config.target_modules = sorted(_target_modules(whole.model, layers))
    matrices = adapted_matrices(model, lora)
    if matrices:
        config.target_parameters = [whole.outer_name(name) for name in matrices]
        config.lora_dropout = 0.0  # peft refuses it beside target_parameters, and it has no part in serving
    config.trainable_token_indices = _renamed_tables(config.trainable_token_indices, whole.outer_name)
    modules = whole_modules(model, lora.also_train)
    config.modules_to_save = [whole.outer_name(name) for name in modules] or None
    head = output_layer(model)
    is_tied = head.weight is getattr(input_layer(model), "weight", None) and head in modules.values()
    # Without this, peft loads two equal copies. It finds the embeddings by their name, and would drop the head's bias.
    config.ensure_weight_tying = is_tied and head.bias is None and len(ending_in(modules, ["embed_tokens"])) == 1
    if whole.is_multimodal_only or not config.task_type:
        # Without a task, peft's auto classes build the class that auto_mapping names.
        config.task_type = None
        config.auto_mapping = {"base_model_class": type(whole.model).__name__, "parent_library": "transformers"}
    return config


def as_plain_lora(config: "LoraConfig") -> "LoraConfig":
    """Returns the config of the same function without `use_rslora`, which SGLang ignores."""
    plain = copy.copy(config)
    if config.use_rslora:
        plain.use_rslora = False
        plain.lora_alpha = _whole_if_possible(config.lora_alpha * config.r**0.5)
    return plain


def _renamed_tables(token_indices: TokenIndices, rename: Callable[[str], str]) -> TokenIndices:
    if not isinstance(token_indices, dict):
        return token_indices
    return {rename(table): ids for table, ids in token_indices.items()}
