"""The one training loop, for every model, method and layout."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from raytrain_app.data.examples import Example
from raytrain_app.errors import UsersCodeError
from raytrain_app.objectives.step import Tally
from raytrain_app.planning.allocator import keeping_freed_memory
from raytrain_app.reporting.events import Stopped
from raytrain_app.reporting.stored_run import Line
from raytrain_app.training.batches import BatchSource, Paused, StepBatch, batch_source_for
from raytrain_app.training.checkpoints.checkpointer import Checkpointer
from raytrain_app.training.engine import PreparedPack
from raytrain_app.training.evaluation.evaluator import Evaluation, evaluate
from raytrain_app.training.measuring import training_loss, training_metrics
from raytrain_app.training.metrics.history import History
from raytrain_app.training.metrics.meter import Meter
from raytrain_app.training.metrics.run_log import RunLog
from raytrain_app.training.metrics.spikes import SpikeWatch
from raytrain_app.training.optim.schedule import learning_rate
from raytrain_app.training.optim.step import Update, Updater
from raytrain_app.training.preflight import Attempt
from raytrain_app.training.worker import Worker


def train(worker: Worker, attempt: Attempt) -> tuple[History, int] | None:
    """Returns the run's history and the step to export, whose weights the model then has, or None if it was stopped."""
    job = worker.job
    batches = batch_source_for(worker)
    updater = Updater.of(worker)
    updates = job.objective_settings.updates_per_step
    meter = Meter(worker)
    checkpointer = Checkpointer(worker, updater, batches, attempt)
    history = checkpointer.restore()

    with RunLog(worker, attempt, history) as log, keeping_freed_memory(worker.execution.device):
        if history.trained_steps == 0:
            log.begin(evaluate(worker))
        while not history.is_over:
            step = history.step + 1
            if step > history.trained_steps:  # a restored step may lack only its evaluation
                with meter.profiling(step), worker.watched():
                    meter.start_step()
                    try:
                        batch = batches.take(step, partial(checkpointer.save_and_wait, history))
                    except Paused as pause:
                        worker.report(Stopped(history.step, str(pause)))
                        log.pause(str(pause))
                        return None
                    update, metrics = train_step(worker, batches, batch, updater, history)
                    cost = meter.end_step(batch.examples)
                log.step(step, update, batch.metrics | metrics | meter.with_mfu(cost, batch.trained * updates))
            evaluation = evaluate_step(worker, checkpointer, history) if history.is_eval_due(step) else None
            log.end_step(evaluation)
            with meter.saving():
                stop_reason = checkpointer.after_step(history)
            if stop_reason:
                log.pause(stop_reason)
                return None
        checkpointer.save_and_wait(history)  # before the log's last write, which may fail

    log.refuse_divergence()
    exported_step = checkpointer.restore_best(history) if job.export.checkpoint == "best" else history.step
    return history, exported_step


def train_step(
    worker: Worker, batches: BatchSource, batch: StepBatch, updater: Updater, history: History
) -> tuple[Update, Line]:
    step = history.step + 1
    spikes = SpikeWatch(worker, history.lines, batch.examples)
    tally = Tally()
    updates = []
    for _ in range(worker.job.objective_settings.updates_per_step):
        micro_batches = batch.micro_batches or worker.engine.micro_batches(batch.trained)  # an update empties the list
        loss = accumulate_gradients(worker, batch.examples, step, updater.scale, micro_batches, tally)
        batches.prefetch(step + 1)  # while the device is still busy with the backward pass
        updates.append(updater.step(loss, learning_rate(worker.job.train, step), spikes.check))
    return Update.mean_of(updates), training_metrics(worker, tally) | spikes.metrics


def evaluate_step(worker: Worker, checkpointer: Checkpointer, history: History) -> Evaluation | None:
    """Evaluates the step just trained, and saves it if the user's code fails. The last step is saved beforehand."""
    save = partial(checkpointer.save_unevaluated, history)
    is_last = history.trained_steps == history.steps
    try:
        return evaluate(worker, before_own_metrics=save if is_last else None, step=history.trained_steps)
    except UsersCodeError as error:  # which every rank raises
        save()
        raise error.after_saving(history.trained_steps) from error


def accumulate_gradients(
    worker: Worker,
    examples: Sequence[Example],
    step: int,
    scale: float = 1.0,
    micro_batches: list[PreparedPack] | None = None,
    tally: Tally | None = None,
) -> torch.Tensor:
    """Leaves the gradient of `scale` times the step's loss on the shards, and returns this rank's part of that loss.

    The list of `micro_batches` is emptied, so that each one's attention masks are freed before the next runs.
    """
    loss_of = training_loss(worker, examples, scale, tally or Tally())
    remaining = micro_batches or worker.engine.micro_batches(examples)
    losses = []
    for index in range(len(remaining)):
        dropout_seed = np.random.SeedSequence([worker.job.seed, step, worker.mesh.rank, index])
        torch.manual_seed(int(dropout_seed.generate_state(1)[0]))
        is_last = len(remaining) == 1
        losses.append(worker.engine.forward_backward(remaining.pop(0), loss_of, is_last))
    return worker.sum_losses(losses)
