"""One rank, set up to compute."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from raytrain_app.job.location import Location
from raytrain_app.job.schema import Job
from raytrain_app.parallel.mesh import Mesh
from raytrain_app.parallel.stopwatch import Stopwatch
from raytrain_app.planning.footprint import Footprint
from raytrain_app.reporting.events import Event
from raytrain_app.training.backend import Engine, backend_for
from raytrain_app.training.work import Work


class Host(Protocol):
    """All that a worker needs of whatever started it, besides a default process group."""

    device: torch.device
    node: str
    cores: int  # of the node

    def report(self, event: Event) -> None:
        """Called on rank 0 only."""

    def stop_requested(self) -> str | None:
        """Why the run should save and stop, if it should. Every rank asks equally often, and one reason is enough."""

    def register(self, checkpoint: Location, metrics: dict[str, Any]) -> None:
        """Called on every rank, once a checkpoint counts."""


@dataclass(frozen=True)
class Worker:
    work: Work
    host: Host
    job: Job  # with nothing left to resolve
    mesh: Mesh
    engine: Engine
    nodes: list[str]  # of each rank
    footprint: Footprint | None
    data_stopwatch: Stopwatch

    @staticmethod
    def start(work: Work, host: Host) -> "Worker":
        """A collective."""
        return backend_for(work.job.parallel.device).start(work, host)

    @property
    def is_first(self) -> bool:
        return self.mesh.rank == 0

    def report(self, event: Event) -> None:
        if self.is_first:
            self.host.report(event)

    def added_up(self, losses: Sequence[torch.Tensor]) -> torch.Tensor:
        """In float64. Reading a loss may wait for its device, so it comes after all micro-batches are under way."""
        return torch.stack([loss.to(self.mesh.device) for loss in losses]).double().sum()
