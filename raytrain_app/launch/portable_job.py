"""Helpers that adapt a job to run on other machines."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raytrain_app.config import yaml_text
from raytrain_app.config.schema.data import DataSection
from raytrain_app.config.schema.evaluation import EvalSection
from raytrain_app.config.schema.job import Job, model_locations, reward_models
from raytrain_app.config.schema.online import USERS_CODE_KEYS
from raytrain_app.data.chat.choice import names_a_file, read_template
from raytrain_app.tools.sweep.trials import Sweep


def portable_settings(job: Job) -> dict[str, Any]:
    """Returns the job's non-default settings, with a local chat template file inlined."""
    if job.data.chat_template and not template_file(job):
        job = job.derived(data={"chat_template": read_template(job.data.chat_template)})
    return {"name": job.name, **job.model_dump(exclude_defaults=True, exclude={"cluster"})}


def sweep_file(sweep: Sweep, jobs: Sequence[Job]) -> str:
    """Returns the text from which a cluster loads the sweep. `jobs` are its trials' jobs, as they run there."""
    return yaml_text.dump(sweep.as_stored([portable_settings(job) for job in jobs]))


def without_data(job: Job) -> Job:
    """Returns the job for `raytrain check`. Its data looks like a hub data set, so it is neither sent nor mounted.

    It names none of the user's rewards, metrics or tools either.
    """
    if job.objective_settings.uses_reference and job.objective_settings.other_model:
        job = job.derived(objective={"reference": None, "revision": None})
    job = job.derived(
        model={"init_from": None},
        data=DataSection(train="unused/rows"),
        eval=EvalSection(),
        sampling={"rewards": [], "keep": "all", "min_reward": None},
    )
    return job.derived(objective=dict.fromkeys(USERS_CODE_KEYS)) if job.online else job


def template_file(job: Job) -> str | None:
    """Returns `data.chat_template` if it names a file that is not on this machine."""
    given = job.data.chat_template
    if not given or not names_a_file(given):
        return None
    is_missing_here = "://" in given or (given.startswith("/") and not Path(given).exists())
    return given if is_missing_here else None


def model_folders(job: Job) -> dict[str, str]:
    """Returns the keys that name a model's folder, rather than a hub model or object storage."""

    def is_folder(key: str, path: str) -> bool:
        if key == "model.init_from" or key in reward_models(job):
            return True
        return path.startswith(("/", ".", "~")) or path.count("/") > 1 or Path(path).exists()

    return {key: path for key, path in model_locations(job).items() if not is_uri(path) and is_folder(key, path)}


def is_uri(location: str) -> bool:
    return "://" in location and not location.startswith("file://")
