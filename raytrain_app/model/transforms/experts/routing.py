"""What the routers did with a micro-batch: each expert's load, and each example's load-balancing loss."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raytrain_app.model.packed.micro_batch import MicroBatch
from raytrain_app.parallel.transfer import to_device


def expert_load(layers: Sequence[Any], batch: MicroBatch) -> Tensor:
    """Returns how many of the slice's tokens each expert was given in the last pass: [layers, most experts].

    A shared token counts once for each of its examples, so the sum over a step does not depend on the packing.
    """
    owners, rows = batch.sequences.in_slice
    is_real = np.array([example.targets > 0 for example in batch.pack])  # a rank without examples has a stand-in
    repeats = np.bincount(rows[is_real[owners]], minlength=batch.inputs["input_ids"].numel())
    weights = to_device(repeats, batch.targets.device)
    load = weights.new_zeros(len(layers), max(experts.num_experts for experts in layers))
    for counts, experts in zip(load, layers, strict=True):
        tokens, chosen = experts.choices
        counts.index_add_(0, chosen, weights[tokens])
    return load


def balancing_losses(router_logits: Sequence[Tensor], top_k: int, batch: MicroBatch) -> Tensor:
    """Returns each example's auxiliary loss (Fedus et al. 2021), on all context-parallel ranks: [examples].

    It is the number of experts times the sum, over experts, of the share of tokens that chose the expert times its mean
    probability. As in `transformers`, both means run over all layers at once. Each layer has [tokens, experts] logits.
    """
    probabilities = torch.stack([logits.flatten(0, -2) for logits in router_logits]).float().softmax(-1)
    is_chosen = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(top_k).indices, 1)
    by_token = torch.stack([is_chosen.mean(0), probabilities.mean(0)], dim=1)  # [tokens, 2, experts]
    owners, rows = (to_device(indices, by_token.device) for indices in batch.sequences.in_slice)
    local = by_token.new_zeros(len(batch.pack), *by_token.shape[1:]).index_add(0, owners, by_token[rows])
    lengths = to_device(np.array([len(example.input_ids) for example in batch.pack]), by_token.device)
    sums = batch.context.sum(local.flatten()).view_as(local)
    shares, means = (sums / lengths[:, None, None]).unbind(1)
    return (shares * means).sum(1) * shares.shape[1]
