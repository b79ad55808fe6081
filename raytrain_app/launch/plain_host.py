"""The host of a worker that runs in the command's own process, without Ray."""

from dataclasses import dataclass
from typing import Any

import torch

from raytrain_app.reporting.events import INTERRUPTED, Event, Report, Saved, Stopped
from raytrain_app.storage.location import Location


@dataclass
class PlainHost:
    """Notes a request to stop, and whether the task has saved or stopped."""

    device: torch.device
    node: str
    cores: int
    show: Report
    is_stepping: bool = False
    reason: str | None = None
    has_stopped: bool = False
    has_saved: bool = False

    def report(self, event: Event) -> None:
        self.has_stopped |= isinstance(event, Stopped)
        self.has_saved |= isinstance(event, Saved)
        self.show(event)

    def ask_to_stop(self) -> None:
        self.reason = INTERRUPTED

    def stop_requested(self) -> str | None:
        self.is_stepping = True
        return self.reason

    def register(self, checkpoint: Location, metrics: dict[str, Any]) -> None:
        """Does nothing, since the run's folder is the only record of checkpoints."""
