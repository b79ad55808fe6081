"""Where a step's replies are sampled: on the workers, or on a server."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from raytrain_app.generation import Generator
from raytrain_app.training.server.sampler import OnServer
from raytrain_app.training.worker import Worker

T = TypeVar("T")


class ReplySampler(Protocol):
    @property
    def generator(self) -> Generator: ...

    def sample(self, draw: Callable[[], T], step: int, save: Callable[[], None]) -> T:
        """Calls `draw` once `generator` has the current weights, and again if it loses them. A collective."""


@dataclass(frozen=True)
class OnWorkers:
    generator: Generator

    def sample(self, draw: Callable[[], T], step: int, save: Callable[[], None]) -> T:
        return draw()


def reply_sampler_for(worker: Worker) -> ReplySampler:
    return OnServer(worker) if worker.job.sampling.server else OnWorkers(worker.generator)
