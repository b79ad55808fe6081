"""A run's starts.jsonl, which has a line for each group of workers that has trained it. Only rank 0 uses this."""

from typing import Any

from raytrain_app.reporting.stored_run import read_lines
from raytrain_app.training.checkpoints.store import as_jsonl
from raytrain_app.training.preflight import Attempt


class Starts:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._lines = read_lines(attempt.folder.starts)

    def begin(self, **fields: Any) -> None:
        """Adds the line of this group of workers."""
        self._lines.append({})
        self.update(**fields)

    def update(self, **fields: Any) -> None:
        if not self._lines:
            self._lines.append({})
        self._lines[-1] = self._lines[-1] | fields
        self._attempt.refuse_if_replaced()
        self._attempt.folder.starts.write_bytes(as_jsonl(self._lines))

    def count_scoring(self) -> int:
        """Records that these workers begin to score the export, and returns how many groups have begun to."""
        self.update(scores_export=True)
        return sum("scores_export" in line for line in self._lines)
