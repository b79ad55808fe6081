"""Reads a run's metrics and results from its folder, finished or not, whichever release wrote them."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from raytrain_app.config.schema.job import Job
from raytrain_app.reporting.best_score import BestScore, best_score
from raytrain_app.reporting.online.samples import StepSamples, read_samples
from raytrain_app.reporting.run_state import RunState
from raytrain_app.run.folder import Record, RunFolder
from raytrain_app.run.status import State
from raytrain_app.storage.location import Location, storage_errors

SAMPLES = 200  # of the generated replies, in the report
SHARES = ("compute", "communication", "data", "checkpoint")
STAGES = ("sampling", "rewards", "training")  # of an online step

Line = dict[str, Any]  # one line of a JSONL file
DataSummary = dict[str, int | list[str]]  # the counts of the training or the eval rows, and their `notes`


def read_lines(file: Location, skip: int = 0, most: int | None = None) -> list[Line]:
    """Reads a JSONL file, up to the first line that is damaged or still being written."""
    if not file.exists():
        return []
    lines: list[Line] = []
    for text in file.read_bytes().splitlines()[skip:][:most]:
        try:
            lines.append(dict(json.loads(text)))
        except (ValueError, TypeError):
            if text.strip():
                break
    return lines


def speed(lines: list[Line]) -> dict[str, float]:
    """Returns a run's throughput, MFU, time shares and peak memory, each over the steps that measured it."""
    seconds = sum(line["seconds"] for line in lines)
    figures = {"tokens_per_second": sum(line["tokens"] for line in lines) / seconds} if seconds else {}
    measured = [line for line in lines if line.get("mfu") is not None]
    if measured:
        measured_seconds = sum(line["seconds"] for line in measured)
        figures["mfu"] = sum(line["mfu"] * line["seconds"] for line in measured) / measured_seconds
    timed = [line for line in lines if "checkpoint_share" in line]
    if timed:
        wall_times = [line["seconds"] / max(1e-6, 1 - line["checkpoint_share"]) for line in timed]
        for key in (f"{name}_share" for name in SHARES):
            figures[key] = sum(line[key] * wall for line, wall in zip(timed, wall_times, strict=True)) / sum(wall_times)
    figures |= _stage_shares([line for line in lines if "sampling_seconds" in line])
    if lines:
        figures["peak_memory_bytes"] = max(line["peak_memory_bytes"] for line in lines)
    return figures


def _stage_shares(lines: list[Line]) -> dict[str, float]:
    """Divides the time of online steps among `STAGES`. Training is all that follows the rewards."""
    seconds = sum(line["seconds"] for line in lines)
    if not seconds:
        return {}
    sampling = sum(line["sampling_seconds"] for line in lines) / seconds
    rewards = sum(line["rewards_seconds"] for line in lines) / seconds
    return {"sampling_share": sampling, "rewards_share": rewards, "training_share": max(0, 1 - sampling - rewards)}


@dataclass(frozen=True)
class StoredRun:
    """What a run's folder records, for the report."""

    folder: str
    job: Job
    record: Record
    lines: list[Line]
    starts: list[Line]
    generations: list[Line]  # the first few
    result: dict[str, Any] | None
    state: State = "finished"
    reason: str | None = None  # why it stopped or failed
    samples: list[StepSamples] = field(default_factory=list)  # of a few of an online run's steps

    @classmethod
    def read(cls, folder: RunFolder, job: Job, record: Record, result: dict[str, Any] | None = None) -> "StoredRun":
        with storage_errors(folder.path):
            if not result:
                finished = folder.result()
                result = finished.metrics if finished else None
            lines = read_lines(folder.metrics)
            starts = read_lines(folder.starts)
            state: State = "finished"
            reason = None
            if not result:
                current = RunState.read(folder.path)
                state, reason = current.state, current.reason
            generations = read_lines(folder.generations, most=SAMPLES)
            samples = read_samples(folder.rollouts, len(lines)) if job.online else []
        place = str(folder.path) if folder.path.is_local else str(folder.path).partition("?")[0]
        return cls(place, job, record, lines, starts, generations, result, state, reason, samples)

    @cached_property
    def best(self) -> BestScore | None:
        return best_score(self.job, self.record, self.lines)

    @property
    def data(self) -> dict[str, Line]:
        """The summaries of the `train` and `eval` rows. A run of an earlier release has none."""
        return next((start["data"] for start in reversed(self.starts) if "data" in start), {})

    @property
    def initial_replies(self) -> list[Line]:
        """The replies to the first prompts of `generations` from before training, each as its `text` and outcome."""
        start = next((start for start in reversed(self.starts) if "initial_replies" in start), {})
        outcomes = dict(enumerate(start.get("initial_outcomes", ())))
        return [{"text": text, **outcomes.get(at, {})} for at, text in enumerate(start.get("initial_replies", ()))]

    @property
    def confusions(self) -> Line:
        """A classifier's `commonest` mistakes, and the `step` at which it made them."""
        return next((start["confusions"] for start in reversed(self.starts) if "confusions" in start), {})

    @property
    def initial(self) -> Line:
        """The evaluation before training."""
        result = self.result or {}
        named = {key.removeprefix("initial_"): value for key, value in result.items() if key.startswith("initial_")}
        return named or initial_evaluation(self.starts)

    @property
    def exported_step(self) -> int | None:
        """The step whose weights were exported, or None until the run has finished."""
        return self.result.get("exported_step", len(self.lines)) if self.result else None

    @property
    def evaluation(self) -> Line:
        """The evaluation of the exported weights, or an unfinished run's latest one. It includes its `step`."""
        if self.result:
            return self.result | {"step": self.exported_step}
        name = f"eval_{self.job.objective_settings.main_metric}"
        return next((line for line in reversed(self.lines) if name in line), {})


def initial_evaluation(starts: list[Line]) -> Line:
    return next((start["initial"] for start in reversed(starts) if start.get("initial")), {})
