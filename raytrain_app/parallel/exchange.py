"""Moving rows, differentiably: within a tensor, and between ranks by all-to-all."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Waiting = Callable[[], AbstractContextManager[None]]


def repeat_rows(rows: Tensor, index: Tensor) -> Tensor:
    """Returns `rows[index]`, and sums the gradients in fp32. In bf16, a sum of 1,024 repeats would be a third off."""
    return _RepeatRows.apply(rows, index)


class _RepeatRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.count = rows.shape[0]
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (index,) = ctx.saved_tensors
        total = upstream.new_zeros(ctx.count, *upstream.shape[1:], dtype=torch.float32)
        return total.index_add_(0, index, upstream.float()).to(upstream.dtype), None


def all_to_all(
    rows: Tensor, sent: Sequence[int], received: Sequence[int], group: dist.ProcessGroup, waiting: Waiting
) -> Tensor:
    """Sends the next `sent[i]` rows to rank i of the group, and returns the rows received, in the order of the ranks.

    Every rank has to use the result, even an empty one, or it would miss the backward pass's all-to-all.
    """
    return _AllToAll.apply(rows, list(sent), list(received), group, waiting)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup, waiting: Waiting
    ) -> Tensor:
        ctx.way_back = (received, sent, group, waiting)
        return _exchanged(rows, sent, received, group, waiting)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _exchanged(upstream, *ctx.way_back), None, None, None, None


def _exchanged(
    rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup, waiting: Waiting
) -> Tensor:
    output = rows.new_empty(sum(received), *rows.shape[1:])
    with waiting():
        dist.all_to_all_single(output, rows.contiguous(), received, sent, group)
    return output
