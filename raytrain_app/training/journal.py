"""A run's account of itself: its files, its reports, and the verdict that it has diverged."""

import math
import time
from collections.abc import Sequence
from typing import Any

from raytrain_app.data.examples import Example
from raytrain_app.job.errors import JobError, RunError, counted
from raytrain_app.job.run_folder import to_json, write_atomically
from raytrain_app.reporting.events import Evaluated, Notice, StepDone
from raytrain_app.training.evaluation import Evaluation
from raytrain_app.training.frozen_tokens import frozen_tokens_warning
from raytrain_app.training.optimizer import Update
from raytrain_app.training.worker import Worker

PATIENCE = 3  # non-finite steps in a row


class Journal:
    """Every rank keeps one, with the same figures, so all stop together. Only the first rank's writes."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._folder = worker, worker.work.folder
        self._steps = worker.job.train.steps or 0
        self._line: dict[str, Any] = {}
        self._result: dict[str, Any] = {"steps": self._steps, "skipped_steps": 0, "tokens": 0, "seconds": 0.0}
        self._bad_steps = 0
        if worker.is_first:
            if not self._folder.job_file.exists():
                raise JobError(
                    f"storage: node {worker.host.node} can't see {self._folder.path}; use one that all nodes mount."
                )
            self._folder.store(worker.job, worker.work.record)
            if warning := frozen_tokens_warning(worker.work):
                worker.report(Notice(warning))
        train = worker.job.train
        worker.report(Notice(worker.describe()))
        plan = f"{counted(self._steps, 'step')} of {counted(train.batch_size, 'example')}"
        worker.report(Notice(f"{plan}, learning rate {train.learning_rate:g}"))

    def begin(self, evaluation: Evaluation | None) -> None:
        if self._worker.is_first:
            self._folder.metrics.write_text("")
        if evaluation:
            self._worker.report(Evaluated(0, evaluation.metrics))
            self._result |= {f"initial_{name}": value for name, value in evaluation.metrics.items()}

    def step(self, step: int, examples: Sequence[Example], rate: float, update: Update, started: float) -> None:
        """A collective."""
        peak = self._worker.mesh.gather(self._worker.peak_memory_bytes()).max()
        self._line = {
            "step": step,
            "loss": update.loss,
            "grad_norm": update.grad_norm,
            "learning_rate": rate,
            "tokens": sum(example.tokens for example in examples),
            "target_tokens": sum(example.targets for example in examples),
            "seconds": time.perf_counter() - started,
            "peak_memory_bytes": int(peak),
        }
        self._result["loss"] = update.loss
        self._result["skipped_steps"] += update.skipped
        self._result["tokens"] += self._line["tokens"]
        self._result["seconds"] += self._line["seconds"]
        self._bad_steps = self._bad_steps + 1 if update.skipped and not update.overflowed else 0
        self._worker.report(StepDone(self._steps, dict(self._line)))
        if update.skipped:
            cause = "fp16 overflowed, so the loss scale is halved" if update.overflowed else "it is not finite"
            self._worker.report(Notice(f"Step {step} is skipped: {cause}."))

    @property
    def has_diverged(self) -> bool:
        if self._line["step"] < self._steps:
            return self._bad_steps >= PATIENCE
        ended_badly = self._bad_steps > 0 or not math.isfinite(self._line.get("eval_loss", 0))
        return ended_badly or self._result["skipped_steps"] == self._steps

    def end_step(self, evaluation: Evaluation | None) -> None:
        if evaluation:
            self._line |= evaluation.metrics
            self._result |= evaluation.metrics
            self._worker.report(Evaluated(self._line["step"], evaluation.metrics))
        if self._worker.is_first:
            with self._folder.metrics.open("a", encoding="utf-8") as file:
                file.write(to_json(self._line) + "\n")
            if evaluation and evaluation.generations:
                write_atomically(self._folder.generations, evaluation.generations_as_jsonl())
        if self.has_diverged:
            self._worker.mesh.gather(0)  # or another rank's error could end the first before it has written
            precision = " or a wider train.precision" if self._worker.job.train.precision != "fp32" else ""
            raise RunError(
                f"The loss or its gradient is not finite at step {self._line['step']}, so no model was exported. "
                f"Try a lower train.learning_rate{precision}, under a new name."
            )

    def finish(self) -> None:
        if self._worker.is_first:
            self._folder.finish(self._result)
