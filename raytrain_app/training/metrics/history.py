"""A run's metrics so far, and what follows from them: the best step, early stopping and divergence."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from raytrain_app.config.schema.evaluation import EvalSection
from raytrain_app.config.schema.job import Job
from raytrain_app.reporting.stored_run import Line, speed
from raytrain_app.run.folder import finite

PATIENCE = 3  # non-finite steps in a row


def is_due(step: int, every: float | str | None) -> bool:
    """Tells whether an interval ends at this step. The driver has turned `epoch` or a fraction into steps."""
    return isinstance(every, int) and step % every == 0


@dataclass
class History:
    steps: int | None  # the length of the whole run
    eval: EvalSection
    initial: dict[str, Any] = field(default_factory=dict)  # the evaluation before training
    lines: list[Line] = field(default_factory=list)
    open_line: Line | None = None  # of the step after `lines`, from its update until its evaluation is known
    bad_steps: int = 0  # non-finite steps in a row, up to now. It is 0 at every checkpoint, so it is not saved.
    _scores: dict[int, float] = field(default_factory=dict)  # by evaluated step; lower is better

    @classmethod
    def of(cls, job: Job, initial: dict[str, Any] | None = None, lines: Iterable[Line] = ()) -> "History":
        return cls(job.train.steps, job.eval, initial or {})._extended(lines)

    @classmethod
    def resumed(cls, job: Job, initial: dict[str, Any], lines: list[Line]) -> "History":
        """Returns a checkpoint's history. The last line stays open if the step was saved before its evaluation."""
        history = cls.of(job, initial, lines[:-1])
        has_eval_data = bool(job.data.eval or job.data.eval_fraction)
        if (
            has_eval_data
            and history.is_eval_due(len(lines))
            and f"eval_{job.objective_settings.main_metric}" not in lines[-1]
        ):
            history.open_line = lines[-1]
        else:
            history.add(lines[-1])
        return history

    def _extended(self, lines: Iterable[Line]) -> "History":
        for line in lines:
            self.add(line)
        return self

    def add(self, line: Line) -> None:
        line = finite(line)
        self.lines.append(line)
        score = line.get(f"eval_{self.eval.best}")
        if score is not None:
            self._scores[self.step] = score if self.eval.direction == "min" else -score

    def close_line(self, eval_metrics: dict[str, float]) -> None:
        assert self.open_line
        self.add(self.open_line | eval_metrics)
        self.open_line = None

    def with_open_line(self) -> "History":
        """Returns a copy that ends at the step which awaits its evaluation."""
        assert self.open_line
        return History(self.steps, self.eval, self.initial)._extended([*self.lines, self.open_line])

    @property
    def trained_steps(self) -> int:
        return self.step + 1 if self.open_line else self.step

    @property
    def step(self) -> int:
        return len(self.lines)

    def until(self, step: int) -> "History":
        return History(self.steps, self.eval, self.initial)._extended(self.lines[:step])

    def is_eval_due(self, step: int) -> bool:
        is_scheduled = step == self.steps or is_due(step, self.eval.every)
        return is_scheduled and not self.bad_steps

    def best_first(self) -> list[int]:
        """Returns the evaluated steps, best first. The earlier step wins a tie."""
        return sorted(self._scores, key=self._scores.__getitem__)

    @property
    def has_just_improved(self) -> bool:
        return self.step in self._scores and self.best_first()[0] == self.step

    @property
    def stops_early(self) -> bool:
        if not self.eval.patience or self.step not in self._scores or self.step == self.steps:
            return False
        best = self.best_first()[0]
        return sum(step > best for step in self._scores) >= self.eval.patience

    @property
    def has_diverged(self) -> bool:
        if self.step != self.steps and not self.stops_early:
            return self.bad_steps >= PATIENCE
        ended_badly = self.bad_steps > 0 or self.lines[-1].get("eval_loss", 0) is None
        return ended_badly or self._skipped_steps() == self.step

    @property
    def is_over(self) -> bool:
        return self.step == self.steps or self.stops_early or self.has_diverged

    def result(self, exported_step: int) -> dict[str, Any]:
        """Returns the run's summary, with the eval metrics of the exported step."""
        return {
            "steps": self.step,
            "exported_step": exported_step,
            "skipped_steps": self._skipped_steps(),
            "tokens": sum(line["tokens"] for line in self.lines),
            "seconds": sum(line["seconds"] for line in self.lines),
            **speed(self.lines),
            **{name: self.lines[-1][name] for name in ("loss", "reward") if name in self.lines[-1]},
            **{f"initial_{name}": value for name, value in self.initial.items()},
            **{name: value for name, value in self.lines[exported_step - 1].items() if name.startswith("eval_")},
        }

    def _skipped_steps(self) -> int:
        return sum(line["loss"] is None or line["grad_norm"] is None for line in self.lines)
