"""A model's or adapter's files, wherever they lie: a folder, the hub or object storage."""

from dataclasses import dataclass
from pathlib import Path

from raytrain_app.errors import JobError
from raytrain_app.model.load.files.folder import ADAPTER, MODEL, MODEL_CONFIG, FileKind, Files, folder_files
from raytrain_app.model.load.files.hub import hub_files

__all__ = ["ADAPTER", "MODEL", "MODEL_CONFIG", "Expected", "Files", "WrongModelError", "find_files"]


@dataclass(frozen=True)
class Expected:
    """The files that a run or an adapter was trained with."""

    fingerprint: str
    role: str  # completes "this is not ...", as in "the model that this run started from"
    location: str | None = None  # where they were then


class WrongModelError(JobError):
    """The files at a location are not the expected ones."""


def find_files(
    key: str, location: str, kind: FileKind = MODEL, revision: str | None = None, expected: Expected | None = None
) -> Files:
    """Opens a base, an adapter, a reference or a teacher, without fetching its weights. `key` is for error messages.

    Every command opens models here. Raises `WrongModelError` unless the files are the `expected` ones, or a copy.
    """
    files = _found(key, location, kind, revision)
    if expected is None or files.fingerprint == expected.fingerprint:
        return files
    is_in_place = expected.location is not None and f"{files.location}/".startswith(f"{expected.location}/")
    if not is_in_place and files.has_content(kind, expected.fingerprint):
        return files
    commit = expected.fingerprint.partition(f"{files.location}@")[2]
    if commit:
        cause = f"set model.revision to {commit}"
    elif is_in_place:
        cause = f"it has changed since. Restore it, or set {key} to a copy of it as it was"
    else:
        cause = f"set {key} to that model"
        if expected.location:
            cause += f", which was {expected.location}"
    raise WrongModelError(f"{key}: {files.location} is not {expected.role}; {cause}.")


def _found(key: str, location: str, kind: FileKind, revision: str | None) -> Files:
    if "://" in location:
        return folder_files(key, location, kind)
    path = Path(location).expanduser()
    if path.is_dir():
        return folder_files(key, str(path.resolve()), kind)
    if path.exists() or location.startswith(("/", ".", "~")) or location.count("/") > 1:
        raise JobError(f"{key}: {path} is not a folder; give a model's folder, hub name or URI.")
    return hub_files(key, location, kind, revision)
