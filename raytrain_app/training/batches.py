"""Batch sources, which give each step its examples. An objective's settings name the one that it uses."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import Any, Protocol

from raytrain_app.data.batching.sampler import sampler_for
from raytrain_app.data.examples import Example
from raytrain_app.reporting.stored_run import Line
from raytrain_app.training.engine import PreparedPack
from raytrain_app.training.worker import Worker

BATCH_SOURCES = {
    "rows": "raytrain_app.training.batches:StoredRows",
    "sampled": "raytrain_app.training.online.batches:SampledReplies",
}


@dataclass(frozen=True)
class StepBatch:
    examples: list[Example]  # the whole step's, from which the loss's denominator comes
    trained: list[Example]  # those that are run: all but any whose loss is known to be zero
    micro_batches: list[PreparedPack]  # this rank's part of those
    metrics: Line = field(default_factory=dict)


class Paused(Exception):
    """A batch source was asked to stop while it waited. It has saved the run, and the message is the reason."""


class BatchSource(Protocol):
    """Each rank makes its own from its `Worker`, which then has the run's first weights.

    All ranks must get the same examples, in any layout.
    """

    def take(self, step: int, save: Callable[[], None]) -> StepBatch:
        """Returns a step's batch. If that fails or must wait, all ranks first call `save`, which saves the run."""

    def prefetch(self, step: int) -> None:
        """Prepares what it can of a step while the device is busy with the one before."""

    def state(self) -> dict[str, Any]:
        """Returns the JSON that a checkpoint keeps, as it was after the last `take`."""

    def restore(self, state: dict[str, Any]) -> None: ...


def batch_source_for(worker: Worker) -> BatchSource:
    return resolve_name(BATCH_SOURCES[worker.job.objective_settings.batch_source])(worker)


class StoredRows:
    """Reads the sampler's rows from the token cache. They depend only on the step, so there is no state to keep.

    Prefetching needs no thread: the host is free while a GPU runs its queued kernels. Images take much longer, so
    their threads are started a whole step ahead.
    """

    def __init__(self, worker: Worker) -> None:
        examples = worker.spec.train
        assert examples is not None
        self._examples = examples
        self._last_step = worker.job.train.steps
        self._engine = worker.engine
        self._sampler = sampler_for(worker.job, examples.rows_by_source())
        self._seed = worker.job.seed
        self._is_augmented = bool(worker.job.data.augment)
        self._ready: dict[int, StepBatch] = {}

    def take(self, step: int, save: Callable[[], None]) -> StepBatch:
        batch = self._ready.pop(step, None) or self._load(step)
        if self._examples.has_images:
            self.prefetch(step + 1)
        return batch

    def prefetch(self, step: int) -> None:
        if step <= self._last_step and step not in self._ready:
            self._ready = {step: self._load(step)}

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        pass

    def _load(self, step: int) -> StepBatch:
        with self._engine.data_stopwatch.waiting():
            rows = self._sampler.rows(step)
            examples = self._examples.take_rows(rows)
            if self._is_augmented:  # each row is then one example
                epoch = (step - 1) // self._sampler.steps_per_epoch
                examples = [
                    replace(example, draw=(self._seed, epoch, row)) for example, row in zip(examples, rows, strict=True)
                ]
        return StepBatch(examples, examples, self._engine.micro_batches(examples))
