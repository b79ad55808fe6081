"""Exporting from the workers' shards, at the end of a run."""

from collections.abc import Callable

from raytrain_app.model.base import Base
from raytrain_app.training.export.files import Export, exported_dtypes, write_export
from raytrain_app.training.metrics.history import History
from raytrain_app.training.worker import Worker


def export(worker: Worker, history: History, refuse: Callable[[], None] = lambda: None) -> None:
    """Writes the export. This is a collective of the first replica's ranks, since the others hold the same weights."""
    if not any(worker.mesh.rank in group for group in worker.mesh.layout.expert_grid[0]):
        return
    spec = worker.spec
    base = Base.of(spec.source)
    weights = spec.tuning_method.tuned_weights(base, worker.engine.model, worker.engine.weights())
    plan = Export(spec.job, spec.source, base, spec.stop_ids, history, spec.folder.path, refuse)
    if worker.is_rank_zero:
        write_export(plan, weights)
    elif weights.is_collective:
        for name, dtype in exported_dtypes(plan).items():
            # Reading a value waits for the gather. If all gathers were queued at once, the last would time out while
            # rank 0 is still writing.
            weights.read(name, dtype).flatten()[:1].cpu()
