"""The shim for the private interface of fused experts in `transformers`."""

from typing import Any

import torch


def gated(experts: Any, gate_and_up: torch.Tensor) -> torch.Tensor:
    """Applies the activation of fused experts to their first product. Llama 4's have no method for it."""
    if hasattr(experts, "_apply_gate"):
        return experts._apply_gate(gate_and_up)
    gate, up = gate_and_up.chunk(2, dim=-1)
    return experts.act_fn(gate) * up
