"""A layout as process groups, seen from one rank."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from raytrain_app.errors import RaytrainError
from raytrain_app.parallel import compat
from raytrain_app.parallel.layout import Layout
from raytrain_app.parallel.stopwatch import Stopwatch

T = TypeVar("T")

_LONGEST_WAIT = timedelta(days=1)


@dataclass(frozen=True)
class Mesh:
    layout: Layout
    rank: int
    device: torch.device
    parameters: DeviceMesh  # (replica, shard); it covers every rank, the context-parallel ranks included
    context_group: dist.ProcessGroup | None
    stopwatch: Stopwatch
    host_group: dist.ProcessGroup | None = None  # every rank, for what is in CPU memory; None if the default is gloo
    experts: DeviceMesh | None = None  # (replica, experts, shard), if experts are divided

    @classmethod
    def of(cls, layout: Layout, device: torch.device, timeout: float = 1800) -> "Mesh":
        """Creates the process groups. Every rank must call it. `timeout` limits each later collective, in seconds."""
        parameters = DeviceMesh(device.type, layout.shard_groups, mesh_dim_names=("replica", "shard"))
        context = dist.new_subgroups_by_enumeration(layout.context_groups)[0] if layout.context > 1 else None
        hosts = dist.new_group(backend="gloo") if device.type != "cpu" else None
        experts = None
        if layout.experts > 1:
            grid = torch.tensor(layout.expert_grid).transpose(1, 2)
            experts = DeviceMesh(device.type, grid, mesh_dim_names=("replica", "experts", "shard"))
        in_meshes = [group for mesh in (parameters, experts) if mesh is not None for group in mesh.get_all_groups()]
        for group in filter(None, (dist.group.WORLD, hosts, context, *in_meshes)):
            group.set_timeout(timedelta(seconds=timeout))
        return cls(layout, dist.get_rank(), device, parameters, context, Stopwatch(device), hosts, experts)

    @cached_property
    def own_experts(self) -> DeviceMesh | None:
        """The (replica, shard) mesh of the ranks that have the same share of the experts as this one."""
        return None if self.experts is None else self.experts["replica", "shard"]

    @property
    def workers(self) -> int:
        return self.layout.data * self.layout.context

    @property
    def data_rank(self) -> int:
        return self.rank // self.layout.context

    @property
    def context_rank(self) -> int:
        return self.rank % self.layout.context

    def gather(self, *values: float) -> torch.Tensor:
        """All-gathers numbers as float64 [workers, len(values)]. They pass between CPUs, and wait for no GPU."""
        return self._all_gather(torch.tensor(values, dtype=torch.float64), self.host_group)

    def gather_from_device(self, *scalars: torch.Tensor) -> torch.Tensor:
        """All-gathers scalars that the device is computing, and copies them to the CPU together."""
        local = torch.stack([scalar.to(self.device, torch.float64) for scalar in scalars])
        return self._all_gather(local, None).cpu()

    def waiting_for_all(self) -> AbstractContextManager[None]:
        """Returns `waiting_for_all` on a group that is kept, for what happens in every step."""
        return waiting_for_all(self._patient_group)

    @cached_property
    def _patient_group(self) -> dist.ProcessGroup:
        return dist.new_group(backend="gloo", timeout=_LONGEST_WAIT)

    def _all_gather(self, local: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
        if self.workers == 1:
            return local[None]
        gathered = local.new_empty(self.workers * len(local))
        with self.stopwatch.waiting():
            compat.all_gather(gathered, local, group)
        return gathered.view(self.workers, -1)


def all_gather_objects(local: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """Returns every rank's object, on every rank. Every rank must call it."""
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, local, group)
    return gathered


def joined_from_ranks(own: dict[int, T], problem: Exception | None, group: dist.ProcessGroup | None) -> list[T]:
    """Returns all ranks' numbered results in order, or raises the first rank's problem on every rank."""
    results, problems = zip(*all_gather_objects((own, problem), group), strict=True)
    for each in filter(None, problems):
        raise each
    joined = {number: result for of_rank in results for number, result in of_rank.items()}
    return [joined[number] for number in range(len(joined))]


def on_rank_zero(function: Callable[[], T], group: dist.ProcessGroup | None = None) -> T:
    """Runs `function` on rank 0, and returns its result or raises its error on every rank. Every rank must call it."""
    outcome: list[Any] = [None, None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = function()
        except (RaytrainError, OSError) as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, 0, group)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


@contextmanager
def waiting_for_all(group: dist.ProcessGroup | None = None) -> Iterator[None]:
    """Lets ranks spend very different times in the block, as when one writes a model. Every rank must enter it.

    They meet at its end in a group of their own, since any other collective would time out. A rank that dies is still
    noticed, by its closed connection.
    """
    group = group or dist.new_group(backend="gloo", timeout=_LONGEST_WAIT)
    yield
    dist.all_reduce(torch.zeros(1), group=group)
