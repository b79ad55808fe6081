"""The events that a run reports to the process that started it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from raytrain_app.config.resolved import Execution
from raytrain_app.errors import printable
from raytrain_app.reporting.units import Unit


@dataclass(frozen=True)
class Notice:
    text: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", printable(self.text))


@dataclass(frozen=True)
class Tokenised:
    key: str
    share: float  # the fraction done
    rows: int


@dataclass(frozen=True)
class MemoryEstimated:
    execution: Execution
    nodes: list[str]  # of each rank
    peak: int  # bytes that a worker is estimated to need
    room: int  # bytes that a worker has


@dataclass(frozen=True)
class StepDone:
    steps: int
    metrics: dict[str, Any]  # a line of metrics.jsonl


@dataclass(frozen=True)
class Evaluated:
    step: int  # 0 before training
    metrics: dict[str, float]
    units: dict[str, Unit] = field(default_factory=dict)  # by metric


@dataclass(frozen=True)
class Saved:
    step: int


INTERRUPTED = "it was interrupted"
PREEMPTED = "a worker is being preempted"
GROWING = "the cluster has grown"


@dataclass(frozen=True)
class Stopped:
    saved_step: int
    reason: str


@dataclass(frozen=True)
class Predicted:
    rows: int
    total: int
    what: str = "predicted"


Event = Notice | Tokenised | Predicted | MemoryEstimated | StepDone | Evaluated | Saved | Stopped
Report = Callable[[Event], None]
