"""FSDP2 over the mesh, and the parts of a sharded parameter that one rank holds."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard

from raytrain_app.parallel import compat
from raytrain_app.parallel.mesh import Mesh


def shard(
    root: nn.Module,
    units: Sequence[nn.Module],
    mesh: Mesh,
    compute: torch.dtype,
    reshard: bool,
    offload: bool,
    experts: Sequence[nn.Module] = (),
    in_place: bool = False,
    shards_frozen: bool = True,
) -> None:
    """Shards this rank's share of the divided `experts`, each other unit (inner ones first), and then the root.

    With `in_place`, which is for a lone worker in fp32, FSDP copies no parameter and no gradient.
    Without `shards_frozen`, every rank holds the frozen parameters whole, and FSDP never gathers them.
    """
    offloading = CPUOffloadPolicy(pin_memory=mesh.device.type == "cuda") if offload else OffloadPolicy()
    meshes: dict[nn.Module, Any] = dict.fromkeys(experts, mesh.own_experts)
    meshes |= {module: mesh.parameters for module in (*units, root) if module not in meshes}
    # In a shard group of one, gathering a frozen parameter would only copy it.
    unsharded = [module for module, ranks in meshes.items() if ranks.size(1) == 1 or not shards_frozen]
    ignored = {parameter for module in unsharded for parameter in module.parameters() if not parameter.requires_grad}
    if offload:
        ignored = set()
    elif in_place:
        ignored = set(root.parameters())
    for module, ranks in meshes.items():
        # Models cast a layer's input to the dtype they see on its weight, which is the master weight's until it runs.
        is_layer = isinstance(module, nn.Linear | nn.Conv2d)
        compat.fully_shard(
            module,
            mesh=ranks,
            reshard_after_forward=reshard and module is not root,
            mp_policy=MixedPrecisionPolicy(compute, torch.float32, cast_forward_inputs=is_layer),
            offload_policy=offloading,
            ignored_params=ignored,
        )
        unit = cast(FSDPModule, module)
        # The loss is already divided by the step's denominator, so ranks add their gradients up.
        if ranks.size() > 1:  # alone, FSDP would copy every gradient just to divide it by one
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


def fill_from_shards(parameter: torch.Tensor, own_rows: torch.Tensor, mesh: Mesh, is_divided: bool) -> None:
    """Sets a parameter, given its `local_rows`. One that is held whole is gathered, which is a collective."""
    ranks = mesh.own_experts if is_divided and mesh.own_experts is not None else mesh.parameters
    if isinstance(parameter, DTensor) or ranks.size(1) == 1:
        local_shard(parameter).copy_(own_rows)
        return
    padded = parameter.new_zeros(math.ceil(len(parameter) / ranks.size(1)), *parameter.shape[1:])
    padded[: len(own_rows)] = own_rows
    whole = padded.new_empty(ranks.size(1) * len(padded), *padded.shape[1:])
    compat.all_gather(whole, padded, ranks.get_group("shard"))
    parameter.copy_(whole[: len(parameter)])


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


def bytes_to_gather(root: nn.Module, compute: torch.dtype) -> int:
    """Returns the memory that gathering all sharded parameters would add."""
    sharded = (parameter for parameter in root.parameters() if isinstance(parameter, DTensor))
    return sum(each.numel() * (compute.itemsize if each.is_floating_point() else each.itemsize) for each in sharded)


@contextmanager
def kept_gathered(root: nn.Module, reshards: bool) -> Iterator[None]:
    """Gathers every unit once, so that forward passes need no collective. `reshards` is the setting to go back to."""
    units = [module for module in root.modules() if isinstance(module, FSDPModule)]
    for unit in units:
        unit.set_reshard_after_forward(False, recurse=False)
        unit.unshard()
    yield
    for unit in units:
        unit.set_reshard_after_forward(reshards and unit is not root, recurse=False)


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def as_sharded(parameter: nn.Parameter, mesh: Mesh) -> nn.Parameter:
    """Returns a parameter that trains in place as FSDP would hold it, in the same memory. A DTensor is unchanged."""
    if isinstance(parameter, DTensor):
        return parameter
    return nn.Parameter(DTensor.from_local(parameter.detach(), mesh.parameters, (Replicate(), Shard(0))))


def local_rows(parameter: torch.Tensor, mesh: Mesh, is_divided: bool = False) -> slice:
    """Returns this rank's rows. FSDP splits dim 0 as `torch.chunk` does, so the last ranks may hold few or none.

    For a share of the experts, they count from the first of all experts. If FSDP ignores it, say that it `is_divided`.
    """
    total = parameter.shape[0]
    ranks = mesh.parameters
    first = 0
    if mesh.experts is not None and (is_divided or _is_share_of_experts(parameter, mesh)):
        ranks = mesh.experts
        first = total * mesh.experts.get_local_rank("experts")
    per_rank = math.ceil(total / ranks.size(ranks.ndim - 1))
    start = per_rank * ranks.get_local_rank("shard")
    return slice(first + min(start, total), first + min(start + per_rank, total))


def with_all_experts(tensor: torch.Tensor, mesh: Mesh) -> torch.Tensor:
    """Returns a share of the experts as a shard of all experts, in the same memory. Other tensors are unchanged."""
    if not _is_share_of_experts(tensor, mesh):
        return tensor
    local = local_shard(tensor)
    whole = torch.empty(mesh.layout.experts * len(tensor), *tensor.shape[1:], device="meta")
    placements = (Replicate(), Shard(0), Shard(0))
    like = DTensor.from_local(local.to("meta"), mesh.experts, placements, shape=whole.shape, stride=whole.stride())
    return compat.sharded_like(local, like)


def _is_share_of_experts(tensor: torch.Tensor, mesh: Mesh) -> bool:
    return isinstance(tensor, DTensor) and tensor.device_mesh == mesh.own_experts


def full_tensor(tensor: torch.Tensor, mesh: Mesh, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Returns the unsharded tensor. Every rank that holds a part of this replica must call it."""
    tensor = tensor.detach().to(mesh.device, dtype)
    gathered = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    if mesh.experts is None or not _is_share_of_experts(tensor, mesh):
        return gathered
    whole = gathered.new_empty(mesh.layout.experts * len(gathered), *gathered.shape[1:])
    compat.all_gather(whole, gathered.contiguous(), mesh.experts.get_group("experts"))
    return whole


def sum_of_squares(gradients: Iterable[torch.Tensor]) -> torch.Tensor:
    """Sums the squares in this rank's shards, by row and then in float64: one long fp32 sum loses the fourth digit."""
    rows = [torch.linalg.vector_norm(local_shard(gradient), dim=-1).flatten() for gradient in gradients]
    return torch.cat(rows).double().square().sum()
