"""Muon (Jordan et al. 2024) for the blocks' matrices, with AdamW for the rest.

It equals `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, with which both rules can share one learning rate.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from raytrain_app.config.schema.train import BETAS, EPS
from raytrain_app.parallel.sharding import local_shard
from raytrain_app.parallel.whole_matrices import map_whole_matrices
from raytrain_app.training.optim import Optimizer, Role
from raytrain_app.training.optim.adamw import AdamW

_MOMENTUM = 0.95
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


@dataclass
class Muon:
    betas: Sequence[float] = BETAS  # of AdamW
    eps: float = EPS

    name = "Muon"

    def rule_for(self, shape: torch.Size, role: Role) -> Optimizer:
        return self if role == "hidden" else AdamW(self.betas, self.eps)

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return _MuonOptimizer(groups, {})

    def initial_state(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"momentum_buffer": torch.zeros_like(parameter)}


class _MuonOptimizer(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            # torch always orthogonalises in bf16, whose rounding would be most of what differs between fp32 layouts.
            dtype = torch.bfloat16 if group["precision"] == "bf16" else torch.float32
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            for parameter in parameters:
                gradient = local_shard(parameter.grad)
                momentum = local_shard(self.state[parameter]["momentum_buffer"])
                momentum.lerp_(gradient, 1 - _MOMENTUM)
                gradient.lerp_(momentum, _MOMENTUM)  # Nesterov's momentum
            gradients = [parameter.grad for parameter in parameters]
            map_whole_matrices(orthogonalised, gradients, dtype, partial(_apply, parameters, group))


def _apply(parameters: list[torch.Tensor], group: dict[str, Any], index: int, update: torch.Tensor) -> None:
    weight = local_shard(parameters[index])
    rate = group["lr"] * (0.2 * math.sqrt(max(parameters[index].shape[-2:])))
    weight.mul_(1 - group["lr"] * group["weight_decay"])
    weight.add_(update.to(weight.device), alpha=-rate)


def orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    """Moves a matrix's singular values towards 1, by Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    a, b, c = _COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
