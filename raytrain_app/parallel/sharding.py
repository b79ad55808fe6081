"""FSDP2 over the mesh, and the parts of a sharded parameter that one rank holds."""

import math
from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.tensor import DTensor

from raytrain_app.parallel import compat
from raytrain_app.parallel.mesh import Mesh


def shard(
    root: nn.Module, units: Sequence[nn.Module], mesh: Mesh, compute: torch.dtype, reshard: bool, offload: bool
) -> None:
    """Shards each unit (inner ones first), then what is left as the root's."""
    offloading = CPUOffloadPolicy(pin_memory=mesh.device.type == "cuda") if offload else OffloadPolicy()
    # In a shard group of one, gathering a frozen parameter would only copy it.
    is_unsharded = mesh.layout.shards == 1 and not offload
    ignored = {parameter for parameter in root.parameters() if is_unsharded and not parameter.requires_grad}
    for module in (*units, root):
        # Models cast a layer's input to the dtype they see on its weight, which is the master weight's until it runs.
        is_layer = isinstance(module, nn.Linear)
        compat.fully_shard(
            module,
            mesh=mesh.parameters,
            reshard_after_forward=reshard and module is not root,
            mp_policy=MixedPrecisionPolicy(compute, torch.float32, cast_forward_inputs=is_layer),
            offload_policy=offloading,
            ignored_params=ignored,
        )
        unit = cast(FSDPModule, module)
        # The loss is already divided by the step's denominator, so ranks add their gradients up.
        if mesh.workers > 1:  # alone, FSDP would copy every gradient just to divide it by one
            unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        # A rank whose tokens missed some expert must still reduce the same tensors as the others.
        compat.reduce_unused_parameters(unit)
        if mesh.workers > 1:
            compat.wrap_collectives(unit, mesh.stopwatch.waiting())


def allocate_parameters(root: nn.Module, device: torch.device) -> None:
    """Gives a model on the meta device its memory, unfilled. Tied parameters stay tied."""
    for parameter in root.parameters():
        if not isinstance(parameter, DTensor):  # `to_empty` would make a new one for each of its names
            allocated = nn.Parameter(torch.empty_like(parameter, device=device), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, allocated)
    if isinstance(root, FSDPModule):
        root.to_empty(device=device)


def defer_gradient_sync(root: nn.Module, *, across_replicas: bool, across_shards: bool, resharding: bool) -> None:
    """Sets what the next backward pass defers: the all-reduce over replicas, all gradient reduction, resharding."""
    units = cast(FSDPModule, root)
    units.set_reshard_after_backward(not resharding)
    units.set_requires_gradient_sync(not across_shards)
    units.set_requires_all_reduce(not (across_replicas or across_shards))


def reshard_all(root: nn.Module) -> None:
    """Frees gathered parameters, which a forward pass without a backward pass leaves in place."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_rows(parameter: torch.Tensor, mesh: Mesh) -> slice:
    """Returns this rank's rows. FSDP splits dim 0 as `torch.chunk` does, so the last ranks may hold few or none."""
    total = parameter.shape[0]
    per_rank = math.ceil(total / mesh.layout.shards)
    start = per_rank * mesh.parameters.get_local_rank("shard")
    return slice(min(start, total), min(start + per_rank, total))


def full_tensor(tensor: torch.Tensor, mesh: Mesh, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Returns the unsharded tensor. Every rank of the shard group must call it."""
    tensor = tensor.detach().to(mesh.device, dtype)
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sum_of_squares(gradients: Iterable[torch.Tensor]) -> torch.Tensor:
    """Sums the squares in this rank's shards, by row and then in float64: one long fp32 sum loses the fourth digit."""
    rows = [torch.linalg.vector_norm(local_shard(gradient), dim=-1).flatten() for gradient in gradients]
    return torch.cat(rows).double().square().sum()
