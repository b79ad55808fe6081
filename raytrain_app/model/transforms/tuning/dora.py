"""DoRA (Liu et al. 2024): LoRA sets the direction of each output's weights, and a trained vector sets their length."""

from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora.variants import DoraLinearVariant
from torch import Tensor, nn


class Dora(DoraLinearVariant):
    """peft's DoRA, except that it forms `B @ A` directly. peft multiplies an identity matrix of [in, in] by both."""

    @staticmethod
    def forward(module: Any, active_adapter: str, x: Tensor, result: Tensor, **_: Any) -> Tensor:
        base, scaling = module.base_layer, module.scaling[active_adapter]
        a, b = module.lora_A[active_adapter].weight, module.lora_B[active_adapter].weight
        with torch.no_grad():  # the paper treats the norm as a constant
            weight = base.weight.T if module.fan_in_fan_out else base.weight
            norm = torch.addmm(weight, b, a, alpha=scaling).norm(dim=1)
        gain = module.lora_magnitude_vector[active_adapter].weight / norm
        dropout = module.lora_dropout[active_adapter]
        unadapted = result
        if module.training and not isinstance(dropout, nn.Identity):
            x = dropout(x)
            unadapted = base(x)
        if base.bias is not None:
            unadapted = unadapted - base.bias
        return result + (gain - 1) * unadapted + gain * F.linear(F.linear(x, a) * scaling, b)
