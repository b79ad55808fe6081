"""Batch prediction on the training workers. Finished parts are kept in the run's storage, so a kill loses little."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from raytrain_app.backends.tasks import start_worker
from raytrain_app.data.examples import Example
from raytrain_app.generation import Decoding, ReplyRequest
from raytrain_app.generation.parsing import Parsed, ReplyParser
from raytrain_app.objectives.base import PREDICTION, Columns
from raytrain_app.objectives.outputs import OfOutputs
from raytrain_app.parallel.mesh import on_rank_zero
from raytrain_app.planning.allocator import keeping_freed_memory
from raytrain_app.planning.room import fits_every_worker
from raytrain_app.reporting.events import Notice, Predicted
from raytrain_app.run.folder import finite
from raytrain_app.storage.location import Location, storage_errors
from raytrain_app.training.measuring import measure_examples
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Host, Worker

_BATCHES_IN_A_PART = 4  # a part's prompts are sorted by length, so that its batches pad little
_BYTES_TO_STAY_GATHERED = 12  # for each parameter: its shard, its gathered copy, and as much again for the batch


@dataclass(frozen=True)
class Parts:
    """The files that hold the predictions so far. Each has the same number of prompts, whatever the layout."""

    folder: Location
    prompts: int
    batch_size: int

    @property
    def size(self) -> int:
        return _BATCHES_IN_A_PART * self.batch_size

    def missing(self) -> list[range]:
        """Returns the numbers of the prompts in each part that is still to be made."""
        present = self.folder.listing()
        firsts = (first for first in range(0, self.prompts, self.size) if f"{first}.json" not in present)
        return [range(first, min(first + self.size, self.prompts)) for first in firsts]

    def write(self, part: range, predictions: list[tuple[int, dict[str, Any]]]) -> None:
        (self.folder / f"{part.start}.json").write_bytes(json.dumps(predictions).encode())

    def read(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yields each predicted row's number and its new columns, in order."""
        for first in range(0, self.prompts, self.size):
            yield from json.loads((self.folder / f"{first}.json").read_bytes())


@dataclass(frozen=True)
class PredictionTask:
    """Predicts the missing parts. Every worker calls it, and rank 0 writes the parts."""

    parts: Parts
    chooses_resharding: bool  # whether the user left `parallel.reshard` open

    @torch.no_grad()
    def __call__(self, spec: RunSpec, host: Host) -> None:
        if self.chooses_resharding and fits_every_worker(spec.source, _BYTES_TO_STAY_GATHERED, host.device, host.node):
            spec = replace(spec, job=spec.job.derived(parallel={"reshard": False}))
        worker = start_worker(spec, host)
        parts = self.parts
        examples = spec.eval
        assert examples is not None
        worker.report(Notice(worker.engine.describe()))
        model = _ModelOnWorkers(worker)
        rows = np.unique(examples.row_numbers())
        with storage_errors(parts.folder), worker.engine.evaluating(), keeping_freed_memory(host.device.type):
            missing = on_rank_zero(parts.missing)
            done = parts.prompts - sum(map(len, missing))
            for start in range(0, len(missing), worker.mesh.workers):
                group = missing[start : start + worker.mesh.workers]
                numbers = [number for part in group for number in part]
                with worker.watched():
                    by_number = {number: examples.take_rows([number]) for number in numbers}
                    columns = spec.objective.predict(model, by_number)
                if worker.is_rank_zero:
                    for part in group:
                        parts.write(part, [(int(rows[number]), finite(columns[number])) for number in part])
                done += len(numbers)
                worker.report(Predicted(done, parts.prompts))


@dataclass(frozen=True)
class _ModelOnWorkers:
    """The `TrainedModel` that an objective predicts with."""

    worker: Worker

    def measure(self, examples: Sequence[Example], values_of: OfOutputs) -> NDArray[np.float64]:
        return measure_examples(self.worker, examples, values_of)

    def reply_to(self, examples: Mapping[int, Example]) -> dict[int, Columns]:
        job = self.worker.job
        prompts = {number: example.prompt(example.last_turn()[0].tolist()) for number, example in examples.items()}
        requests = [
            ReplyRequest(prompt, job.eval.max_new_tokens, (job.seed, number)) for number, prompt in prompts.items()
        ]
        replies = self.worker.generator.generate(requests, Decoding.of(job.sampling))
        return {
            number: columns_of(self._parser.parse(prompt, reply.tokens))
            for (number, prompt), reply in zip(prompts.items(), replies, strict=True)
        }

    @cached_property
    def _parser(self) -> ReplyParser:
        return ReplyParser(self.worker.spec.source.tokenizer(), self.worker.spec.reply_format)


def columns_of(reply: Parsed) -> dict[str, Any]:
    """Returns the columns that a reply adds to its row."""
    optional = {"prediction_reasoning": reply.reasoning, "prediction_tool_calls": reply.calls}
    return {PREDICTION: reply.content} | {name: value for name, value in optional.items() if value}
