"""The reference of a KL term: the model as the run began."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from raytrain_app.data.examples import Example
from raytrain_app.model.loss.distribution import Decoding
from raytrain_app.objectives.online.tokens import SampledTokens
from raytrain_app.parallel.sharding import local_shard
from raytrain_app.training.worker import Worker


class StartingWeights:
    """A copy of this rank's shards of the trained parameters, which for LoRA are only the adapter.

    It changes places with the current values for a pass, so there is no second model. Make it before a checkpoint is
    restored: the first weights are the same in every attempt, so no checkpoint has to hold them.
    """

    def __init__(self, worker: Worker) -> None:
        self._engine = worker.engine
        self._other = [shard.clone() for shard in self._shards()]

    @torch.no_grad()
    def score(self, examples: Sequence[Example], decoding: Decoding) -> None:
        """Records the log-probabilities of this rank's targets in `Example.sampled`. This is a collective."""
        engine = self._engine
        with self._swapped_in(), engine.evaluating():
            for pack in engine.packs(examples):
                engine.forward(pack, lambda outputs: SampledTokens(outputs, decoding).keep_as_start())

    def _shards(self) -> list[torch.Tensor]:
        return [local_shard(parameter) for parameter in self._engine.model.parameters() if parameter.requires_grad]

    @contextmanager
    def _swapped_in(self) -> Iterator[None]:
        self._swap()
        yield
        self._swap()

    def _swap(self) -> None:
        for shard, other in zip(self._shards(), self._other, strict=True):
            current = shard.clone()
            shard.copy_(other)
            other.copy_(current)
