"""A layout as process groups, seen from one rank."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from raytrain_app.parallel.layout import Layout


@dataclass(frozen=True)
class Mesh:
    layout: Layout
    rank: int
    device: torch.device
    parameters: DeviceMesh  # (replica, shard); it covers every rank, context peers included
    context_group: dist.ProcessGroup | None

    @classmethod
    def of(cls, layout: Layout, device: torch.device) -> "Mesh":
        """A collective: every rank calls it."""
        parameters = DeviceMesh(device.type, layout.shard_groups, mesh_dim_names=("replica", "shard"))
        peers = dist.new_subgroups_by_enumeration(layout.context_groups)[0] if layout.context > 1 else None
        return cls(layout, dist.get_rank(), device, parameters, peers)

    @property
    def workers(self) -> int:
        return self.layout.data * self.layout.context

    @property
    def data_rank(self) -> int:
        return self.rank // self.layout.context

    @property
    def context_rank(self) -> int:
        return self.rank % self.layout.context

    def gather(self, *values: torch.Tensor | float) -> torch.Tensor:
        """Every rank's scalars, the same on all ranks: [workers, len(values)], float64, on the CPU."""
        mine = torch.stack([torch.as_tensor(v, dtype=torch.float64, device=self.device) for v in values])
        everyones = mine.new_empty(self.workers * len(values))
        dist.all_gather_single(everyones, mine)
        return everyones.view(self.workers, -1).cpu()
