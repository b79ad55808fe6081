"""Exporting from the workers' shards, at a run's end."""

from collections.abc import Callable

import torch

from raytrain_app.model.loading import Base
from raytrain_app.parallel.sharding import whole
from raytrain_app.training.export_files import Export, contents, write_lora, write_model_folder
from raytrain_app.training.history import History
from raytrain_app.training.worker import Worker


def export(worker: Worker, history: History, refuse: Callable[[], None] = lambda: None) -> None:
    """A collective of the first shard group. Other replicas hold the same weights."""
    if worker.mesh.rank not in worker.mesh.layout.shard_groups[0]:
        return
    work, model = worker.work, worker.scorer.model
    plan = Export(work.job, work.source, Base.of(work.source), work.stop_ids, history, work.folder.path, refuse)
    if work.job.model.lora:
        gathered = {p: whole(p, worker.mesh).cpu() for p in model.parameters() if p.requires_grad}
        if worker.is_first:
            write_lora(plan, model, gathered)
        return
    trained, parameters = model.state_dict(), dict(model.named_parameters(remove_duplicate=False))

    def tensor_of(name: str, dtype: torch.dtype) -> torch.Tensor:
        return whole(trained[name], worker.mesh, dtype) if name in parameters else trained[name].to(dtype)

    if worker.is_first:
        write_model_folder(plan, tensor_of)
    else:
        for name, dtype in contents(plan).items():
            tensor_of(name, dtype)
