"""Pins a job's models and data to what they are now, so that the same command stays the same run."""

from pathlib import Path

from raytrain_app.config.schema.data import listed
from raytrain_app.config.schema.job import Job, reward_models, with_model_locations
from raytrain_app.model.kinds.choice import has_a_tower
from raytrain_app.model.load.frozen import FrozenModel
from raytrain_app.model.load.source import ModelSource
from raytrain_app.run.folder import RunFolder
from raytrain_app.run.migrations.job_file import with_first_classes, with_first_defaults
from raytrain_app.run.record import Record
from raytrain_app.training.preflight import with_choices_of_workers


def with_stored_choices(job: Job, earlier: Job, record: Record) -> Job:
    """Keeps earlier revisions and precision, so that a command is the same run though the hub or hardware changed."""
    if job.model.revision is None and job.model.path == earlier.model.path:
        job = job.derived(model={"revision": earlier.model.revision})
    objective = job.objective_settings
    earlier_objective = earlier.objective_settings
    if objective.other_model and objective.other_model == earlier_objective.other_model:
        revision = objective.other_revision or earlier_objective.other_revision
        job = job.derived(objective={"revision": revision})
    if job.model.vision == "auto" and earlier.model.vision in ("auto", "none") and has_a_tower(job):
        job = job.derived(model={"vision": "none"})
    job = with_choices_of_workers(job, earlier)
    job = with_first_defaults(job, record.first_format, record.tokenisation)
    job = with_first_classes(job, earlier, record.tokenisation)
    for key in ("train", "eval"):
        sources = list(listed(getattr(job.data, key)))
        earlier_sources = listed(getattr(earlier.data, key))
        # Sources are matched by position, since a job may read one data set at several revisions.
        for position, (source, pinned) in enumerate(zip(sources, earlier_sources, strict=False)):
            if source.path == pinned.path and pinned.revision and not source.revision:
                sources[position] = source.model_copy(update={"revision": pinned.revision})
        if sources != listed(getattr(job.data, key)):
            job = job.derived(data={key: sources})
    return job


def pinned_model(job: Job, source: ModelSource) -> dict[str, str | None]:
    """Returns the keys of `model` that name its files, with absolute paths and the hub's commit."""
    model = job.model
    return {
        "path": _pinned_path(model.path),
        "revision": source.files.revision or model.revision,
        "init_from": model.init_from and _absolute(model.init_from),
    }


def pinned_frozen_model(frozen: FrozenModel) -> dict[str, str | None]:
    """Returns the keys of `objective` that name the frozen model's files, pinned as in `pinned_model`."""
    revision = frozen.source.files.revision or frozen.model.revision
    return {frozen.key.removeprefix("objective."): _pinned_path(frozen.model.path), "revision": revision}


def with_pinned_reward_models(job: Job) -> Job:
    """Names each reward model's run by its absolute path. One that is not found is reported when it is opened."""
    local = {key: RunFolder.search(run) for key, run in reward_models(job).items() if "://" not in run}
    return with_model_locations(job, {key: _absolute(str(found[0].path)) for key, found in local.items() if found})


def _pinned_path(path: str) -> str:
    return _absolute(path) if Path(path).expanduser().is_dir() else path


def _absolute(location: str) -> str:
    return location if "://" in location else str(Path(location).expanduser().resolve())
