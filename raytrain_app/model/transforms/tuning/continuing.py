"""Whether the adapter in `model.init_from` is one that this job can train on."""

import json
import math
from collections import defaultdict
from typing import Any

import torch
from transformers import PreTrainedModel

from raytrain_app.config.schema.model import LoraSection
from raytrain_app.errors import JobError
from raytrain_app.model.kinds import pooling_heads
from raytrain_app.model.kinds.towers import text_modules, whole_model
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.patterns import ending_in
from raytrain_app.model.transforms.tuning.adapter_files import changed_layers, read_parameter
from raytrain_app.model.transforms.tuning.bypassing import bypassed_layers
from raytrain_app.model.transforms.tuning.lora_config import adapted_layers, scale_of
from raytrain_app.model.transforms.tuning.whole_modules import parameters_of, whole_modules


def refuse_variants(earlier: dict[str, Any]) -> None:
    """Refuses an adapter whose rank or scale differs between layers. `earlier` is its adapter_config.json."""
    for variant in ("rank_pattern", "alpha_pattern"):
        if earlier.get(variant):
            raise JobError(f"model.init_from: that adapter uses {variant}, which is not supported; merge it first.")


def check_same_settings(lora: LoraSection, earlier: dict[str, Any]) -> None:
    """Raises `JobError` unless the earlier adapter has this job's rank, DoRA setting and scale."""
    for key, wanted, found in (
        ("model.lora.rank", lora.rank, earlier.get("r")),
        ("model.lora.dora", lora.dora, bool(earlier.get("use_dora"))),
    ):
        if wanted != found:
            raise JobError(f"{key}: the adapter in model.init_from has {found}, not {wanted}; use the same.")
    _check_same_scale(lora, earlier)


def _check_same_scale(lora: LoraSection, earlier: dict[str, Any]) -> None:
    """Compares the scales and not the settings, since rsLoRA is exported as plain LoRA with a larger alpha."""
    found = scale_of(earlier.get("lora_alpha", 0), lora.rank, bool(earlier.get("use_rslora")))
    if math.isclose(found, scale_of(lora.alpha, lora.rank, lora.rslora), rel_tol=1e-6):
        return
    if math.isclose(found, scale_of(lora.alpha, lora.rank, not lora.rslora), rel_tol=1e-6):
        raise JobError(
            f"model.lora.rslora: the adapter in model.init_from has {not lora.rslora}, not {lora.rslora}; use the same."
        )
    alpha = found / scale_of(1, lora.rank, lora.rslora)
    raise JobError(
        f"model.lora.alpha: the adapter in model.init_from has {alpha:.8g}, not {lora.alpha:g}; use the same."
    )


def check_has_its_tokens(source: ModelSource) -> None:
    if not source.adapter_ids:
        return
    size = len(source.tokenizer() or ()) or source.config().get_text_config().vocab_size
    if max(source.adapter_ids) >= size:
        raise JobError(
            f"model.add_tokens: the adapter in model.init_from trains token {max(source.adapter_ids)}, and the model "
            f"has {size} tokens; list the tokens that were added to it, in their order."
        )


def _named(source: ModelSource, model: PreTrainedModel, targets: list[str]) -> set[str]:
    """Returns the modules that an adapter's config names, by the trained model's names or the whole model's."""
    whole = whole_model(source)
    modules = [name for name, _ in model.named_modules()]
    outer = ending_in(map(whole.outer_name, modules), targets)
    return {*ending_in(modules, targets), *map(whole.inner_name, outer)}


def check_same_layers(
    source: ModelSource, model: PreTrainedModel, lora: LoraSection, earlier_targets: list[str]
) -> None:
    """Refuses an earlier adapter on other layers. Those on a tower or bypassed don't count if they change nothing."""
    absent = changed_layers(source, besides={name for name, _ in model.named_modules()})
    if absent:
        raise JobError(f"model.init_from: that adapter changes {min(absent)}, which is not trained; merge it first.")
    wanted = set(adapted_layers(model, lora, source))
    text = text_modules(model)
    inside_whole = tuple(f"{name}." for name in whole_modules(model, lora.also_train))
    found = {name for name in _named(source, model, earlier_targets) if not f"{name}.".startswith(inside_whole)}
    bypassed = bypassed_layers(model)
    found -= bypassed - wanted - changed_layers(source, besides=text - bypassed)
    if wanted != (found & (text | wanted)) | changed_layers(source, besides=text):
        raise JobError(f"model.lora.targets: the adapter in model.init_from has {earlier_targets}; use the same.")


def check_same_whole_modules(
    source: ModelSource, model: PreTrainedModel, lora: LoraSection, earlier: dict[str, Any]
) -> None:
    listed = [name for key in ("modules_to_save", "modules_to_tie") for name in earlier.get(key) or ()]
    saved = sorted(_named(source, model, listed))
    found = {name: model.get_submodule(name) for name in saved} | pooling_heads(model)  # which may be new
    wanted = parameters_of(whole_modules(model, lora.also_train))
    if parameters_of(found) != wanted:
        raise JobError(f"model.lora.also_train: the adapter in model.init_from has {json.dumps(saved)}; use the same.")
    if earlier.get("ensure_weight_tying"):
        return
    ties = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter in wanted:
            ties[parameter].append(name)
    prefixes = tuple(f"{name}." for name in saved)
    for first, *others in ties.values():
        for other in others:
            are_saved = first.startswith(prefixes) and other.startswith(prefixes)
            if not (are_saved and torch.equal(read_parameter(first, source), read_parameter(other, source))):
                raise JobError(f"model.init_from: that adapter unties {other} from {first}; merge it first.")
