"""Applying a function of a whole matrix to sharded matrices. The ranks share the work: each matrix has one owner."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from raytrain_app.parallel.sharding import local_shard

MatrixFunction = Callable[[Tensor], Tensor]  # keeps the shape


def map_whole_matrices(
    function: MatrixFunction, tensors: Sequence[Any], dtype: torch.dtype, take: Callable[[int, Tensor], None]
) -> None:
    """Calls `take` with each tensor's index and this rank's shard of its result. This is a collective.

    The tensors are DTensors of [rows, columns], or of [matrices, rows, columns]. Each result is computed by one
    replica and sent to the others, so that replicas on unlike hardware can't drift apart.
    """
    if not tensors:
        return
    mesh = tensors[0].device_mesh
    replicas = mesh.get_group("replica")
    shards = mesh.get_group("shard")
    by_size = sorted(range(len(tensors)), key=lambda index: -tensors[index].numel())  # so that owners finish together
    matrices = [index for index in by_size if tensors[index].ndim == 2]
    batches = [matrices[at : at + shards.size()] for at in range(0, len(matrices), shards.size())]
    batches += [[index] for index in by_size if tensors[index].ndim > 2]
    for start in range(0, len(batches), replicas.size()):
        concurrent = batches[start : start + replicas.size()]
        computed = None
        if replicas.rank() < len(concurrent):
            own = [tensors[index] for index in concurrent[replicas.rank()]]
            computed = _mapped(function, own, dtype, shards)
        for replica, batch in enumerate(concurrent):
            shapes = [local_shard(tensors[index]).shape for index in batch]
            sizes = [shape.numel() for shape in shapes]
            if computed is not None and replica == replicas.rank():
                flat = computed
            else:
                flat = torch.empty(sum(sizes), dtype=dtype, device=mesh.device_type)
            if replicas.size() > 1 and len(flat):
                dist.broadcast(flat, group=replicas, group_src=replica)
            for index, shape, result in zip(batch, shapes, flat.split(sizes), strict=True):
                take(index, result.view(shape))


def _mapped(function: MatrixFunction, batch: Sequence[Any], dtype: torch.dtype, group: dist.ProcessGroup) -> Tensor:
    """Returns this rank's shards of the results, flat and in order. Rank i of the group computes the i-th matrix."""
    local = [local_shard(tensor).to(tensor.device_mesh.device_type, dtype) for tensor in batch]
    if batch[0].ndim > 2:  # a shard of a stack holds whole matrices
        results = torch.empty_like(local[0])
        for matrix, result in zip(local[0], results, strict=True):
            result.copy_(function(matrix))
        return results.flatten()
    if group.size() == 1:
        return function(local[0]).flatten()
    is_owner = group.rank() < len(batch)
    rows, columns = batch[group.rank()].shape if is_owner else (0, 0)
    per_rank = math.ceil(rows / group.size())
    by_owner = [shard.numel() for shard in local] + [0] * (group.size() - len(batch))
    by_rank = [len(range(rows)[rank * per_rank :][:per_rank]) * columns for rank in range(group.size())]
    flat = torch.cat([shard.flatten() for shard in local])
    whole = flat.new_empty(rows * columns)
    dist.all_to_all_single(whole, flat, by_rank, by_owner, group)
    result = function(whole.view(rows, columns)).flatten() if is_owner else whole
    dist.all_to_all_single(flat, result, by_owner, by_rank, group)
    return flat
