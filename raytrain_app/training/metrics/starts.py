"""A run's starts.jsonl, which has a line for each group of workers that has trained it. Only rank 0 uses this."""

import json
from typing import Any

from raytrain_app.reporting.amounts import cut
from raytrain_app.reporting.page.replies import checksum
from raytrain_app.reporting.stored_run import SAMPLES, Line, read_lines
from raytrain_app.run.folder import finite
from raytrain_app.training.checkpoints.store import as_jsonl
from raytrain_app.training.evaluation.scores import Generation
from raytrain_app.training.preflight import Attempt

_LONGEST_EPISODE = 4000  # characters of JSON. Of a longer episode, only the last reply is kept.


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


def initial_replies(generations: list[Generation]) -> Line:
    """Returns the fields that keep the first replies from before training, for the report."""
    kept = generations[:SAMPLES]
    return {"initial_replies": [cut(each.text) for each in kept], "initial_outcomes": list(map(_outcome, kept))}


def _outcome(generation: Generation) -> Line:
    """Returns all but a reply's text. The checksums stand for the whole prompt and the whole reply."""
    outcome: Line = {"prompt_checksum": checksum(generation.prompt), "text_checksum": checksum(generation.text)}
    outcome |= finite({"finish": generation.finish, "right": generation.right, "reward": generation.reward})
    if generation.messages and len(json.dumps(generation.messages)) <= _LONGEST_EPISODE:
        outcome["messages"] = generation.messages
    return outcome
