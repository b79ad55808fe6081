"""The TPU chips that a job can name, and the slices that they come in. The figures are from Google's documentation."""

import math
from dataclasses import dataclass

from raytrain_app.config.schema.parallel import Shard
from raytrain_app.errors import JobError, counted, either

CHIPS_PER_HOST = 4  # of every slice that has several hosts


@dataclass(frozen=True)
class Chip:
    memory: int
    flops: float  # dense, in bf16
    gke_name: str
    topologies: tuple[str, ...]  # the usual ones; a v5p also comes in larger multiples of 4x4x4


_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
CHIPS = {
    "v5e": Chip(16 * 10**9, 197e12, "tpu-v5-lite-podslice", _FLAT),
    "v5p": Chip(95 * 10**9, 459e12, "tpu-v5p-slice", ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8")),
    "v6e": Chip(32 * 10**9, 918e12, "tpu-v6e-slice", _FLAT),
}


@dataclass(frozen=True)
class Slice:
    hosts: int
    chips_per_host: int

    @classmethod
    def of(cls, tpu: str | None, topology: str | None, workers: object) -> "Slice":
        """Returns the slice that has a worker on each host. Without a topology, `workers` gives its size."""
        if topology is None:
            return cls(workers if isinstance(workers, int) else 1, CHIPS_PER_HOST)
        sides = [int(side) for side in topology.split("x")]
        is_large_cube = tpu == "v5p" and len(sides) == 3 and all(side % 4 == 0 for side in sides)
        if tpu and topology not in CHIPS[tpu].topologies and not is_large_cube:
            raise JobError(f"cluster.topology: a {tpu} slice is not {topology}; use {either(CHIPS[tpu].topologies)}.")
        chips = math.prod(sides)
        choices = [1, 2] if topology == "2x4" else [math.ceil(chips / CHIPS_PER_HOST)]
        hosts = workers if isinstance(workers, int) else choices[0]
        if hosts not in choices:
            raise JobError(
                f"parallel.workers: xla has one worker on each host, and a {topology} slice has "
                f"{counted(choices[0], 'host')}; use auto, or change cluster.topology."
            )
        return cls(hosts, chips // hosts)

    @property
    def chips(self) -> int:
        return self.hosts * self.chips_per_host


def shard_size(shard: Shard, devices: int, hosts: int) -> int:
    """Returns the devices in a shard group. As on other back ends, a numeric `shard` counts workers: here, hosts."""
    if isinstance(shard, int):
        hosts_in_group = shard
    elif shard in ("all", "data"):
        hosts_in_group = hosts
    elif shard == "node":
        hosts_in_group = 1
    else:
        return 1
    return max(1, hosts_in_group * devices // hosts)
