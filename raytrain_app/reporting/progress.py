"""Progress on stderr: a bar on a terminal, plain lines anywhere else."""

import math
import os
import sys
import time
from collections import deque
from contextlib import AbstractContextManager
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from raytrain_app.reporting import events
from raytrain_app.reporting.amounts import duration, size
from raytrain_app.reporting.online.learning import main_metric_of
from raytrain_app.reporting.streams import best_effort
from raytrain_app.reporting.units import Unit
from raytrain_app.run.status import HOW_TO_DELETE, continuing_on_kubernetes

_SECONDS_BETWEEN_LINES = 2.0


class ProgressView(AbstractContextManager["ProgressView"]):
    def __init__(self, log: TextIO | None = None) -> None:
        """Shows progress on stderr, or writes it to `log` as plain lines."""
        self._console = Console(
            file=best_effort(log or sys.stderr),
            force_terminal=False if log else None,
            force_jupyter=False,
            markup=False,
            highlight=False,
            emoji=False,
            soft_wrap=True,
        )
        self._first_prediction: tuple[int, float] | None = None  # rows, and when
        self._bar: Progress | None = None
        self._recent: deque[tuple[int, float]] = deque(maxlen=20)  # (tokens, seconds)
        self._last_line = -math.inf
        self._is_tokenising = False

    def __exit__(self, *exception: object) -> None:
        self._end_bar()

    def show(self, event: events.Event) -> None:
        if isinstance(event, events.Notice):
            self._console.print(event.text)
        elif isinstance(event, events.Evaluated):
            when = f"step {event.step}" if event.step else "start"
            scores = [
                f"{name} {event.units.get(name, Unit()).show(name, value)}" for name, value in event.metrics.items()
            ]
            self._console.print(f"{when}: {'  '.join(scores)}")
        elif isinstance(event, events.MemoryEstimated):
            self._console.print(f"A worker should need {size(event.peak)}, and has room for {size(event.room)}")
        elif isinstance(event, events.Saved):
            self._console.print(f"step {event.step}: checkpoint saved")
        elif isinstance(event, events.Stopped):
            then = "The same command continues it." if event.reason == events.INTERRUPTED else "Starting new workers."
            if event.reason == events.INTERRUPTED and HOW_TO_DELETE in os.environ:
                then = continuing_on_kubernetes(os.environ[HOW_TO_DELETE])
            self._console.print(f"The run is saved up to step {event.saved_step} and stopped: {event.reason}. {then}")
        elif isinstance(event, events.Tokenised):
            if event.share < 1 or self._is_tokenising:  # data that is tokenised in one go needs no bar
                self._is_tokenising = event.share < 1
                self._advance(f"tokenising {event.key}", event.share, f"{event.share:.0%}  {event.rows:,} rows")
        elif isinstance(event, events.Predicted):
            self._show_predicted(event)
        else:
            self._show_step(event)

    def _show_predicted(self, event: events.Predicted) -> None:
        if self._first_prediction is None:
            self._first_prediction = (event.rows, time.monotonic())
        rows, since = self._first_prediction
        speed = (event.rows - rows) / max(time.monotonic() - since, 1e-9)
        status = ""
        if speed > 0:
            status = f"{speed:,.1f} rows/s  {duration((event.total - event.rows) / speed)} left"
        self._advance(f"{event.what} {event.rows:,}/{event.total:,}", event.rows / event.total, status)

    def _show_step(self, event: events.StepDone) -> None:
        step = event.metrics["step"]
        self._recent.append((event.metrics["tokens"], event.metrics["seconds"]))
        tokens, seconds = map(sum, zip(*self._recent, strict=True))
        left = duration((event.steps - step) * seconds / len(self._recent))
        name = main_metric_of(event.metrics)
        status = f"{name} {event.metrics[name]:.4f}  {tokens / seconds:,.0f} tokens/s  {left} left"
        self._advance(f"step {step}/{event.steps}", step / event.steps, status)

    def _advance(self, count: str, share: float, status: str) -> None:
        if self._console.is_terminal:
            if self._bar is None:
                columns = (TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[status]}"))
                self._bar = Progress(*columns, console=self._console, redirect_stdout=False, redirect_stderr=False)
                self._bar.add_task(count, total=1, status=status)
                self._bar.start()
            self._bar.update(self._bar.task_ids[0], completed=share, description=count, status=status)
            if share == 1:
                self._end_bar()
        elif share == 1 or time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic() if share < 1 else -math.inf
            self._console.print(f"{count}  {status}")

    def _end_bar(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
