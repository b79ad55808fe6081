"""The part of a Ray job's `runtime_env` that installs raytrain's dependencies on nodes that have only Ray."""

from importlib import metadata
from typing import Any

from packaging.requirements import Requirement

from raytrain_app.backends import backend_for
from raytrain_app.config.schema.job import Job, reward_lists
from raytrain_app.config.schema.rewards import reward_entries
from raytrain_app.errors import JobError
from raytrain_app.rewards.text_metrics import needs_libraries

_SECONDS_TO_INSTALL = 1800  # torch's CUDA wheels are several GB


def _extras_of(job: Job) -> list[str]:
    extras = ["", "images", *job.report.trackers]  # only the data tells whether there are images, and Pillow is small
    rewards = [entry.function for each in reward_lists(job).values() for entry in reward_entries(each)]
    if job.eval.metrics or needs_libraries(rewards):
        extras.append("metrics")
    return [*extras, *backend_for(job.parallel.device).EXTRAS]


def installing_dependencies(*jobs: Job) -> dict[str, Any]:
    """Asks for raytrain's version ranges, with the extras that the jobs use. pip keeps installed versions that fit."""
    extras = {extra for job in jobs for extra in _extras_of(job)}
    try:
        declared = map(Requirement, metadata.requires("raytrain") or ())
    except metadata.PackageNotFoundError:
        raise JobError("--install: raytrain's dependencies are unknown here; pip install raytrain itself.") from None
    wanted = []
    for requirement in declared:
        marker = requirement.marker
        requirement.marker = None
        if marker is None or any(marker.evaluate({"extra": extra}) for extra in extras):
            wanted.append(str(requirement))
    return {
        "pip": wanted,
        "config": {"setup_timeout_seconds": _SECONDS_TO_INSTALL},
        # A node installs when its first worker starts, and Ray Train would otherwise time out waiting for it.
        "env_vars": {"RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(_SECONDS_TO_INSTALL)},
    }
