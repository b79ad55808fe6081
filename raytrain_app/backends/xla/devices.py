"""The slice's devices as one SPMD mesh, and how tensors move between it and the hosts.

Every host runs the same graphs, so every host must make the same calls here, in the same order.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr

from raytrain_app.backends.xla.host_part import HostPart, values_of
from raytrain_app.backends.xla.share import Share
from raytrain_app.config.schema.parallel import Shard
from raytrain_app.config.tpus import shard_size
from raytrain_app.errors import JobError, counted, first_line
from raytrain_app.parallel.mesh import all_gather_objects

_AXES = ("replica", "fsdp")  # FSDPv2 asks for the second name

Partition = tuple[str | tuple[str, ...] | None, ...]


@dataclass(frozen=True)
class Devices:
    kind: str  # such as TPU or CPU
    mesh: xs.Mesh
    share: Share
    # The CPU runtime can't join processes. Each worker then has a copy of all the devices, and before it sends them
    # anything it fetches the other hosts' parts.
    is_rehearsal: bool
    is_sharded: bool  # whether the model is wrapped in FSDPv2; batches are always divided

    @classmethod
    def start(cls, shard: Shard) -> "Devices":
        kind = xr.device_type()
        hosts = dist.get_world_size()
        try:
            if not xr.is_spmd():
                xr.use_spmd()
            count = xr.global_runtime_device_count()
        except (RuntimeError, ValueError) as error:
            raise JobError(
                f"PJRT_DEVICE: can't start {kind} ({first_line(error)}); use CPU, or TPU with libtpu installed."
            ) from None
        is_rehearsal = kind == "CPU" and hosts > 1
        if is_rehearsal and count % hosts:
            raise JobError(f"CPU_NUM_DEVICES: {hosts} workers can't share {count} evenly; use a multiple of {hosts}.")
        if not is_rehearsal and xr.process_count() != hosts:
            raise JobError(
                f"parallel.workers: xla needs one worker on each host of one slice, but this slice has "
                f"{counted(xr.process_count(), 'host')} and the run {counted(hosts, 'worker')}; "
                f"use {xr.process_count()}."
            )
        # The runtime's order of the devices need not be the launcher's order of the hosts.
        local = [int(name.rpartition(":")[2]) for name in torch_xla._XLAC._xla_get_runtime_devices()]
        gathered = [number for numbers in all_gather_objects(local) for number in numbers]
        by_host = np.array(list(dict.fromkeys(gathered)))
        share = Share(count, hosts, dist.get_rank(), shard_size(shard, count, hosts))
        mesh = xs.Mesh(by_host, (count // share.shards, share.shards), _AXES)
        return cls(kind, mesh, share, is_rehearsal, is_sharded=shard not in ("none", "context"))

    @property
    def count(self) -> int:
        return self.share.devices

    def batch(self, array: np.ndarray) -> torch.Tensor:
        """Sends this host's rows of a batch to its devices. The other rows are never read."""
        tensor = torch.from_numpy(array)
        if self.is_rehearsal:
            own = self.share.rows(len(array))
            tensor = _joined(tensor[own.start : own.stop], array.shape, (slice(own.start, own.stop),))
        return self._send(tensor, self.by_rows(array.ndim))

    def weight(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sends each of this host's devices its shard of a weight."""
        return self._send(tensor, self._weight_partition(tensor))

    def weight_of(self, part: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Sends each of this host's devices its shard of a weight, given only this host's part."""
        whole = self.whole(part) if self.is_rehearsal else self._in_its_place(part)
        return self.weight(whole.to(dtype))

    def empty_part(self, weight: torch.Tensor) -> torch.Tensor:
        place = self.share.part(weight.shape)
        values = torch.empty([each.stop - each.start for each in place], dtype=weight.dtype)
        return HostPart.of(values, weight.shape, place)

    def part(self, weight: torch.Tensor) -> torch.Tensor:
        """Copies this host's part of a weight, shard by shard. `cpu()` would compile a graph for each tensor."""
        xm.wait_device_ops()  # reading shards does not wait for the graph that makes them
        part = self.empty_part(weight)
        place = self.share.part(weight.shape)
        for shard in xs.XLAShardedTensor(weight).local_shards:
            indices = place if shard.indices is ... else shard.indices
            by_dim = list(zip(indices, place, strict=True))
            if all(own.start <= held.start < own.stop for held, own in by_dim):
                in_part = tuple(slice(held.start - own.start, held.stop - own.start) for held, own in by_dim)
                target = values_of(part)[in_part]
                target.copy_(shard.data[tuple(map(slice, target.shape))])  # without its padding
        return part

    def whole(self, part: torch.Tensor) -> torch.Tensor:
        """Joins the hosts' parts of a weight, in every host's memory."""
        if self.share.hosts_in_group == 1 or self.share.sharded_dim(part.shape) is None:
            return part
        is_first_copy = self.share.host < self.share.hosts_in_group
        values = values_of(part) if is_first_copy else torch.zeros_like(values_of(part))
        return _joined(values, part.shape, self.share.part(part.shape))

    def keep_as_weight(self, tensor: torch.Tensor) -> None:
        xs.mark_sharding(tensor, self.mesh, self._weight_partition(tensor))

    def keep_as_batch(self, tensor: torch.Tensor) -> None:
        xs.mark_sharding(tensor, self.mesh, self.by_rows(tensor.ndim))

    @staticmethod
    def by_rows(dims: int) -> Partition:
        return _AXES, *[None] * (dims - 1)

    def _in_its_place(self, part: torch.Tensor) -> torch.Tensor:
        whole = torch.empty(part.shape, dtype=part.dtype)
        whole[self.share.part(part.shape)] = values_of(part)
        return whole

    def _weight_partition(self, tensor: torch.Tensor) -> Partition:
        sharded_dim = self.share.sharded_dim(tensor.shape)
        return tuple(_AXES[1] if dim == sharded_dim else None for dim in range(tensor.ndim))

    def _send(self, tensor: torch.Tensor, partition: Partition) -> torch.Tensor:
        if partition == _AXES[1:]:  # `ShardingSpec` forgets that a vector is replicated along the mesh's other axis
            return xs.mark_sharding(tensor.to(torch_xla.device()), self.mesh, partition).global_tensor
        sharding = xs.ShardingSpec(self.mesh, partition)
        return xm.send_cpu_data_to_device([tensor.contiguous()], torch_xla.device(), sharding)[0]


def _joined(values: torch.Tensor, shape: Sequence[int], place: tuple[slice, ...]) -> torch.Tensor:
    """Sums what the hosts put in their places of a tensor of zeros."""
    whole = values.new_zeros(shape)
    whole[place] = values
    dist.all_reduce(whole)
    return whole
