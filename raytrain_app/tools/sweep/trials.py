"""A sweep: one job for each combination of some keys' values, checked as far as it can be without a model."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from pydantic import JsonValue

from raytrain_app.config.keys import fields_at, match_spelling, value_at
from raytrain_app.config.loading import JobSource, load_job
from raytrain_app.config.schema.job import Job
from raytrain_app.errors import JobError
from raytrain_app.storage.location import Location
from raytrain_app.tools.sweep.names import trial_name

Override = str | tuple[str, object]  # `key=value` as on the command line, or a key with a Python value

MOST_TRIALS = 1000
STORED_KEY = "trials"  # tells the file that `submit` and `manifest` send from a job file
_SAME_IN_ALL_TRIALS = ("name", "storage", "cluster")


@dataclass(frozen=True)
class Axis:
    """A key, with an override for each of the values to try."""

    key: str
    choices: Sequence[Override]


@dataclass(frozen=True)
class Trial:
    values: dict[str, JsonValue]  # of the swept keys
    job: Job


@dataclass(frozen=True)
class Sweep:
    name: str
    trials: list[Trial]
    stops_early: bool = False
    concurrent: int | None = None  # None for as many trials as the free GPUs have room for

    def __post_init__(self) -> None:
        if self.concurrent is not None and (type(self.concurrent) is not int or self.concurrent < 1):
            raise JobError(f"--concurrent: {self.concurrent!r} is not valid; use a whole number above 0.")
        for job in self.jobs:
            self._check(job)

    @property
    def jobs(self) -> list[Job]:
        return [trial.job for trial in self.trials]

    @property
    def storage(self) -> Location:
        return Location.of(self.trials[0].job.storage)

    @property
    def page(self) -> Location:
        return self.storage / f"{self.name}-sweep.html"

    def as_stored(self, jobs: Sequence[Mapping[str, object]]) -> dict[str, object]:
        """Returns the sweep as plain values, with `jobs` as the settings of its trials."""
        trials = [{"values": trial.values, "job": job} for trial, job in zip(self.trials, jobs, strict=True)]
        return {"name": self.name, "stops_early": self.stops_early, "concurrent": self.concurrent, STORED_KEY: trials}

    def _check(self, job: Job) -> None:
        if not (job.data.eval or job.data.eval_fraction):
            raise JobError(
                "data.eval: a sweep ranks its trials on eval data, and there is none; "
                "give a file, or set data.eval_fraction=0.05."
            )
        if job.export.hub:
            raise JobError(
                f"export.hub: each trial would replace the model in {job.export.hub}; set export.hub=null, and upload "
                "the best run afterwards with: raytrain train RUN/job.yaml export.hub=OWNER/NAME"
            )
        if job.sampling.server and (self.concurrent or 1) > 1:
            raise JobError("--concurrent: sampling.server holds the weights of one trial at a time; leave it out.")


def key_path(key: str) -> tuple[str, ...]:
    """Returns the parts of a dotted key, as the schema spells them."""
    path: tuple[str, ...] = ()
    for name in key.strip().split("."):
        path = (*path, match_spelling(name, fields_at(path)))
    return path


def axes_of(grid: Mapping[str, Iterable[object]]) -> list[Axis]:
    """Returns an axis for each key of a Python mapping."""
    axes = []
    for key, values in grid.items():
        if isinstance(values, str | bytes | Mapping | set) or not isinstance(values, Iterable):
            raise JobError(f"{key}: give the values to try as a list.")
        # NumPy's numbers, as `logspace` makes them, become Python's.
        plain = [value.item() if hasattr(value, "item") else value for value in values]
        axes.append(Axis(key, [(key, value) for value in plain]))
    return axes


def make_sweep(
    job: JobSource, settings: Sequence[Override | Axis], stops_early: bool = False, concurrent: int | None = None
) -> Sweep:
    """Returns a trial for each combination of the axes among `settings`, which apply in their order."""
    paths = _swept_paths(settings)
    name = ""
    trials = []
    for overrides in product(*(each.choices if isinstance(each, Axis) else [each] for each in settings)):
        loaded = load_job(job, overrides)  # type: ignore[arg-type]
        name = loaded.name
        dumped = loaded.model_dump(mode="json", exclude_unset=True)
        values = {".".join(path): value_at(dumped, path) for path in paths}
        trials.append(Trial(values, loaded.model_copy(update={"name": trial_name(name, values)})))
    _refuse_repeats(trials)
    return Sweep(name, trials, stops_early, concurrent)


def _swept_paths(settings: Sequence[Override | Axis]) -> list[tuple[str, ...]]:
    axes = [each for each in settings if isinstance(each, Axis)]
    if not axes:
        raise JobError("There is nothing to sweep; give a key a list of values, as in 'seed=[1, 2, 3]'.")
    given = Counter(key_path(_key_of(each)) for each in settings)
    paths = [key_path(axis.key) for axis in axes]
    for axis, path in zip(axes, paths, strict=True):
        if path[0] in _SAME_IN_ALL_TRIALS:
            raise JobError(f"{axis.key}: all the trials of a sweep share it; give one value.")
        if not axis.choices:
            raise JobError(f"{axis.key}: the list is empty; give the values to try.")
        if given[path] > 1:
            raise JobError(f"{axis.key}: given twice; put all of its values in one list.")
    count = math.prod(len(axis.choices) for axis in axes)
    if count > MOST_TRIALS:
        raise JobError(f"These values make {count:,} trials, and a sweep may have {MOST_TRIALS:,}; give fewer.")
    return paths


def _key_of(setting: Override | Axis) -> str:
    if isinstance(setting, Axis):
        return setting.key
    return setting.partition("=")[0] if isinstance(setting, str) else setting[0]


def _refuse_repeats(trials: Sequence[Trial]) -> None:
    for name, count in Counter(trial.job.name for trial in trials).items():
        if count > 1:
            raise JobError(
                f"{count} trials are the same, {name}; list each value once, and let no later argument replace it."
            )
