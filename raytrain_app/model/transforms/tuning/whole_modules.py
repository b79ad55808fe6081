"""`model.lora.also_train`: modules that train whole beside the adapters, which peft calls `modules_to_save`.

They train in place. peft's wrapper would keep a frozen copy of each, and untie the head from the embeddings.
"""

from collections.abc import Iterator, Sequence

from torch import nn
from transformers import PreTrainedModel

from raytrain_app.errors import JobError
from raytrain_app.model.kinds import pooling_heads
from raytrain_app.model.kinds.towers import text_modules
from raytrain_app.model.patterns import matched


def whole_modules(model: PreTrainedModel, patterns: Sequence[str]) -> dict[str, nn.Module]:
    """Returns the outermost modules that train whole, with those that are tied to them.

    A pattern picks a tower's modules only if it names no other. The model's `pooling_heads` are always among them.
    """
    if not patterns:
        return pooling_heads(model)
    key = "model.lora.also_train"
    text = text_modules(model)
    modules = {name: each for name, each in model.named_modules() if name and [*each.parameters()]}
    picked: set[str] = set()
    for pattern in patterns:
        matches = matched(key, [pattern], list(modules), "the model has no module")
        picked.update(text.intersection(matches) or matches)
    named = [name for name in modules if name in picked]
    trained = {parameter for name in named for parameter in modules[name].parameters()}
    tied = [name for name, module in modules.items() if not trained.isdisjoint(module.parameters(recurse=False))]
    found = {name: module for each in (*named, *tied) for name, module in _wrappable(each, modules[each])}
    outermost = {name: found[name] for name in found if not any(name.startswith(f"{other}.") for other in found)}
    if parameters_of(outermost) >= set(model.parameters()):
        raise JobError(f"{key}: these patterns match every parameter; for full fine-tuning, set model.lora: null.")
    return outermost | pooling_heads(model)


def parameters_of(modules: dict[str, nn.Module]) -> set[nn.Parameter]:
    return {parameter for module in modules.values() for parameter in module.parameters()}


def _wrappable(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yields the module, or the members of a list, since peft can't wrap the list itself."""
    if not isinstance(module, nn.ModuleList | nn.ModuleDict):
        yield name, module
        return
    for child_name, child in module.named_children():
        yield from _wrappable(f"{name}.{child_name}", child)
