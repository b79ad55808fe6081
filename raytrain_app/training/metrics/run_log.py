"""A run's log: the files that record it, and the events that it reports."""

from datetime import UTC, datetime
from typing import Any

import numpy as np

from raytrain_app.data.cache.digests import row_digests
from raytrain_app.errors import FinalRunError, JobError, RunError, counted, either, first_line
from raytrain_app.reporting.events import Evaluated, Notice, StepDone
from raytrain_app.reporting.page import report_html
from raytrain_app.reporting.stored_run import Line, StoredRun
from raytrain_app.reporting.units import Meaning
from raytrain_app.run.folder import finite
from raytrain_app.run.status import STOPPED
from raytrain_app.storage.output_files import NotOursError, write_output
from raytrain_app.training.evaluation.evaluator import Evaluation
from raytrain_app.training.metrics.history import History
from raytrain_app.training.metrics.metrics_file import MetricsFile
from raytrain_app.training.metrics.starts import Starts, initial_replies
from raytrain_app.training.optim.step import Update
from raytrain_app.training.preflight import Attempt
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Host, Worker


class RunLog:
    """Every rank keeps a log with the same metrics, so that all stop together. Only rank 0 writes files."""

    def __init__(self, worker: Worker, attempt: Attempt, history: History) -> None:
        self._worker = worker
        self._attempt = attempt
        self._history = history
        self._file: MetricsFile | None = None
        self._starts: Starts | None = None

    def __enter__(self) -> "RunLog":
        worker = self._worker
        train = worker.job.train
        if worker.is_rank_zero:
            self._file = MetricsFile(self._attempt, self._history.lines)
            self._attempt.folder.store(worker.job, worker.spec.record)
            self._starts = Starts(self._attempt)
            self._starts.begin(
                time=datetime.now(UTC).isoformat(timespec="seconds"),
                after_step=self._history.trained_steps,
                settings=worker.engine.describe(),
                nodes=worker.nodes,
                shard_groups=worker.mesh.layout.shard_groups,
                context_groups=worker.mesh.layout.context_groups,
                data=worker.spec.data,
            )
        worker.report(Notice(worker.engine.describe()))
        plan = f"{counted(train.steps, 'step')} of {counted(train.batch_size, worker.job.objective_settings.row_name)}"
        worker.report(Notice(f"{plan}, learning rate {train.learning_rate:g}"))
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._file:
            try:
                self._file.close()
            except (OSError, RunError):
                if not error:  # a failure to close must not hide the first error
                    raise

    def begin(self, evaluation: Evaluation | None) -> None:
        if evaluation:
            self._report_evaluation(0, evaluation)
            self._history.initial = finite(evaluation.metrics)
            fields: dict[str, Any] = {"initial": self._history.initial}
            if evaluation.generations:
                fields |= initial_replies(evaluation.generations)
            self._update_start_line(**fields)
            best = f"eval_{self._worker.job.eval.best}"
            if best not in evaluation.metrics and evaluation.generations:
                names = either(name.removeprefix("eval_") for name in evaluation.metrics)
                raise JobError(f"eval.best: no metric is named {self._worker.job.eval.best}; use {names}.")

    def step(self, step: int, update: Update, costs: Line) -> None:
        learning = {"loss": update.loss, "grad_norm": update.grad_norm, "learning_rate": update.learning_rate}
        line = {"step": step, **learning, **costs}
        self._history.open_line = line
        if update.skipped and not update.overflowed:
            self._history.bad_steps += 1
        else:
            self._history.bad_steps = 0
        self._worker.report(StepDone(self._worker.job.train.steps, dict(line)))
        if update.skipped:
            cause = "fp16 overflowed, so the loss scale is halved" if update.overflowed else "it is not finite"
            self._worker.report(Notice(f"Step {step} is skipped: {cause}."))

    def end_step(self, evaluation: Evaluation | None) -> None:
        history = self._history
        job = self._worker.job
        history.close_line(evaluation.metrics if evaluation else {})
        if evaluation:
            self._report_evaluation(history.step, evaluation)
        if self._file:
            self._file.append(history.lines[-1])
            is_exported = job.export.checkpoint == "last" or history.has_just_improved
            if evaluation and evaluation.details and is_exported:
                tables = {name: {"step": history.step, **table} for name, table in evaluation.details.items()}
                self._update_start_line(**tables)
            if evaluation and evaluation.generations and is_exported:
                self._write_generations(evaluation.generations_as_jsonl().encode())
        if history.stops_early:
            since = f"step {history.best_first()[0]}, in {counted(job.eval.patience or 0, 'evaluation')}"
            self._worker.report(Notice(f"Stopping early: eval_{job.eval.best} has not improved on {since}."))

    def pause(self, reason: str) -> None:
        self._update_start_line(ended=f"{STOPPED}{reason}")

    def refuse_divergence(self) -> None:
        if self._history.has_diverged:
            self._update_start_line(ended="the loss was not finite")
            self._worker.mesh.gather(0)  # or another rank's error could end rank 0 before it has written
            precision = " or a wider train.precision" if self._worker.execution.precision != "fp32" else ""
            raise FinalRunError(
                f"The loss or its gradient is not finite at step {self._history.step}, so no model was exported. "
                f"Try a lower train.learning_rate{precision}, under a new name."
            )

    def _report_evaluation(self, step: int, evaluation: Evaluation) -> None:
        units = {name: Meaning.of(self._worker.job, name).unit for name in evaluation.metrics}
        self._worker.report(Evaluated(step, evaluation.metrics, units))

    def _write_generations(self, content: bytes) -> None:
        self._attempt.refuse_if_replaced()
        file = self._attempt.folder.generations
        try:
            write_output(file, lambda stream: stream.write(content), is_in_a_run=True)
        except NotOursError:
            self._worker.report(Notice(f"Warning: {file} has been edited, so the new replies are not saved there."))

    def _update_start_line(self, **fields: Any) -> None:
        if self._starts:
            self._starts.update(**fields)


def finish_run(spec: RunSpec, host: Host, attempt: Attempt, result: dict[str, Any]) -> None:
    """Writes the report, and then result.json, which marks the run as finished. Only rank 0 calls this."""
    folder = attempt.folder
    Starts(attempt).update(ended="finished")
    try:
        html = report_html([StoredRun.read(folder, spec.job, spec.record, result)])
        write_output(folder.report, lambda stream: stream.write(html), is_in_a_run=True)
    except Exception as error:  # the model is exported, and a page is not worth failing the run for
        host.report(Notice(f"Warning: can't write {folder.report} ({first_line(error)}); try raytrain report."))
    assert spec.train is not None
    # A later evaluation finds leaks by these, and may have other rewards.
    kinds = (False, True) if spec.train.has_tasks else (False,)
    digests = np.unique([row_digests(spec.train, with_columns) for with_columns in kinds]).astype("<u8")
    attempt.refuse_if_replaced()
    folder.row_digests.write_bytes(digests.tobytes())
    folder.finish(result)
