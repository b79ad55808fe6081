"""The policy-gradient losses, each as a pure function of tensors that have one value for each token."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class TokenLosses:
    losses: Tensor
    clipped: dict[str, Tensor]  # for each of TRL's metrics of clipping, whether it counts the token


def clipped_surrogate(log_ratios: Tensor, advantages: Tensor, low: float, high: float) -> TokenLosses:
    """Returns PPO's loss (Schulman et al., 2017), which has no gradient once a ratio has moved far enough."""
    ratios = log_ratios.exp()
    losses = -torch.minimum(ratios * advantages, ratios.clamp(1 - low, 1 + high) * advantages)
    is_low = (ratios < 1 - low) & (advantages < 0)
    is_high = (ratios > 1 + high) & (advantages > 0)
    clipped = {"low_mean": is_low, "high_mean": is_high, "region_mean": is_low | is_high}
    return TokenLosses(losses, {f"clip_ratio/{name}": flags for name, flags in clipped.items()})


def cispo(log_probabilities: Tensor, log_ratios: Tensor, advantages: Tensor, high: float) -> TokenLosses:
    """Returns CISPO's loss (MiniMax, 2025), which caps a token's weight but keeps its gradient."""
    ratios = log_ratios.detach().exp()
    losses = -ratios.clamp(max=1 + high) * advantages * log_probabilities
    return TokenLosses(losses, {"cispo_clip_ratio": (ratios > 1 + high) & (advantages > 0)})


def kl_estimates(log_probabilities: Tensor, of_reference: Tensor, log_ratios: Tensor) -> Tensor:
    """Estimates the KL divergence from the reference. The ratio makes its gradient unbiased (DeepSeek-AI, 2025)."""
    difference = of_reference - log_probabilities
    return (difference.exp() - difference - 1) * log_ratios.exp()
