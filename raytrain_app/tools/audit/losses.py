"""The workers' part of an audit. Finished parts are kept in the storage, so a later audit needs no workers."""

from dataclasses import dataclass

import torch

from raytrain_app.backends.tasks import start_with_references
from raytrain_app.data.cache.checksummed import release_pages
from raytrain_app.parallel.mesh import on_rank_zero
from raytrain_app.planning.allocator import keeping_freed_memory
from raytrain_app.reporting.events import Notice, Predicted
from raytrain_app.run.folder import finite
from raytrain_app.storage.location import storage_errors
from raytrain_app.tools.inference.task import Parts
from raytrain_app.training.measuring import RowJudgement, judge_rows
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Host

_ROWS_FOR_A_RANK = 64  # at a time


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
            judged: dict[int, RowJudgement] = {}
            at_once = _ROWS_FOR_A_RANK * worker.mesh.layout.data
            for start in range(0, len(rows), at_once):
                numbers = rows[start : start + at_once]
                with worker.watched():
                    judged.update(zip(numbers, judge_rows(worker, spec.eval.take_whole_rows(numbers)), strict=True))
                release_pages()
                while waiting and waiting[0][-1] in judged:
                    part = waiting.pop(0)
                    content = [(row, finite(judged.pop(row)._asdict())) for row in part]
                    if worker.is_rank_zero:
                        parts.write(part, content)
                worker.report(Predicted(parts.prompts - len(rows) + start + len(numbers), parts.prompts, "measured"))
