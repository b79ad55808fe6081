"""Picks the samples that a report shows. The files may be missing, cut short or edited, so a bad row is passed over."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict, ValidationError

from raytrain_app.reporting.online.chats import StoredMessage
from raytrain_app.run.ownership import ROLLOUT
from raytrain_app.storage.location import Location

_MOST_FILES = 6
_MOST_BYTES = 8 << 20  # read from each file
_MOST_CAUSES = 3
_REWARD_COLUMN = "reward_"


class KeptSample(BaseModel):
    """A row of a file in `rollouts`."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    prompt: str | list[StoredMessage]
    completion: str | list[StoredMessage]
    system: str | None = None
    group: int | None = None
    place: str | None = None
    finish: str | None = None
    reward: float | None = None
    tool_failures: int | None = None  # None unless it is an episode
    broken_by: str | None = None

    @property
    def turns(self) -> int:
        return 1 if isinstance(self.completion, str) else sum(each.role == "assistant" for each in self.completion)

    @property
    def reward_columns(self) -> dict[str, float]:
        """Each reward's own value, and the numbers that the rewards logged."""
        columns = {name: value for name, value in (self.model_extra or {}).items() if name.startswith(_REWARD_COLUMN)}
        numbers = {name: value for name, value in columns.items() if type(value) in (int, float) and abs(value) < 1e300}
        return {name.removeprefix(_REWARD_COLUMN): value for name, value in numbers.items()}


@dataclass(frozen=True)
class StepSamples:
    step: int
    count: int  # of the samples that were read
    best: KeptSample
    worst: KeptSample | None  # None if no sample scored below the best
    breakages: list[tuple[str, int]]  # the commonest causes of broken episodes, each with its count


def rollout_files(names: Iterable[str]) -> dict[int, str]:
    """Returns the names in `rollouts` that training writes, by step, in order."""
    matches = filter(None, map(ROLLOUT.fullmatch, names))
    return dict(sorted((int(match[1]), match[0]) for match in matches))


def steps_to_show(steps: Iterable[int], last_step: int) -> list[int]:
    """Returns a few of the steps, evenly spread from the first to the last. A killed run may have left later ones."""
    steps = [step for step in steps if step <= last_step]
    if len(steps) <= _MOST_FILES:
        return steps
    return [steps[round(number * (len(steps) - 1) / (_MOST_FILES - 1))] for number in range(_MOST_FILES)]


def read_samples(rollouts: Location, last_step: int) -> list[StepSamples]:
    files: dict[int, str] = {}
    with suppress(OSError):
        files = rollout_files(name for name, info in rollouts.listing().items() if info.is_file and info.size)
    by_step = {step: _read_rows(rollouts / files[step]) for step in steps_to_show(files, last_step)}
    return [_picked(step, samples) for step, samples in by_step.items() if samples]


def _read_rows(file: Location) -> list[KeptSample]:
    try:
        content = file.read_with(lambda opened: opened.read(min(opened.size(), _MOST_BYTES)))
    except OSError:
        return []
    samples = []
    for line in content.decode("utf-8-sig", errors="replace").split("\n"):
        with suppress(ValidationError):
            samples.append(KeptSample.model_validate_json(line))
    return samples


def _picked(step: int, samples: list[KeptSample]) -> StepSamples:
    """Among equals, picks a best and a worst sample of the same prompt, since those are what the model learns from."""
    causes = Counter(sample.broken_by for sample in samples if sample.broken_by).most_common(_MOST_CAUSES)
    rewards = {sample.reward for sample in samples if sample.reward is not None}
    top = max(rewards, default=None)
    bottom = min(rewards, default=None)
    highest = [sample for sample in samples if sample.reward == top]
    if top == bottom:
        return StepSamples(step, len(samples), highest[0], None, causes)
    lowest = {sample.group: sample for sample in reversed(samples) if sample.reward == bottom}
    best = next((sample for sample in highest if sample.group in lowest), highest[0])
    worst = lowest.get(best.group) or next(iter(lowest.values()))
    return StepSamples(step, len(samples), best, worst, causes)
