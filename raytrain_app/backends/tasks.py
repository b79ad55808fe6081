"""The functions that a launcher runs on every rank, inside a default process group."""

import gc
from dataclasses import replace

import torch.distributed as dist

from raytrain_app.backends import backend_for
from raytrain_app.planning.allocator import keeping_freed_memory
from raytrain_app.reporting.events import Notice, Stopped
from raytrain_app.storage.location import storage_errors
from raytrain_app.training import loop
from raytrain_app.training.chat_tokens import with_chat_tokens
from raytrain_app.training.checkpoints.catalog import Catalog
from raytrain_app.training.evaluation.evaluator import Evaluation, evaluate
from raytrain_app.training.evaluation.jackknife import Groups
from raytrain_app.training.export.verifying import Exported, verify
from raytrain_app.training.metrics.run_log import finish_run
from raytrain_app.training.preflight import Attempt, begin_attempt
from raytrain_app.training.references import ReferenceTable
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Host, Worker


def run_training(spec: RunSpec, host: Host) -> None:
    """Trains the run, continuing from its latest checkpoint, and then exports it and scores the export."""
    with storage_errors(spec.folder.path):
        spec, attempt = begin_attempt(spec, host)
        worker = start_with_references(with_chat_tokens(spec, host), host, attempt)
        if worker is None:
            return
        with worker.resources:
            ending = loop.train(worker, attempt)
            if ending is None:
                return
            history, exported_step = ending
            exported = Exported.by(worker, history.until(exported_step), attempt)
        del worker  # the export is loaded in its place
        scores = verify(exported, host, attempt, start_worker)
        if dist.get_rank() == 0:
            finish_run(exported.spec, host, attempt, history.result(exported_step) | scores.as_result())


def run_evaluation(spec: RunSpec, host: Host, groups: Groups | None = None) -> Evaluation | None:
    worker = start_with_references(spec, host)
    assert worker
    worker.report(Notice(worker.engine.describe()))
    with worker.resources, keeping_freed_memory(worker.execution.device):
        return evaluate(worker, groups=groups)


def start_worker(spec: RunSpec, host: Host) -> Worker:
    return backend_for(spec.job.parallel.device).start(spec, host)


def start_with_references(spec: RunSpec, host: Host, attempt: Attempt | None = None) -> Worker | None:
    """Starts a worker with the log-probabilities that its objective needs. Returns None if it was asked to stop first.

    A worker that has just started holds the run's first weights, which are the usual reference. Any other reference
    is loaded and freed before them, so there are never two models in memory.
    """
    if not spec.job.objective_settings.uses_reference:
        return start_worker(spec, host)
    table = ReferenceTable.stored(spec, attempt) if attempt else ReferenceTable(spec)
    if not table.is_complete:
        worker = start_worker(spec.of_frozen_model() if spec.frozen else spec, host)
        reason = table.fill(worker)
        if reason:
            saved = Catalog(spec.folder.checkpoints, spec.record.id).newest_first()
            saved_step = next((each.step for each in saved if not each.damage), 0)
            worker.report(Stopped(saved_step, reason))
            return None
        if not spec.frozen:
            return replace(worker, references=table.values)
        spec = replace(spec, job=spec.job.derived(train={"precision": worker.execution.precision}))
        del worker
        gc.collect()  # the model refers to itself
    return replace(start_worker(spec, host), references=table.values)
