"""Which rows of a batch, and which part of a weight, belong to a host. Nothing here touches a device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Share:
    """A host's place in the mesh, which lists the devices host by host, and cuts that list into shard groups."""

    devices: int  # of the whole slice
    hosts: int
    host: int
    shards: int  # the devices in a shard group

    @property
    def hosts_in_group(self) -> int:
        return max(1, self.shards * self.hosts // self.devices)

    def rows(self, rows: int) -> range:
        """Returns the rows that this host's devices compute. The devices must divide `rows`."""
        return range(rows * self.host // self.hosts, rows * (self.host + 1) // self.hosts)

    def sharded_dim(self, shape: Sequence[int]) -> int | None:
        """Returns the dim along which a weight is sharded, which is its largest, as in FSDPv2."""
        return list(shape).index(max(shape)) if self.shards > 1 and len(shape) else None

    def part(self, shape: Sequence[int]) -> tuple[slice, ...]:
        """Returns the part of a weight that this host's devices hold. XLA pads the last shards, so it may be empty."""
        part = [slice(0, size) for size in shape]
        dim = self.sharded_dim(shape)
        if dim is not None:
            size = math.ceil(shape[dim] / self.shards) * self.shards // self.hosts_in_group
            start = self.host % self.hosts_in_group * size
            part[dim] = slice(min(start, shape[dim]), min(start + size, shape[dim]))
        return tuple(part)
