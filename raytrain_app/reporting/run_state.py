"""A run's state and progress, read from its folder alone with a few requests."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from pyarrow import NativeFile
from pyarrow.fs import FileInfo

from raytrain_app.errors import JobError
from raytrain_app.reporting.online.learning import main_metric_of
from raytrain_app.run import attempts
from raytrain_app.run.folder import RunFolder
from raytrain_app.run.ownership import PENDING
from raytrain_app.run.status import KILLED, SECONDS_TO_BE_MISSED, CommandFiles, State, reason_for_stop
from raytrain_app.storage.location import Location

_TAIL_BYTES = 16 << 10
_LONGEST_START = 8 << 20  # bytes of a line of starts.jsonl, which may hold replies
_QUIET_SECONDS = 600  # for a run with no status, which an earlier release may be training


@dataclass(frozen=True)
class RunState:
    """One line of `raytrain runs`."""

    name: str
    state: State
    reason: str | None  # why it stopped or failed
    step: int
    steps: int | None
    main_metric: Literal["loss", "reward"]  # which of the two shows its progress
    loss: float | None
    reward: float | None
    tokens_per_second: float | None  # over the last steps
    seconds_left: float | None
    size_bytes: int
    folder: str

    @classmethod
    def read(cls, run: Location) -> "RunState":
        files = {name: info for name, info in run.listing(recursive=True).items() if info.is_file}
        inside = (name.removeprefix(f"{attempts.FOLDER}/") for name in files if name.startswith(attempts.FOLDER))
        commands = CommandFiles.oldest_first(run, inside)
        status = commands[-1].read_status() if commands else None
        is_running = status is not None and status.state == "running" and status.is_alive
        home = f"{PENDING}/" if is_running and f"{PENDING}/job.yaml" in files else ""
        lines = list(filter(_is_a_step, _last_lines(run, f"{home}metrics.jsonl", files)))
        last = lines[-1] if lines else {}
        step = last.get("step", 0)
        state: State
        if f"{home}result.json" in files:
            state = "finished"
            reason = None
        elif status is None:
            state, reason = _without_status(run, files)
        elif status.state == "running" and not status.is_alive:
            state = "failed"
            reason = KILLED
        else:
            state = status.state
            reason = status.reason
        if status:
            steps = status.steps
        elif state == "finished":
            steps = step
        else:
            steps = _planned_steps(run)
        seconds = sum(line["seconds"] for line in lines)
        seconds_left = None
        if steps and lines and state != "finished":
            seconds_left = (steps - step) * seconds / len(lines)
        return cls(
            name=run.name,
            state=state,
            reason=reason,
            step=step,
            steps=steps,
            main_metric=main_metric_of(last),
            loss=last.get("loss"),
            reward=last.get("reward"),
            tokens_per_second=sum(line.get("tokens", 0) for line in lines) / seconds if seconds else None,
            seconds_left=seconds_left,
            size_bytes=sum(info.size for info in files.values()),
            folder=str(run),
        )


def _is_a_step(line: Mapping[str, Any]) -> bool:
    """Tells whether a line of metrics.jsonl has the numbers that are shown. An edited line must not hide other runs."""
    scores = [line[name] for name in ("loss", "reward") if line.get(name) is not None]
    numbers: tuple[Any, ...] = (line.get("seconds"), line.get("tokens", 0), *scores)
    if type(line.get("step")) is not int:
        return False
    return all(type(each) in (int, float) and abs(each) < 1e300 for each in numbers)


def _without_status(run: Location, files: Mapping[str, FileInfo]) -> tuple[State, str | None]:
    """Infers the state of a run that an earlier release wrote, or that was copied without its hidden files."""
    if _has_just_been_claimed(files):
        return "running", None
    starts = _last_lines(run, "starts.jsonl", files, _LONGEST_START)
    ended = starts[-1].get("ended") if starts else None
    ended = str(ended) if ended else None
    reason = reason_for_stop(ended)
    if reason:
        return "stopped", reason
    latest = max(((info.mtime_ns or 0) / 1e9 for info in files.values()), default=0)
    if not ended and time.time() - latest < _QUIET_SECONDS and "starts.jsonl" in files:
        return "running", None
    return "failed", ended or KILLED


def _has_just_been_claimed(files: Mapping[str, FileInfo]) -> bool:
    """Tells whether the newest command is between claiming the run and writing its first status."""
    markers = {name.removeprefix(f"{attempts.FOLDER}/"): info for name, info in files.items()}
    newest = max(filter(attempts.NAME.fullmatch, markers), key=attempts.age, default=None)
    if newest is None:
        return False
    _, _, worker_group = attempts.age(newest)
    return worker_group == 0 and time.time() - (markers[newest].mtime_ns or 0) / 1e9 < SECONDS_TO_BE_MISSED


def _planned_steps(run: Location) -> int | None:
    with suppress(JobError):
        stored = RunFolder(run).stored()
        if stored:
            return stored[0].train.steps
    return None


def _last_lines(
    run: Location, name: str, files: Mapping[str, FileInfo], most: int = _TAIL_BYTES
) -> list[dict[str, Any]]:
    """Returns the whole lines at the end of a JSONL file."""

    def tail(file: NativeFile) -> bytes:
        size = min(file.size(), most)
        return file.read_at(size, file.size() - size) if size else b""

    if name not in files:
        return []
    lines = []
    with suppress(FileNotFoundError):
        for text in (run / name).read_with(tail).splitlines():
            with suppress(ValueError, TypeError):
                lines.append(dict(json.loads(text)))
    return lines
