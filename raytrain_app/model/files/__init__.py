"""A model's or adapter's files, wherever they lie: a folder, the hub or object storage."""

from pathlib import Path

from raytrain_app.job.errors import JobError
from raytrain_app.model.files.folder import ADAPTER, MODEL, MODEL_CONFIG, Files, Kind, local_files
from raytrain_app.model.files.hub import hub_files
from raytrain_app.model.files.remote import remote_files, remote_names, remote_path

__all__ = ["ADAPTER", "MODEL", "MODEL_CONFIG", "Files", "find_files", "inside", "names_in"]


def find_files(key: str, location: str, kind: Kind = MODEL, revision: str | None = None) -> Files:
    """Checks that the files can be had, without fetching the weights. `key` is for error messages."""
    if "://" in location:
        return remote_files(key, location, kind)
    path = Path(location).expanduser()
    if path.is_dir():
        return local_files(key, path.resolve(), kind)
    if path.exists() or location.startswith(("/", ".", "~")) or location.count("/") > 1:
        raise JobError(f"{key}: {path} is not a folder; give a model's folder, hub name or URI.")
    return hub_files(key, location, kind, revision)


def names_in(key: str, location: str) -> set[str]:
    if "://" in location:
        return remote_names(key, location)
    path = Path(location).expanduser()
    return {entry.name for entry in path.iterdir()} if path.is_dir() else set()


def inside(location: str, name: str) -> str:
    return remote_path(location, name) if "://" in location else str(Path(location, name))
