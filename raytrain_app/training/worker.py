"""A worker, which is one rank with its model loaded, and the host that launched it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch

from raytrain_app.config.resolved import Execution, ResolvedJob
from raytrain_app.episodes.environments.pool import OPEN_POOL, Pool
from raytrain_app.generation import Generator, GeneratorSettings, fallback_note
from raytrain_app.model.kinds import kind_of
from raytrain_app.objectives.step import References
from raytrain_app.parallel.mesh import Mesh
from raytrain_app.planning.estimates.footprint import Footprint
from raytrain_app.reporting.events import Event, Notice
from raytrain_app.storage.location import Location
from raytrain_app.training.engine import Engine
from raytrain_app.training.rewards import SharedScorer
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.watchdog import pause_watchdog, watched


class Host(Protocol):
    """What a worker needs from its launcher, besides a default process group."""

    device: torch.device
    node: str
    cores: int  # of the node

    def report(self, event: Event) -> None:
        """Passes an event to the driver. Only rank 0 calls this."""

    def stop_requested(self) -> str | None:
        """Returns why the run should save and stop, if it should. Every rank must call this equally often."""

    def register(self, checkpoint: Location, metrics: dict[str, Any]) -> None:
        """Tells the launcher that a checkpoint is complete. Every rank calls this."""


class QuietHost:
    """A host that collects the events of work that the user and the launcher should not see."""

    def __init__(self, host: Host) -> None:
        self.device = host.device
        self.node = host.node
        self.cores = host.cores
        self.events: list[Event] = []

    def report(self, event: Event) -> None:
        self.events.append(event)

    def stop_requested(self) -> str | None:
        return None

    def register(self, checkpoint: Location, metrics: dict[str, Any]) -> None:
        """Does nothing, since these checkpoints are about to be deleted."""


@dataclass(frozen=True)
class Worker:
    spec: RunSpec  # whose job has the values of `execution` written in, as job.yaml will
    execution: Execution
    host: Host
    mesh: Mesh
    engine: Engine[Any]  # each back end has its own type of micro-batch
    nodes: list[str]  # the node of each rank
    footprint: Footprint | None
    saves_in_background: bool = True  # otherwise there is no room for the copy of the state that this takes
    references: References = field(default_factory=dict)
    resources: ExitStack = field(default_factory=ExitStack)  # the task that started the worker closes these

    @property
    def job(self) -> ResolvedJob:
        return self.spec.job

    @property
    def is_rank_zero(self) -> bool:
        return self.mesh.rank == 0

    def report(self, event: Event) -> None:
        if self.is_rank_zero:
            self.host.report(event)

    def watched(self) -> AbstractContextManager[None]:
        """Tells the launcher's watchdog that the model should keep starting forward passes."""
        model = self.engine.model
        return watched(kind_of(model.config).entry_module(model))

    @cached_property
    def generator(self) -> Generator:
        source = self.spec.source
        batch_size = self.job.eval.batch_size
        settings = GeneratorSettings(
            source.stop_ids(self.spec.stop_ids),
            self.spec.packed,
            None if batch_size == "auto" else batch_size,
            self.nodes.count(self.host.node) if self.mesh.device.type == "cpu" else 1,
            source.trust_remote_code,
            on_idle=pause_watchdog,
        )
        generator = self.engine.generator(settings)
        if generator.fallback:
            self.report(Notice(fallback_note(generator.fallback)))
        return generator

    @cached_property
    def scorer(self) -> SharedScorer:
        return self.resources.enter_context(closing(SharedScorer(self.mesh, self.nodes)))

    @cached_property
    def environments(self) -> Pool:
        assert self.spec.agent
        return self.resources.enter_context(closing(OPEN_POOL.get()(self.spec.agent.code)))

    def sum_losses(self, losses: Sequence[torch.Tensor]) -> torch.Tensor:
        """Sums this rank's losses in float64. Call it after all micro-batches, since it may wait for the device."""
        return torch.stack([loss.to(self.mesh.device) for loss in losses]).double().sum()
