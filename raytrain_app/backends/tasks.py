"""The functions that a launcher runs on every rank, inside a default process group."""

from raytrain_app.backends import backend_for
from raytrain_app.job.location import storage_errors
from raytrain_app.planning.allocator import keeping_freed_memory
from raytrain_app.reporting.events import Notice
from raytrain_app.training import loop
from raytrain_app.training.evaluation.evaluator import Evaluation, evaluate
from raytrain_app.training.preflight import begin_attempt
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Host, Worker


def run_training(spec: RunSpec, host: Host) -> None:
    """Trains the run, continuing from its latest checkpoint."""
    with storage_errors(spec.folder.path):
        spec, attempt = begin_attempt(spec, host)
        loop.train(start_worker(spec, host), attempt)


def run_evaluation(spec: RunSpec, host: Host) -> Evaluation | None:
    worker = start_worker(spec, host)
    worker.report(Notice(worker.engine.describe()))
    with keeping_freed_memory(worker.job.parallel.device):
        return evaluate(worker)


def start_worker(spec: RunSpec, host: Host) -> Worker:
    return backend_for(spec.job.parallel.device).start(spec, host)
