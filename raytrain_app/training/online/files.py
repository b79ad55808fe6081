"""The files that keep each step's samples, as rows of a prompt and a completion that any reader of data opens."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from raytrain_app.errors import RaytrainError, first_line
from raytrain_app.reporting.events import Notice
from raytrain_app.run.folder import finite
from raytrain_app.training.online.rollouts import ScoredGroup
from raytrain_app.training.worker import Worker

MOST_BYTES = 1 << 30  # in a run, of which each step has an equal share


def write_rollouts(worker: Worker, step: int, groups: Sequence[ScoredGroup], advantages: list[list[float]]) -> None:
    """Writes as many whole groups as fit the step's share, or else as many rows. A repeated step replaces its file."""
    if not worker.is_rank_zero:
        return
    room = MOST_BYTES // worker.job.train.steps
    content = bytearray()
    for number, (group, of_group) in enumerate(zip(groups, advantages, strict=True)):
        lines = [_as_line({"step": step, "group": number} | row) for row in _rows(group, of_group)]
        if content and len(content) + sum(map(len, lines)) > room:
            break
        for line in lines:
            if len(content) + len(line) <= room:
                content += line
    file = worker.spec.folder.rollouts / f"step-{step:06}.jsonl"
    try:
        if content:
            file.write_bytes(bytes(content))
    except (OSError, RaytrainError) as error:
        worker.report(Notice(f"Warning: can't write {file} ({first_line(error)})."))


def _rows(group: ScoredGroup, advantages: list[float]) -> Iterator[dict[str, Any]]:
    task = group.task
    scores = group.scores
    details = (scores.values if len(scores.values) > 1 else {}) | scores.extras
    for sample, episode in enumerate(group.episodes):
        reply = episode.reply
        dialogue = reply.dialogue
        row: dict[str, Any]
        if dialogue:
            row = {"prompt": dialogue.prompt, "completion": dialogue.messages, "tools": dialogue.tools}
            row |= {"tool_failures": dialogue.failures, "broken_by": dialogue.broken_by}
        elif isinstance(task.prompt, str):
            row = {"system": task.system, "prompt": task.prompt, "completion": reply.after(task.prompt)}
        else:
            row = {"prompt": task.prompt, "completion": [reply.as_turn], "tools": task.tools}
        row["chat_template_kwargs"] = task.template_arguments
        yield {
            "place": task.place,
            **{name: value for name, value in row.items() if value is not None},
            "finish": reply.finish,
            "reward": scores.totals[sample],
            **{f"reward_{name}": values[sample] for name, values in details.items()},
            "advantage": advantages[sample],
        }


def _as_line(row: dict[str, Any]) -> bytes:
    """An image that a message holds is left out."""
    text = json.dumps(
        finite(row), ensure_ascii=False, default=lambda value: None if isinstance(value, bytes) else str(value)
    )
    return (text + "\n").encode(errors="replace")
