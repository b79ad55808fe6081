"""Each step's examples and micro-batches, prepared one step ahead."""

from typing import Any

from raytrain_app.data.examples import Example
from raytrain_app.data.sampler import sampler_for
from raytrain_app.training.worker import Worker

Batch = tuple[list[Example], list[Any]]  # the whole step's examples, and this rank's micro-batches


class Loader:
    """Loads each step's batch. Prefetching needs no thread: the host is free while a GPU runs its queued kernels."""

    def __init__(self, worker: Worker) -> None:
        examples, steps = worker.spec.train, worker.job.train.steps
        assert examples is not None and steps
        self._examples, self._last_step, self._engine = examples, steps, worker.engine
        self._sampler = sampler_for(worker.job, examples.rows_by_source())
        self._ready: dict[int, Batch] = {}

    def take(self, step: int) -> Batch:
        return self._ready.pop(step, None) or self._load(step)

    def prefetch(self, step: int) -> None:
        if step <= self._last_step:
            self._ready = {step: self._load(step)}

    def _load(self, step: int) -> Batch:
        with self._engine.data_stopwatch.waiting():
            examples = self._examples.take_rows(self._sampler.rows(step))
        return examples, self._engine.micro_batches(examples)
