"""The one training loop, for every model, method and layout."""

import time
from collections.abc import Sequence

import numpy as np
import torch

from raytrain_app.data.examples import Example
from raytrain_app.data.order import Order
from raytrain_app.planning.allocator import keeping_freed_memory
from raytrain_app.training.evaluation import evaluate
from raytrain_app.training.export import export
from raytrain_app.training.journal import Journal
from raytrain_app.training.optimizer import Optimizer
from raytrain_app.training.schedule import learning_rate
from raytrain_app.training.work import Work
from raytrain_app.training.worker import Host, Worker


def run(work: Work, host: Host) -> None:
    """Every rank calls this, in a default process group."""
    worker = Worker.start(work, host)
    job, optimizer, journal = worker.job, Optimizer(worker), Journal(worker)
    assert work.train is not None and job.train.steps is not None
    order = Order(len(work.train), job.train.batch_size, job.data.shuffle, job.seed)

    with keeping_freed_memory(host.device.type):
        journal.begin(evaluate(worker))
        for step in range(1, job.train.steps + 1):
            started = time.perf_counter()
            examples = work.train.take(order.rows(step))
            loss = accumulate_gradients(worker, examples, step, optimizer.scale)
            rate = learning_rate(job.train, step)
            update = optimizer.step(loss, rate)
            journal.step(step, examples, rate, update, started)
            is_due = step == job.train.steps or (job.eval.every and step % job.eval.every == 0)
            journal.end_step(evaluate(worker) if is_due and not journal.has_diverged else None)
    export(worker)
    journal.finish()


def accumulate_gradients(worker: Worker, examples: Sequence[Example], step: int, scale: float = 1.0) -> torch.Tensor:
    """Leaves the gradient of `scale` times the step's loss on the shards. Returns this rank's share of that."""
    factor = scale / sum(example.targets for example in examples)
    share = torch.zeros((), dtype=torch.float64, device=worker.mesh.device)
    worker.scorer.train()
    for index, batch in enumerate(worker.micro_batches(examples)):
        dropout_seed = np.random.SeedSequence([worker.job.seed, step, worker.mesh.rank, index])
        torch.manual_seed(int(dropout_seed.generate_state(1)[0]))
        loss = worker.scorer(batch, factor)
        loss.backward()
        share += loss.detach()
    return share
