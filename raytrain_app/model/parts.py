"""Finds the parts of a model by what their code does, so that no family has to be listed."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
CACHE_ARGUMENTS = {"cache", "cache_params", "past_key_values", "layer_past", "use_cache", "state"}


def blocks(model: nn.Module) -> list[nn.Module]:
    """Returns the repeated layers: the members of the outermost module lists."""
    found: list[nn.Module] = []
    for child in model.children():
        if isinstance(child, nn.ModuleList):
            found += [member for member in child if any(member.children()) and not isinstance(member, CONTAINERS)]
        else:
            found += blocks(child)
    return found


def attention_layers(model: nn.Module) -> list[Any]:
    """Returns the modules that call the function which `transformers.AttentionInterface` holds."""
    return [module for module in model.modules() if "ALL_ATTENTION_FUNCTIONS" in names_used_by(module)]


def mixers(model: nn.Module) -> list[nn.Module]:
    """Returns the outermost parts of the blocks that mix tokens without attention.

    Whatever mixes tokens has to remember earlier ones while generating, and so takes the cache.
    """

    def within(module: nn.Module) -> list[nn.Module]:
        if CACHE_ARGUMENTS.isdisjoint(arguments_of(module)) or attention_layers(module):
            return [mixer for child in module.children() for mixer in within(child)]
        return [module]

    return list(dict.fromkeys(mixer for block in blocks(model) for part in block.children() for mixer in within(part)))


def arguments_of(module: nn.Module) -> frozenset[str]:
    """Returns the names of the parameters of a module's own `forward`."""
    return _read(type(module).forward)[0]


def parameters_of_function(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def names_used_by(module: nn.Module) -> frozenset[str]:
    """Returns the globals and attributes that a module's own `forward` names."""
    return _read(type(module).forward)[1]


@cache
def _read(forward: Callable[..., Any]) -> tuple[frozenset[str], frozenset[str]]:
    """Returns the names of a function's parameters, and the names that its code uses."""
    return parameters_of_function(forward), frozenset(inspect.unwrap(forward).__code__.co_names)
