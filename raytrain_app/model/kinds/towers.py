"""Models with a vision or audio tower: which layers text passes through, and what the whole model calls them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForImageTextToText, PreTrainedModel

from raytrain_app.model.images.processor import Processor
from raytrain_app.model.kinds import kind_of, output_layer
from raytrain_app.model.load.building import auto_class, meta_model
from raytrain_app.model.load.files import Files
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.patterns import ending_in

_TOWER = re.compile(r"(^|[._])(vision|visual|image|audio)([._]|$)")


def text_modules(model: PreTrainedModel) -> set[str]:
    """Returns the names of the modules that are not part of a tower or its projector."""
    if not kind_of(model.config).reads_tokens:
        return {name for name, _ in model.named_modules()}
    inside = set(model.modules())
    if "text_config" in model.config.sub_configs and not model.config.is_encoder_decoder:
        language_model = set(model.get_decoder().modules())
        if model.get_input_embeddings() in language_model:
            inside = language_model | {output_layer(model)}
    # Some families keep a tower inside the language model, where only its name gives it away.
    return {name for name, module in model.named_modules() if module in inside and not _TOWER.search(name)}


def tower_parameters(model: PreTrainedModel) -> set[nn.Parameter]:
    """Returns the parameters of the towers and their projectors."""
    modules = map(model.get_submodule, text_modules(model))
    of_text = {parameter for module in modules for parameter in module.parameters(recurse=False)}
    return set(model.parameters()) - of_text


@dataclass(frozen=True)
class WholeModel:
    """The architecture that a base's config names, which servers load.

    For some families, such as Qwen3.5, `transformers` builds the language model alone, under shorter names.
    """

    model: PreTrainedModel  # on the meta device
    prefixes: Mapping[str, str] = field(default_factory=dict)  # from the trained model's names to this one's

    def outer_name(self, name: str) -> str:
        """Returns the whole model's name for a module or parameter of the trained model."""
        return _renamed(name, self.prefixes)

    def inner_name(self, name: str) -> str:
        """Returns the trained model's name for a module or parameter, given either of its names."""
        return _renamed(name, {outer: inner for inner, outer in self.prefixes.items()})

    @property
    def is_multimodal_only(self) -> bool:
        """Tells whether `AutoModelForCausalLM` would refuse this architecture, or build only a part of it."""
        return bool(self.prefixes) or auto_class(self.model.config) is AutoModelForImageTextToText


def whole_model(source: ModelSource) -> WholeModel:
    """Returns the base's whole architecture, which is built once in a process."""
    return _whole_model(source.files, json.dumps(source.settings), source.trust_remote_code, source.processor)


def patterns_of_towers(source: ModelSource, patterns: Sequence[str]) -> list[str]:
    """Returns the patterns that name a tower's or a projector's modules, and no others."""
    if not patterns:
        return []
    model = whole_model(source).model
    text = text_modules(model)
    names = [name for name, _ in model.named_modules()]
    matches = {pattern: ending_in(names, [pattern]) for pattern in patterns}
    return [pattern for pattern in patterns if matches[pattern] and text.isdisjoint(matches[pattern])]


@cache
def _whole_model(files: Files, settings: str, trust_remote_code: bool, processor: Processor | None) -> WholeModel:
    config = ModelSource(files, json.loads(settings), trust_remote_code, processor=processor).config()
    trained = meta_model(config, trust_remote_code)
    is_part = type(trained.config) is not type(config) and type(trained).__name__ not in (config.architectures or ())
    if not is_part or type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return WholeModel(trained)
    with torch.device("meta"):
        whole = AutoModelForImageTextToText.from_config(config)
    return WholeModel(whole, dict(zip(_body_and_head(trained), _body_and_head(whole), strict=True)))


def _body_and_head(model: PreTrainedModel) -> tuple[str, str]:
    names: dict[nn.Module, str] = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()].rpartition(".")[0], names[model.get_output_embeddings()]


def _renamed(name: str, prefixes: Mapping[str, str]) -> str:
    for old, new in prefixes.items():
        if f"{name}.".startswith(f"{old}."):
            return new + name.removeprefix(old)
    return name
