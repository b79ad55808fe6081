"""AdamW, by torch's fused kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from raytrain_app.config.schema.train import BETAS, EPS
from raytrain_app.training.optim import Optimizer, Role


@dataclass
class AdamW:
    betas: Sequence[float] = BETAS
    eps: float = EPS

    name = "AdamW"

    def rule_for(self, shape: torch.Size, role: Role) -> Optimizer:
        return self

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, betas=(self.betas[0], self.betas[1]), eps=self.eps, fused=True)

    def initial_state(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        return {
            "step": torch.zeros((), device=parameter.device),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
