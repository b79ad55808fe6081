"""The reference model's log-probabilities. They are computed once, before training, and kept in the run's folder.

Each value is keyed by a hash of its example's content, so the file is the same in every layout, and may be incomplete.

A row that is repeated, or also evaluated, is scored once. The pass runs before a checkpoint is restored: the workers
then hold the run's first weights, so a lost file can be made again with no second model.
"""

import hashlib
import io
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from zipfile import BadZipFile

import numpy as np

from raytrain_app.config.resolved import ResolvedJob
from raytrain_app.data.batching.packing import Pack
from raytrain_app.data.batching.sampler import sampler_for
from raytrain_app.data.dataset import Examples
from raytrain_app.data.examples import JOINING_ROLES, Example, micro_batch_groups
from raytrain_app.errors import RunError
from raytrain_app.objectives.step import key_of
from raytrain_app.parallel.mesh import all_gather_objects, on_rank_zero
from raytrain_app.planning.allocator import keeping_freed_memory
from raytrain_app.reporting.events import Notice, Predicted
from raytrain_app.training.evaluation.evaluator import eval_batches
from raytrain_app.training.measuring import log_probabilities
from raytrain_app.training.preflight import Attempt
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Worker

SECONDS_BETWEEN_SAVES = 30
ROWS_PER_RANK = 32  # at a time; progress is shown, and a request to stop is heard, after each such part

_ROWS_READ_AT_ONCE = 1024

_Batch = tuple[int, Callable[[], Pack]]  # a number of rows, and a function that reads their examples


@dataclass
class ReferenceTable:
    spec: RunSpec
    attempt: Attempt | None = None  # without one, nothing is saved
    values: dict[int, float] = field(default_factory=dict)
    is_complete: bool = False

    @classmethod
    def stored(cls, spec: RunSpec, attempt: Attempt) -> "ReferenceTable":
        """Reads the run's table, which is empty if its file is missing or damaged. This is a collective."""

        def read() -> tuple[np.ndarray, np.ndarray, bool] | None:
            with suppress(FileNotFoundError, BadZipFile, ValueError, KeyError, EOFError, NotImplementedError):
                arrays = np.load(io.BytesIO(spec.folder.reference.read_bytes()))
                if arrays["run"] == spec.record.id:
                    has_same_batches = str(arrays.get("eval_batches", "")) == _digest_of_eval_batches(spec)
                    return arrays["keys"], arrays["values"], bool(arrays["is_complete"]) and has_same_batches
            return None

        found = on_rank_zero(read)
        if not found:
            return cls(spec, attempt)
        keys, values, is_complete = found
        return cls(spec, attempt, dict(zip(keys.tolist(), values.tolist(), strict=True)), is_complete)

    def fill(self, worker: Worker) -> str | None:
        """Adds what is missing, with the worker's model. If asked to stop first, saves and returns the reason."""
        batches = list(_batches(self.spec))
        total = sum(rows for rows, _ in batches)
        done = 0

        def unknown() -> Iterator[Pack]:
            nonlocal done
            for rows, take in batches:
                examples = take()
                start = done
                groups = micro_batch_groups([*examples, *self.spec.objective.kl_examples(examples)])
                for count, group in enumerate(groups, 1):
                    done = start + rows * count // len(groups)
                    if any(key_of(example) not in self.values for example in group):
                        yield group

        verb = "Continuing with" if self.values else "Computing"
        worker.report(Notice(f"{verb} the reference model's log-probabilities"))
        groups = unknown()
        started = time.monotonic()
        saved_at = started
        with keeping_freed_memory(worker.execution.device):
            while part := list(islice(groups, ROWS_PER_RANK * worker.mesh.layout.data)):
                self._add(worker, [example for group in part for example in group])
                if done < total:
                    worker.report(Predicted(done, total, "reference"))
                asked = worker.host.stop_requested() if self.attempt else None
                is_due = time.monotonic() - saved_at >= SECONDS_BETWEEN_SAVES
                reasons, are_due = zip(*all_gather_objects((asked, is_due), worker.mesh.host_group), strict=True)
                if any(reasons) or any(are_due):
                    self._save(worker)
                    saved_at = time.monotonic()
                if any(reasons):
                    return next(filter(None, reasons))
        self.is_complete = True
        self._save(worker)
        worker.report(Predicted(total, total, "reference"))
        worker.report(Notice(f"The reference's pass took {time.monotonic() - started:,.1f} s"))
        return None

    def _add(self, worker: Worker, examples: Sequence[Example]) -> None:
        with worker.watched():
            found = log_probabilities(worker, examples).tolist()
        if not all(map(math.isfinite, found)):
            raise RunError(
                f"The reference model's log-probabilities are not finite in {worker.execution.precision}; "
                "use a wider train.precision under a new name, or check that model's weights."
            )
        for example, value in zip(examples, found, strict=True):
            self.values.setdefault(key_of(example), value)

    def _save(self, worker: Worker) -> None:
        def write(attempt: Attempt) -> None:
            keys = np.fromiter(self.values, np.uint64)
            values = np.fromiter(self.values.values(), np.float64)
            content = io.BytesIO()
            run = self.spec.record.id
            batches = _digest_of_eval_batches(self.spec)
            np.savez(content, run=run, keys=keys, values=values, is_complete=self.is_complete, eval_batches=batches)
            attempt.refuse_if_replaced()
            attempt.keep_precision(worker.execution.precision)
            attempt.folder.reference.write_bytes(content.getvalue())

        attempt = self.attempt
        if attempt:
            on_rank_zero(lambda: write(attempt), worker.mesh.host_group)


def _digest_of_eval_batches(spec: RunSpec) -> str:
    """Identifies the batches that evaluation's KL examples come from. Naming a source changes them within a run."""
    if spec.eval is None or not spec.job.objective_settings.extra_passes:
        return ""
    return hashlib.sha256(repr(eval_batches(spec.job, spec.eval)).encode()).hexdigest()


def _batches(spec: RunSpec) -> Iterator[_Batch]:
    """Yields all that the run will look up. KL examples depend on a step's rows, so then each step is a batch."""
    if spec.eval is not None:
        for numbers in eval_batches(spec.job, spec.eval):
            rows = np.count_nonzero(~np.isin(spec.eval.roles()[numbers], JOINING_ROLES))
            yield int(rows), partial(spec.eval.take, numbers)
    if spec.train is None:
        return
    if spec.job.objective_settings.extra_passes:
        sampler = sampler_for(spec.job, spec.train.rows_by_source())
        parts = [sampler.rows(step + 1) for step in range(spec.job.train.steps)]
    else:
        drawn = _rows_drawn(spec.job, spec.train)
        parts = [drawn[start : start + _ROWS_READ_AT_ONCE] for start in range(0, len(drawn), _ROWS_READ_AT_ONCE)]
    yield from ((len(part), partial(spec.train.take_rows, part)) for part in parts)


def _rows_drawn(job: ResolvedJob, examples: Examples) -> list[int]:
    """Returns the rows that any step of the run draws, since a short run on much data needs few of them."""
    sampler = sampler_for(job, examples.rows_by_source())
    is_drawn = np.zeros(sum(examples.rows_by_source()), bool)
    for epoch, steps_left in enumerate(range(job.train.steps, 0, -sampler.steps_per_epoch)):
        is_drawn[sampler.epoch(epoch)[: steps_left * sampler.batch_size]] = True
        if is_drawn.all():
            break
    return np.flatnonzero(is_drawn).tolist()
