"""The workers' part of an audit. Finished parts are kept in the storage, so a later audit needs no workers."""

from dataclasses import dataclass
from typing import Any

import torch

from raytrain_app.backends.tasks import start_with_references
from raytrain_app.data.cache.checksummed import release_pages
from raytrain_app.data.examples import Example
from raytrain_app.parallel.mesh import on_rank_zero
from raytrain_app.planning.allocator import keeping_freed_memory
from raytrain_app.reporting.events import Notice, Predicted
from raytrain_app.run.folder import finite
from raytrain_app.storage.location import storage_errors
from raytrain_app.tools.inference.task import Parts
from raytrain_app.training.measuring import judge_rows
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Host, Worker

_ROWS_FOR_A_RANK = 64  # at a time
_TINY_LOSS = 1e-9


@dataclass(frozen=True)
class LossTask:
    """Measures the rows of the missing parts. Every worker calls it, and rank 0 writes the parts."""

    parts: Parts

    @torch.no_grad()
    def __call__(self, spec: RunSpec, host: Host) -> None:
        worker = start_with_references(spec, host)
        assert worker and spec.eval is not None
        worker.report(Notice(worker.engine.describe()))
        parts = self.parts
        with worker.resources, storage_errors(parts.folder), keeping_freed_memory(host.device.type):
            waiting = on_rank_zero(parts.missing)
            rows = [row for part in waiting for row in part]
            judged: dict[int, dict[str, Any]] = {}
            at_once = _ROWS_FOR_A_RANK * worker.mesh.layout.data
            for start in range(0, len(rows), at_once):
                numbers = rows[start : start + at_once]
                with worker.watched():
                    judged.update(zip(numbers, _measured(worker, spec.eval.take_whole_rows(numbers)), strict=True))
                release_pages()
                while waiting and waiting[0][-1] in judged:
                    part = waiting.pop(0)
                    content = [(row, finite(judged.pop(row))) for row in part]
                    if worker.is_rank_zero:
                        parts.write(part, content)
                worker.report(Predicted(parts.prompts - len(rows) + start + len(numbers), parts.prompts, "measured"))


def _measured(worker: Worker, rows: list[list[Example]]) -> list[dict[str, Any]]:
    """Returns each row's loss and likelier label, and its IFD: its loss over that of its replies without the prompt."""
    measured: list[dict[str, Any]] = [each._asdict() | {"ifd": None} for each in judge_rows(worker, rows)]
    if worker.job.objective_settings.rows != "replies":
        return measured
    unprompted = {}
    for index, row in enumerate(rows):
        examples = list(filter(None, (example.without_prompt() for example in row)))
        if len(examples) == len(row):
            unprompted[index] = examples
    if unprompted:
        for index, alone in zip(unprompted, judge_rows(worker, list(unprompted.values())), strict=True):
            measured[index]["ifd"] = measured[index]["loss"] / max(alone.loss, _TINY_LOSS)
    return measured
