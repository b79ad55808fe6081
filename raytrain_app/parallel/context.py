"""The one collective of context parallelism: gather the peers' keys and values."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Peers:
    """The context peers, and which of their slices this process computes.

    A worker holds one. A lone process can hold all, in peer order, to try a split without a group.
    """

    count: int = 1
    held: tuple[int, ...] = (0,)
    group: dist.ProcessGroup | None = None
    waiting: Callable[[], AbstractContextManager[None]] = nullcontext

    def gather(self, local: torch.Tensor, pack_order: torch.Tensor) -> torch.Tensor:
        """[slice tokens, features] -> [pack tokens, features]."""
        everyones = local if self.group is None else _AllGather.apply(local, self.group, self.waiting)
        return everyones.index_select(0, pack_order)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: torch.Tensor, group: dist.ProcessGroup, waiting: Any) -> torch.Tensor:
        ctx.group, ctx.waiting = group, waiting
        everyones = local.new_empty(group.size() * len(local), *local.shape[1:])
        with waiting():
            dist.all_gather_single(everyones, local.contiguous(), group=group)
        return everyones

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        everyones = gradient.float().contiguous()  # gradients are reduced in fp32 at any precision
        local = everyones.new_empty(len(gradient) // ctx.group.size(), *gradient.shape[1:])
        with ctx.waiting():
            dist.reduce_scatter_single(local, everyones, group=ctx.group)
        return local.to(gradient.dtype), None, None
