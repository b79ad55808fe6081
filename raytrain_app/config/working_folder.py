"""Detects paths inside a Ray job's copy of the working folder, which Ray deletes when the job ends."""

from pathlib import Path

from raytrain_app.config.schema.job import Job, exported_folders
from raytrain_app.errors import JobError
from raytrain_app.storage.location import Location


def is_in_ray_job(location: Location) -> bool:
    return location.is_local and "/runtime_resources/working_dir_files/" in location.text


def refuse_what_ends_with_the_job(job: Job) -> None:
    gone = "is inside the Ray job's working folder, which is deleted with the job"
    if is_in_ray_job(Location.of(job.storage)):
        raise JobError(f"storage: {job.storage} {gone}; use object storage, or a folder that every node mounts.")
    base = Location.of(job.model.path)
    if "model" not in exported_folders(job) and is_in_ray_job(base) and Path(base).is_dir():
        raise JobError(
            f"model.path: {job.model.path} {gone}, and the adapter would be left without its base; "
            "move the model, or set export.merge: true."
        )
