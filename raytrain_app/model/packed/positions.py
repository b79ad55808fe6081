"""Gives true positions to the modules that would count a token's position from the start of the row."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from raytrain_app.model.packed.attention.routing import Call
from raytrain_app.model.parts import CACHE_ARGUMENTS, arguments_of, attention_layers, names_used_by

Positions = Callable[[], Tensor | None]  # returns the running pack's: [1, slice tokens], or None while generating


def position_tables(stack: nn.Module) -> list[nn.Module]:
    """Returns the position embeddings of a stack of layers that takes no positions itself, as BART's don't."""
    if "position_ids" in arguments_of(stack):
        return []
    return [child for child in stack.children() if "position_ids" in arguments_of(child)]


def give_positions(stack: nn.Module, positions: Positions, is_given_them: bool) -> None:
    """Hooks a stack of layers. Set `is_given_them` if the model passes its `position_ids` on to the stack."""
    for table in position_tables(stack):
        table.register_forward_pre_hook(partial(_with_positions, positions, 0), with_kwargs=True)
    if "position_ids" in arguments_of(stack) and not is_given_them:
        stack.register_forward_pre_hook(partial(_with_positions, positions, slice(None)), with_kwargs=True)
    for layer in counting_layers(stack):
        (name,) = CACHE_ARGUMENTS.intersection(arguments_of(layer)) - {"use_cache"}
        layer.register_forward_pre_hook(partial(_with_offsets, name), with_kwargs=True)


def counting_layers(stack: nn.Module) -> list[nn.Module]:
    """Returns the attention layers that count on from the cache's length, as Llama 4's do for their temperature."""
    counts = {"arange", "get_seq_length"}
    return [layer for layer in attention_layers(stack) if counts <= names_used_by(layer)]


def self_counting_embeddings(model: PreTrainedModel) -> list[nn.Module]:
    """Returns a decoder's embeddings that number the tokens by a rule of their own if left to, as RoBERTa's do."""
    if model.config.is_encoder_decoder:
        return []
    return [part for part in model.base_model.children() if hasattr(part, "create_position_ids_from_input_ids")]


def _with_positions(
    positions: Positions, row: int | slice, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Call | None:
    given = positions()
    if given is None:
        return None
    call = inspect.signature(module.forward).bind(*args, **kwargs)
    if len(args) > list(call.signature.parameters).index("position_ids"):
        call.arguments["position_ids"] = given[row]
        return call.args, call.kwargs
    return args, {**kwargs, "position_ids": given[row]}


def _with_offsets(name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    if "spans" not in kwargs:
        return None
    return args, {**kwargs, name: _Offsets(kwargs["spans"].positions[0])}


class _Offsets:
    """A cache that holds nothing. Its length is a vector, which turns each token's index into its position."""

    def __init__(self, positions: Tensor) -> None:
        self._positions = positions

    def get_seq_length(self, *_: Any) -> Tensor:
        return self._positions - torch.arange(len(self._positions), device=self._positions.device)

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key, value
