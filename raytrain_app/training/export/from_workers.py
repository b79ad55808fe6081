"""Exporting from the workers' shards, at the end of a run."""

from collections.abc import Callable
from typing import cast

from raytrain_app.model.load.base import Base
from raytrain_app.parallel.mesh import on_rank_zero, waiting_for_all
from raytrain_app.training.export.files import Export, Written, dtype_to_read, exported_dtypes, write_export
from raytrain_app.training.metrics.history import History
from raytrain_app.training.worker import Worker


def export(worker: Worker, history: History, refuse: Callable[[], None] = lambda: None) -> Written:
    """Writes the export. This is a collective, in which the ranks of all but the first replica only wait."""
    written = None
    with waiting_for_all():
        if worker.mesh.rank in worker.mesh.layout.first_replica:
            written = _export_from_one_replica(worker, history, refuse)
    return cast(Written, on_rank_zero(lambda: written, worker.mesh.host_group))


def _export_from_one_replica(worker: Worker, history: History, refuse: Callable[[], None]) -> Written | None:
    spec = worker.spec
    base = Base.of(spec.source)
    weights = spec.tuning_method.tuned_weights(base, worker.engine.model, worker.engine.weights())
    plan = Export(spec.job, spec.source, base, spec.stop_ids, history, spec.folder.path, refuse)
    if worker.is_rank_zero:
        return write_export(plan, weights)
    if weights.is_collective:
        for name, dtype in exported_dtypes(plan).items():
            # Reading a value waits for the gather. If all gathers were queued at once, the last would time out while
            # rank 0 is still writing.
            weights.read(name, dtype_to_read(plan, weights, name, dtype)).flatten()[:1].cpu()
    return None
