"""Batch prediction on the training workers. Finished parts are kept in the run's storage, so a kill loses little."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from raytrain_app.backends.tasks import start_worker
from raytrain_app.config.schema.job import Job
from raytrain_app.data.examples import Example
from raytrain_app.generation import ReplyRequest
from raytrain_app.generation.limits import sampling_limit
from raytrain_app.generation.paged.scheduler import MOST_RUNNING
from raytrain_app.generation.parsing import Parsed, ReplyParser
from raytrain_app.generation.server import ServerError
from raytrain_app.model.loss.distribution import Decoding
from raytrain_app.objectives.base import FINISH, MESSAGES, PREDICTION, Columns
from raytrain_app.objectives.outputs import OfOutputs
from raytrain_app.parallel.mesh import on_rank_zero
from raytrain_app.planning.allocator import keeping_freed_memory
from raytrain_app.planning.room import can_stay_gathered
from raytrain_app.reporting.events import Notice, Predicted
from raytrain_app.rewards.stored_tasks import reply_as_json
from raytrain_app.run.folder import finite
from raytrain_app.storage.location import Location, storage_errors
from raytrain_app.tools.inference.on_server import WorkerWithoutModel, with_advice_to_continue
from raytrain_app.training.measuring import measure_examples
from raytrain_app.training.online.rollouts import Rollouts
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Host, Worker

REPLIES = "prediction_replies"  # in a part, the key of a row's list of generated replies
TOKENS = "prediction_tokens"  # and of a reply's own tokens, which rewards need
EPISODE = "episode"  # in their place, a whole episode as rewards take it
_BATCHES_AT_ONCE = 4  # for each worker, so that its batch is full for most of the time
_BATCH_OF_A_PART = 64  # unless the job sets a batch size; it must not depend on the hardware


@dataclass(frozen=True)
class Parts:
    """The files that hold the predictions so far. Each has the same number of prompts, whatever the layout."""

    folder: Location
    prompts: int
    size: int  # in prompts

    @classmethod
    def of(cls, job: Job, folder: Location, prompts: int) -> "Parts":
        batch_size = _BATCH_OF_A_PART if job.eval.batch_size == "auto" else job.eval.batch_size
        return cls(folder, prompts, math.ceil(_BATCHES_AT_ONCE * batch_size / job.sampling.n))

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
        if spec.job.sampling.server:
            try:
                return self._predict(WorkerWithoutModel.start(spec, host))
            except ServerError as error:
                raise with_advice_to_continue(error) from None
        only_scores = not spec.job.objective_settings.generates  # the generator gathers the weights itself
        if self.chooses_resharding and only_scores and can_stay_gathered(spec.job, spec.source, host.device, host.node):
            spec = replace(spec, job=spec.job.derived(parallel={"reshard": False}))
        worker = start_worker(spec, host)
        worker.report(Notice(worker.engine.describe()))
        with worker.engine.evaluating():
            self._predict(worker)

    def _predict(self, worker: Worker) -> None:
        spec = worker.spec
        host = worker.host
        parts = self.parts
        examples = spec.eval
        assert examples is not None
        model = _ModelOnWorkers(worker)
        rows = np.unique(examples.row_numbers())
        with (
            worker.resources,
            storage_errors(parts.folder),
            keeping_freed_memory(host.device.type),
        ):
            missing = on_rank_zero(parts.missing)
            done = parts.prompts - sum(map(len, missing))
            at_once = worker.mesh.workers * _parts_for_a_worker(spec.job, host.device)
            for start in range(0, len(missing), at_once):
                group = missing[start : start + at_once]
                numbers = [number for part in group for number in part]
                with worker.watched():
                    by_number = {number: examples.take_rows([number]) for number in numbers}
                    columns = spec.objective.predict(model, by_number)
                if worker.is_rank_zero:
                    for part in group:
                        parts.write(part, [(int(rows[number]), finite(columns[number])) for number in part])
                done += len(numbers)
                worker.report(Predicted(done, parts.prompts))


def _parts_for_a_worker(job: Job, device: torch.device) -> int:
    """Returns how many parts a worker takes at once. A GPU's batch is larger than the one that a part is made for."""
    if job.eval.batch_size != "auto":
        return 1
    return math.ceil(MOST_RUNNING.get(device.type, _BATCH_OF_A_PART) / _BATCH_OF_A_PART)


@dataclass(frozen=True)
class _ModelOnWorkers:
    """The `TrainedModel` that an objective predicts with."""

    worker: Worker

    def measure(self, examples: Sequence[Example], values_of: OfOutputs) -> NDArray[np.float64]:
        return measure_examples(self.worker, examples, values_of)

    def reply_to(self, examples: Mapping[int, Example]) -> dict[int, Columns]:
        job = self.worker.job
        if self.worker.spec.agent:
            return self._play(examples)
        prompts = {number: example.prompt(example.last_turn()[0].tolist()) for number, example in examples.items()}
        limit = sampling_limit(job, self.worker.spec.record.longest_reply)
        streams = list(product(prompts, range(job.sampling.n)))
        requests = [ReplyRequest(prompts[number], limit, (job.seed, number, sample)) for number, sample in streams]
        replies = self.worker.generator.generate(requests, Decoding.of(job.sampling))
        rows: dict[int, Columns] = {number: {REPLIES: []} for number in prompts}
        for (number, _), reply in zip(streams, replies, strict=True):
            tokens = {"tokens": reply.tokens, "stop_token": reply.stop_token}
            rows[number][REPLIES].append(columns_of(self._parser.read(prompts[number], reply)) | {TOKENS: tokens})
        return rows

    def _play(self, examples: Mapping[int, Example]) -> dict[int, Columns]:
        job = self.worker.job
        rollouts = Rollouts(self.worker, self.worker.generator, sampling_limit(job, None))
        streams = [[(job.seed, number, sample, 0) for sample in range(job.sampling.n)] for number in examples]
        groups = rollouts.sample(list(examples.values()), streams, Decoding.of(job.sampling))
        rows: dict[int, Columns] = {number: {REPLIES: []} for number in examples}
        for number, episodes in zip(examples, groups, strict=True):
            for episode in episodes:
                reply = episode.reply
                assert reply.dialogue
                last = rollouts.parser.parse(episode.turns[-1].prompt, episode.turns[-1].completion.tokens)
                columns = columns_of(replace(last, calls=reply.calls, finish=reply.finish))
                whole = {MESSAGES: reply.dialogue.messages, TOKENS: {EPISODE: reply_as_json(reply)}}
                rows[number][REPLIES].append(columns | whole)
        return rows

    @cached_property
    def _parser(self) -> ReplyParser:
        return ReplyParser(self.worker.spec.source.tokenizer(), self.worker.spec.reply_format)


def columns_of(reply: Parsed) -> dict[str, Any]:
    """Returns the columns that a reply adds to its row."""
    optional = {"prediction_reasoning": reply.reasoning, "prediction_tool_calls": reply.calls}
    given = {name: value for name, value in optional.items() if value}
    return {PREDICTION: reply.content, **given, FINISH: reply.finish}
