"""The one collective of context parallelism: gathering the ranks' keys and values, or their parts of a sum."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from raytrain_app.parallel import compat
from raytrain_app.parallel.opaque import handle_of, object_of, opaque


class ContextParallelGroup:
    """The ranks of a context-parallel group, and which of their slices this process computes.

    A worker holds one slice. A single process can hold all slices, in rank order, to try a split without a group.
    """

    def __init__(
        self,
        size: int = 1,
        local_ranks: tuple[int, ...] = (0,),
        group: dist.ProcessGroup | None = None,
        waiting: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.size = size
        self.local_ranks = local_ranks
        self.group = group
        self.waiting = waiting
        self._handle = None if group is None else handle_of(self)

    def gather(self, local: torch.Tensor, pack_order: torch.Tensor) -> torch.Tensor:
        """All-gathers [slice tokens, features] into [pack tokens, features]."""
        gathered = local if self._handle is None else _AllGather.apply(local, self._handle, self.size)
        return gathered.index_select(0, pack_order)

    def sum(self, local: torch.Tensor) -> torch.Tensor:
        """Sums a vector over the ranks. Its gradient is summed too, so each rank counts for its share of a loss."""
        if self._handle is None:
            return local
        return _AllGather.apply(local, self._handle, self.size).view(self.size, -1).sum(0)


@opaque("all_gather", lambda local, _, count: local.new_empty(count * local.shape[0], *local.shape[1:]))
def _all_gather(local: torch.Tensor, handle: torch.Tensor, count: int) -> torch.Tensor:
    context: ContextParallelGroup = object_of(handle)
    gathered = local.new_empty(count * len(local), *local.shape[1:])
    with context.waiting():
        compat.all_gather(gathered, local.contiguous(), context.group)
    return gathered


@opaque("reduce_scatter", lambda whole, _, rows: whole.new_empty(rows, *whole.shape[1:]))
def _reduce_scatter(whole: torch.Tensor, handle: torch.Tensor, rows: int) -> torch.Tensor:
    context: ContextParallelGroup = object_of(handle)
    local = whole.new_empty(rows, *whole.shape[1:])
    with context.waiting():
        compat.reduce_scatter(local, whole.contiguous(), context.group)
    return local


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: torch.Tensor, handle: torch.Tensor, count: int) -> torch.Tensor:
        ctx.handle = handle
        ctx.rows = local.shape[0]
        return _all_gather(local, handle, count)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        local = _reduce_scatter(gradient.float(), ctx.handle, ctx.rows)  # in fp32 at any precision
        return local.to(gradient.dtype), None, None
