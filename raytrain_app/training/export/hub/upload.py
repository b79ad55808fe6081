"""Uploads an export, with its model card, to the Hugging Face Hub."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from raytrain_app.config.schema.job import Job, model_locations
from raytrain_app.config.schema.outputs import ExportSection
from raytrain_app.config.secrets import without_secrets
from raytrain_app.errors import JobError, RaytrainError, RunError, counted, first_line
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.storage.hub_retries import retrying
from raytrain_app.storage.location import Location, node_cache
from raytrain_app.training.export.hub.contents import staged_files
from raytrain_app.training.export.hub.repository import CARDS, MANIFEST, Hashes, Repository, hashes_of, manifest_of

if TYPE_CHECKING:
    from huggingface_hub import HfApi

_TRIES = 3  # at committing, while others commit too
_BRANCH_HAS_MOVED = 412


def check_access(job: Job) -> None:
    """Raises `JobError` unless the export can be uploaded. Only creating the repository proves that it may be."""
    from huggingface_hub import HfApi, errors, get_token

    export = job.export
    name = export.hub
    if name is None:
        return
    refuse_an_input(job)
    if not get_token():
        raise JobError(
            "export.hub: there is no Hub token; set HF_TOKEN to one with write access, or run hf auth login."
        )
    api = HfApi()
    try:
        retrying(name, lambda: api.create_repo(name, private=export.private, exist_ok=True))
        with suppress(errors.RepositoryNotFoundError):  # a mirror may lack this request
            retrying(name, lambda: api.auth_check(name, write=True))
        repository = retrying(name, lambda: Repository.read(api, name))
    except RaytrainError:
        raise
    except Exception as error:  # the client's HTTP library has errors of its own
        raise JobError(
            f"export.hub: can't write to {name} ({without_secrets(first_line(error))}); "
            "check the owner's name, and that HF_TOKEN has write access there."
        ) from None
    _refuse_to_upload(export, repository, {})


def upload(export: ExportSection, folders: list[Location], report: Report) -> None:
    """Uploads the first folder to the top of the repository, and an adapter that follows it to `adapter/`."""
    if export.hub is None:
        return
    report(Notice(f"Uploading {' and '.join(folder.name for folder in folders)} to {export.hub} on the Hub"))
    node_cache().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=node_cache()) as scratch:
        files = staged_files(folders, Path(scratch))
        try:
            kept_cards = _commit_when_unchanged(export, files)
        except JobError:
            raise
        except Exception as error:
            raise RunError(
                f"export.hub: the upload to {export.hub} failed ({without_secrets(first_line(error))}). The export is "
                f"safe in {folders[0]}; run the same command to upload it again."
            ) from None
    for card in kept_cards:
        report(Notice(f"{card} in {export.hub} is not raytrain's, so it is kept in place of this run's model card."))


def _commit_when_unchanged(export: ExportSection, files: dict[str, Path]) -> list[str]:
    """Commits, and checks the repository anew if someone else has committed since the check."""
    from huggingface_hub import HfApi, errors

    api = HfApi()
    hashes = {path: hashes_of(file) for path, file in files.items()}

    def commit() -> list[str]:
        return retrying(str(export.hub), lambda: _commit(api, export, files, hashes))

    for _ in range(_TRIES - 1):
        try:
            return commit()
        except errors.HfHubHTTPError as error:
            if error.response.status_code != _BRANCH_HAS_MOVED:
                raise
    return commit()


def _commit(api: "HfApi", export: ExportSection, files: dict[str, Path], hashes: Hashes) -> list[str]:
    """Replaces the earlier upload in one commit, on top of the commit that was checked. Returns the cards it kept."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete

    assert export.hub
    repository = Repository.read(api, export.hub)
    _refuse_to_upload(export, repository, hashes)
    kept_cards = [path for path in repository.foreign(hashes) if path in CARDS and path in files]
    uploaded = {path: hashes[path] for path in files if path not in kept_cards}
    stale = sorted(repository.own - {*uploaded, MANIFEST})
    changed = [path for path in uploaded if repository.hashes.get(path) not in hashes[path]]
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationDelete(path, is_folder=False) for path in stale),
        *(CommitOperationAdd(path, files[path]) for path in changed),
        CommitOperationAdd(MANIFEST, manifest_of(uploaded)),
    ]
    api.create_commit(export.hub, operations, commit_message="Upload with raytrain", parent_commit=repository.commit)
    return kept_cards


def refuse_an_input(job: Job) -> None:
    """Raises `JobError` if `export.hub` is a model that the job reads."""
    name = job.export.hub
    if name is None:
        return
    for key, path in model_locations(job).items():
        repository = "/".join(path.removeprefix("hf://").partition("@")[0].split("/")[:2])
        if repository.lower() == name.lower() and not Path(path).exists():
            raise JobError(f"export.hub: {name} is this job's {key}, which would be replaced; choose another name.")


def _refuse_to_upload(export: ExportSection, repository: Repository, new: Hashes) -> None:
    name = export.hub
    if repository.is_public and export.private:
        raise JobError(f"export.hub: {name} is public; choose another name, or set export.private: false to publish.")
    found = repository.in_the_way(new)
    if found:
        shown = ", ".join(found[:5])
        if len(found) > 5:
            shown += ", ..."
        raise JobError(
            f"export.hub: {name} has {counted(len(found), 'model file')} that raytrain did not upload, or that changed "
            f"since ({shown}); choose another name, or rename or delete them there, and run the command again."
        )
