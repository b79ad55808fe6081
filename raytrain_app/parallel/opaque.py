"""Functions that `torch.compile` calls as single operators, without tracing into them.

A block then compiles to one graph, although its collectives are timed and its attention loops differently in each pack.

The loops of bucketed attention and of the context all-gather differ for every pack, which would break the compiled
graph or recompile it.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch

_OBJECTS: WeakValueDictionary[int, Any] = WeakValueDictionary()


def opaque(name: str, shapes: Callable[..., Any], is_random: bool = False) -> Callable[[Any], Callable[..., Any]]:
    """Returns a decorator. `shapes` takes the function's arguments, and returns empty tensors like its results."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        qualified = f"raytrain::{name}"
        tags = [torch.Tag.nondeterministic_seeded] if is_random else []
        torch.library.define(qualified, torch.library.infer_schema(function, mutates_args=()), tags=tags)
        torch.library.impl(qualified, "default", function)
        torch.library.register_fake(qualified, shapes)
        operator = getattr(torch.ops.raytrain, name).default

        def call(*args: Any) -> Any:
            return operator(*args) if torch.compiler.is_compiling() else function(*args)

        return call

    return decorate


def handle_of(target: Any) -> torch.Tensor:
    """Returns a CPU tensor that stands for an object while it lives, as operators take only tensors and numbers."""
    _OBJECTS[id(target)] = target
    return torch.tensor([id(target)], device="cpu")


def object_of(handle: torch.Tensor) -> Any:
    return _OBJECTS[int(handle)]
