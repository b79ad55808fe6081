"""AdamW with 8-bit moments (Dettmers et al. 2022), by bitsandbytes' kernel.

The moments are quantised in blocks of 256. Here a block never leaves its row, and FSDP shards whole rows, so every
layout has the same blocks. A row's last block is filled with zeros.
"""

import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F

from raytrain_app.model.bitsandbytes_import import bitsandbytes
from raytrain_app.parallel.sharding import local_shard
from raytrain_app.training.optim import Optimizer, Role
from raytrain_app.training.optim.adamw import AdamW

_BLOCK = 256
_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 26}  # values; padding copies them, and so does the CPU's kernel
_STATE = ("exp_avg_codes", "exp_avg_sq_codes", "exp_avg_scales", "exp_avg_sq_scales")


class AdamW8bit(AdamW):
    name = "8-bit AdamW"

    def rule_for(self, shape: torch.Size, role: Role) -> Optimizer:
        """Embeddings keep fp32 moments, as the paper advises. So do vectors, and rows that are shorter than a block."""
        if len(shape) > 1 and shape[-1] >= _BLOCK and role != "embedding":
            return self
        return AdamW(self.betas, self.eps)

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return _AdamW8bitOptimizer(groups, {"betas": self.betas, "eps": self.eps})

    def initial_state(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        def zeros(columns: int, dtype: torch.dtype) -> torch.Tensor:
            sharded_alike = parameter.detach()[..., :1].expand(*parameter.shape[:-1], columns)
            return torch.zeros_like(sharded_alike, dtype=dtype, memory_format=torch.contiguous_format)

        blocks = math.ceil(parameter.shape[-1] / _BLOCK)
        codes = {name: zeros(blocks * _BLOCK, torch.uint8) for name in _STATE[:2]}
        scales = {name: zeros(blocks, torch.float32) for name in _STATE[2:]}
        return {"step": torch.zeros(()), **codes, **scales}


class _AdamW8bitOptimizer(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, group)

    def _update(self, parameter: Any, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        state["step"] += 1
        tensors = (parameter, parameter.grad, *(state[name] for name in _STATE))
        shards = [local_shard(tensor).flatten(0, -2) for tensor in tensors]
        # The CPU's kernel rounds differently, so offloaded state is updated on the GPU too.
        device = torch.device(parameter.device_mesh.device_type)
        columns = parameter.shape[-1]
        padding = -columns % _BLOCK
        rows = max(1, _AT_ONCE[device.type] // columns)
        for start in range(0, len(shards[0]), rows):
            weight, gradient, *moments = (shard[start : start + rows] for shard in shards)
            new_weight, gradient = (each.to(device).contiguous() for each in (weight, gradient))
            if padding:
                new_weight, gradient = (F.pad(each, (0, padding)) for each in (new_weight, gradient))
            new_moments = [each.to(device) for each in moments]
            mean, square, mean_scales, square_scales = new_moments
            bitsandbytes().optimizer_update_8bit_blockwise(
                "adam",
                gradient,
                new_weight,
                mean,
                square,
                *group["betas"],
                beta3=0.0,
                alpha=0.0,
                eps=group["eps"],
                step=int(state["step"]),
                lr=group["lr"],
                qmap1=_code_book(device, signed=True),
                qmap2=_code_book(device, signed=False),
                absmax1=mean_scales.view(-1),
                absmax2=square_scales.view(-1),
                weight_decay=group["weight_decay"],
            )
            for old, new in zip((weight, *moments), (new_weight[:, :columns], *new_moments), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@cache
def _code_book(device: torch.device, signed: bool) -> torch.Tensor:
    return bitsandbytes().create_dynamic_map(signed=signed).to(device)
