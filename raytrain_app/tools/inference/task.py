"""Batch prediction on the training workers. Finished parts are kept in the run's storage, so a kill loses little."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from raytrain_app.backends.tasks import start_worker
from raytrain_app.config.schema.job import traits_of, updated
from raytrain_app.config.schema.objective import objective_settings
from raytrain_app.data.batching.packing import Pack
from raytrain_app.generation.batched import generate_on_all_ranks
from raytrain_app.generation.parsing import Parsed, ReplyParser
from raytrain_app.model.load.building import meta_model
from raytrain_app.objectives import Outputs
from raytrain_app.parallel.mesh import all_gather_objects, on_rank_zero
from raytrain_app.planning.allocator import keeping_freed_memory
from raytrain_app.planning.devices import free_memory
from raytrain_app.reporting.events import Notice, Predicted
from raytrain_app.runs.folder import finite
from raytrain_app.storage.location import Location, storage_errors
from raytrain_app.training.measuring import measure_examples
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Host, Worker

PREDICTION, REASONING, CALLS = "prediction", "prediction_reasoning", "prediction_tool_calls"
CHOSEN, REJECTED = "prediction_chosen", "prediction_rejected"
PROBABILITY = "prediction_probability"
COLUMNS = (PREDICTION, REASONING, CALLS, CHOSEN, REJECTED, PROBABILITY)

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
    parts: Parts
    chooses_resharding: bool  # whether the user left `parallel.reshard` open

    @torch.no_grad()
    def __call__(self, spec: RunSpec, host: Host) -> None:
        if self.chooses_resharding and _fits_each_worker(spec, host):
            spec = replace(spec, job=updated(spec.job, parallel={"reshard": False}))
        worker, parts, examples = start_worker(spec, host), self.parts, spec.eval
        assert examples is not None
        worker.report(Notice(worker.engine.describe()))
        predict = {"score": _scores, "classes": _classes}.get(traits_of(spec.job).head) or _Replier(spec, parts.size)
        rows = np.unique(examples.row_numbers())
        with storage_errors(parts.folder), worker.engine.evaluating(), keeping_freed_memory(host.device.type):
            missing = on_rank_zero(parts.missing)
            done = parts.prompts - sum(map(len, missing))
            for start in range(0, len(missing), worker.mesh.workers):
                some = missing[start : start + worker.mesh.workers]
                numbers = [number for part in some for number in part]
                with worker.watched():
                    columns = predict(worker, {number: examples.take_rows([number]) for number in numbers})
                for part in some if worker.is_rank_zero else ():
                    parts.write(part, [(int(rows[n]), columns(n)) for n in part])
                done += len(numbers)
                worker.report(Predicted(done, parts.prompts))


Columns = Callable[[int], dict[str, Any]]  # returns the new columns of a row, by its number


class _Replier:
    def __init__(self, spec: RunSpec, part_size: int) -> None:
        self._parser, self._part_size = ReplyParser(spec.source.tokenizer(), spec.reply_format), part_size

    def __call__(self, worker: Worker, rows: dict[int, Pack]) -> Columns:
        prompts = {number: example.prompt(example.last_turn()[0].tolist()) for number, (example,) in rows.items()}
        replies = generate_on_all_ranks(worker, prompts, self._part_size, worker.job.sampling)
        return lambda number: columns_of(self._parser.parse(prompts[number], replies[number]))


def _scores(worker: Worker, rows: dict[int, Pack]) -> Columns:
    """Scores each row's reply. A pair's prediction is its margin, and each of its scores has a column too."""
    examples = [example for row in rows.values() for example in row]
    scores = measure_examples(worker, examples, lambda outputs: outputs.scores()).tolist()
    score_of = dict(zip(examples, scores, strict=True))

    def columns(number: int) -> dict[str, Any]:
        first, *other = (score_of[example] for example in rows[number])
        return finite(
            {PREDICTION: first - other[0], CHOSEN: first, REJECTED: other[0]} if other else {PREDICTION: first}
        )

    return columns


def _classes(worker: Worker, rows: dict[int, Pack]) -> Columns:
    """Gives each row its likeliest class, as a number if all classes are numbers, and that class's probability."""

    def likeliest(outputs: Outputs) -> torch.Tensor:
        probabilities, indices = outputs.class_logits().softmax(-1).max(-1)
        return torch.stack([indices.float(), probabilities], dim=1)

    names = objective_settings(worker.job.objective).class_names
    are_numbers = all(re.fullmatch(r"0|-?[1-9][0-9]{0,14}", name) for name in names)
    found = dict(
        zip(rows, measure_examples(worker, [row[0] for row in rows.values()], likeliest).tolist(), strict=True)
    )

    def columns(number: int) -> dict[str, Any]:
        index, probability = found[number]
        name = names[int(index)]
        return finite({PREDICTION: int(name) if are_numbers else name, PROBABILITY: probability})

    return columns


def columns_of(reply: Parsed) -> dict[str, Any]:
    """Returns the columns that a reply adds to its row."""
    optional = {REASONING: reply.reasoning, CALLS: reply.calls}
    return {PREDICTION: reply.content} | {name: value for name, value in optional.items() if value}


def _fits_each_worker(spec: RunSpec, host: Host) -> bool:
    """Tells whether every worker can keep the whole model, which saves gathering it for each token."""
    model = meta_model(spec.source.config(), spec.source.trust_remote_code)
    rooms = all_gather_objects((host.node, free_memory(host.device)))
    sharing = [sum(node == other for other, _ in rooms) if host.device.type == "cpu" else 1 for node, _ in rooms]
    room = min(free / sharers for (_, free), sharers in zip(rooms, sharing, strict=True))
    return _BYTES_TO_STAY_GATHERED * sum(parameter.numel() for parameter in model.parameters()) < room
