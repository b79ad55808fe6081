"""Uploads an export, with its model card, to the Hugging Face Hub."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from raytrain_app.job.errors import JobError, RaytrainError, RunError, first_line
from raytrain_app.job.hub_retries import retrying
from raytrain_app.job.location import Location, node_cache, storage_errors
from raytrain_app.job.schema import ExportSection
from raytrain_app.job.secrets import without_secrets
from raytrain_app.reporting.events import Notice, Report


def check_access(export: ExportSection) -> None:
    """Raises `JobError` unless the export can be uploaded. Only creating the repository proves that it may be."""
    from huggingface_hub import HfApi, errors, get_token

    if export.hub is None:
        return
    if not get_token():
        raise JobError(
            "export.hub: there is no Hub token; set HF_TOKEN to one with write access, or run hf auth login."
        )
    api, name = HfApi(), export.hub
    try:
        retrying(name, lambda: api.create_repo(name, private=export.private, exist_ok=True))
        with suppress(errors.RepositoryNotFoundError):  # a mirror may lack this request
            retrying(name, lambda: api.auth_check(name, write=True))
        is_public = retrying(name, lambda: api.model_info(name)).private is False
    except RaytrainError:
        raise
    except Exception as error:  # the client's HTTP library has errors of its own
        raise JobError(
            f"export.hub: can't write to {name} ({without_secrets(first_line(error))}); "
            "check the owner's name, and that HF_TOKEN has write access there."
        ) from None
    if is_public and export.private:
        raise JobError(f"export.hub: {name} is public; choose another name, or set export.private: false to publish.")


def upload(export: ExportSection, folders: list[Location], report: Report) -> None:
    """Uploads the first folder to the top of the repository, and an adapter that follows it to `adapter/`."""
    from huggingface_hub import HfApi

    name = export.hub
    for folder in folders if name else ():
        assert name
        report(Notice(f"Uploading {folder.name} to {name} on the Hub"))
        options: dict[str, Any] = {"repo_id": name, "path_in_repo": None if folder is folders[0] else folder.name}
        # An earlier upload's weights would be loaded in place of these.
        options["delete_patterns"] = ["model*.safetensors", "model.safetensors.index.json", "adapter_*"]
        with _on_disk(folder) as path:
            try:
                retrying(name, lambda: HfApi().upload_folder(folder_path=path, **options))  # noqa: B023
            except Exception as error:
                raise RunError(
                    f"export.hub: the upload to {name} failed ({without_secrets(first_line(error))}). The export is "
                    f"safe in {folder}; run the same command to upload it again."
                ) from None


@contextmanager
def _on_disk(folder: Location) -> Iterator[Path]:
    if folder.is_local:
        yield Path(folder)
        return
    node_cache().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=node_cache()) as scratch:
        with storage_errors(folder):
            for name in folder.file_sizes():
                (folder / name).download(Path(scratch, name))
        yield Path(scratch)
