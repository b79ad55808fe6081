"""Which modules form an FSDP unit, and which use gradient checkpointing."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from raytrain_app.config.schema.parallel import Wrap
from raytrain_app.config.schema.train import Recompute
from raytrain_app.data.batching.packing import Cost
from raytrain_app.errors import JobError, suggest
from raytrain_app.model.kinds import input_layer, kind_of, output_layer, pooling_heads
from raytrain_app.model.parts import CONTAINERS, blocks, mixers


def fsdp_units(model: PreTrainedModel, wrap: Wrap) -> list[nn.Module]:
    """Returns the modules to wrap, inner ones first. Embeddings, head and tied parameters are left to the root."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    in_root = {parameter for parameter, count in uses.items() if count > 1}
    for end in (input_layer(model), output_layer(model), *pooling_heads(model).values()):
        if end is not None:
            in_root.update(end.parameters())
    in_root |= kind_of(model.config).skippable_parameters(model)
    candidates = [module for module in _inner_first(model)[:-1] if _can_be_unit(module, in_root)]
    if wrap == "block":
        layers = set(blocks(model))
        return [module for module in candidates if module in layers]
    classes = sorted({type(module).__name__ for module in candidates})
    # Ranks call the parts of a mixer unequally often, so those parts can't have collectives of their own.
    in_mixers = {part for mixer in mixers(model) for part in mixer.modules() if part is not mixer}
    candidates = [module for module in candidates if module not in in_mixers]
    if isinstance(wrap, int):
        # A model may loop over a Sequential's members, as ResNet does, and so never call the hooks of its unit.
        return _by_size([module for module in candidates if not isinstance(module, nn.Sequential)], wrap)
    unknown = [name for name in wrap if name not in classes]
    if unknown:
        raise JobError(f"parallel.wrap: the model has no {unknown[0]} to wrap; {suggest(unknown[0], classes)}")
    return [module for module in candidates if type(module).__name__ in wrap]


def _can_be_unit(module: nn.Module, in_root: set[nn.Parameter]) -> bool:
    held = set(module.parameters())
    return not isinstance(module, CONTAINERS) and bool(held) and in_root.isdisjoint(held)


def _inner_first(module: nn.Module) -> list[nn.Module]:
    is_adapted = hasattr(module, "base_layer")  # a layer and its adapter stay together
    inner = [] if is_adapted else [part for child in module.children() for part in _inner_first(child)]
    return [*inner, module]


def _by_size(candidates: list[nn.Module], min_parameters: int) -> list[nn.Module]:
    units = []
    taken: set[nn.Parameter] = set()
    for module in candidates:
        unwrapped = set(module.parameters()) - taken
        if sum(parameter.numel() for parameter in unwrapped) >= min_parameters:
            units.append(module)
            taken |= unwrapped
    return units


def cost_of(model: PreTrainedModel) -> Cost:
    layers = blocks(model)
    per_token = max(1, sum(parameter.numel() for layer in layers for parameter in layer.parameters()))
    if input_layer(model) is None:
        return Cost()
    vocabulary, hidden = max(parameter.shape for parameter in model.get_input_embeddings().parameters())
    return Cost(per_target=vocabulary * hidden / per_token, per_token_squared=len(layers) * hidden / per_token)


def recomputed(recompute: Recompute) -> slice:
    """Returns the slice of the blocks that use gradient checkpointing."""
    if isinstance(recompute, int):
        return slice(None, None, recompute)
    return slice(None) if recompute == "all" else slice(0)


def recompute_blocks(model: nn.Module, recompute: Recompute) -> None:
    for block in blocks(model)[recomputed(recompute)]:
        # Around `forward`, not the call, so that FSDP's hooks run once.
        block.forward = partial(_checkpointed, block.forward)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
