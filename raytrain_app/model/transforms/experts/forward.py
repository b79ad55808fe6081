"""The forward pass of fused experts, wherever they are held, with any adapters, in full precision or in 4 bits."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raytrain_app.model.transforms.experts import (
    CODES,
    LORA_A,
    LORA_B,
    is_given_every_token,
    is_in_by_out,
    matrix_names,
)
from raytrain_app.model.transforms.experts.compat import gated
from raytrain_app.model.transforms.experts.nf4 import nf4_grouped_linear
from raytrain_app.model.transforms.experts.products import grouped_linear
from raytrain_app.model.transforms.fast_layers import dropout
from raytrain_app.parallel.exchange import repeat_rows


def take_over(experts: Any) -> None:
    """Replaces a module's `forward`. After each call, its `choices` hold the token and the expert of every row."""
    is_masked = is_given_every_token(experts)
    experts.forward = partial(_forward_masked if is_masked else _forward_routed, experts)
    if is_masked:
        experts.varies_by_pack = True  # in its number of routed rows, so its block is not compiled


def keep_share(experts: Any) -> None:
    """Cuts a module on the meta device down to one rank's share of its `group`. `num_experts` still counts them all."""
    for name, whole in list(experts.named_parameters()):
        share = whole.new_empty(len(whole) // experts.group.size, *whole.shape[1:])
        experts.register_parameter(name, nn.Parameter(share, whole.requires_grad))


def _forward_routed(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """hidden_states and the result: [tokens, hidden]; the others: [tokens, k]."""
    chosen, order = top_k_index.flatten().sort(stable=True)
    tokens = order // top_k_index.shape[1]
    outputs = _run(experts, hidden_states.index_select(0, tokens), tokens, chosen)
    by_token = outputs.index_select(0, order.argsort()).view(*top_k_index.shape, -1)
    return (by_token * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)


def _forward_masked(experts: Any, hidden_states: Tensor) -> Tensor:
    """hidden_states and the result: [experts * tokens, hidden]. A row of zeros gives zeros, so it is skipped."""
    routed = hidden_states.any(-1).nonzero().squeeze(1)
    count = len(hidden_states) // experts.num_experts
    outputs = _run(experts, hidden_states.index_select(0, routed), routed % count, routed // count)
    return torch.zeros_like(hidden_states).index_copy_(0, routed, outputs)


def _run(experts: Any, rows: Tensor, tokens: Tensor, chosen: Tensor) -> Tensor:
    experts.choices = (tokens, chosen)
    counts = chosen.new_zeros(experts.num_experts).index_add_(0, chosen, torch.ones_like(chosen))
    group = getattr(experts, "group", None)
    return group.run(rows, counts, partial(_run_local, experts)) if group else _run_local(experts, rows, counts)


def _run_local(experts: Any, rows: Tensor, counts: Tensor) -> Tensor:
    first, second = matrix_names(experts)
    ends = counts.cumsum(0, dtype=torch.int32)
    inner = _project(experts, first, rows, ends)
    activated = gated(experts, inner) if "gate" in first else experts.act_fn(inner)
    return _project(experts, second, activated, ends)


def _project(experts: Any, name: str, rows: Tensor, ends: Tensor) -> Tensor:
    if hasattr(experts, name + CODES):
        output = nf4_grouped_linear(experts, name, rows, ends)
    else:
        weights = getattr(experts, name)
        output = grouped_linear(rows.to(weights.dtype), weights, ends, is_in_by_out(experts))
    if hasattr(experts, name + LORA_A):
        inputs = dropout(rows.to(output.dtype), experts.lora_dropout if experts.training else 0)
        low_rank = grouped_linear(inputs, getattr(experts, name + LORA_A), ends) * experts.lora_scaling
        output = output + grouped_linear(low_rank, getattr(experts, name + LORA_B), ends)
    if getattr(experts, "has_bias", False):
        expert_of_row = torch.bucketize(torch.arange(len(rows), device=rows.device), ends, right=True)
        output = output + repeat_rows(getattr(experts, f"{name}_bias"), expert_of_row)
    return output
