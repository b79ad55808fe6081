"""Downloads one split of a Hugging Face hub data set, pinned to a commit."""

import hashlib
import json
from contextlib import suppress
from functools import partial
from pathlib import Path

from raytrain_app.data.readers.file import DataFile, SourceRequest
from raytrain_app.data.readers.finding.folders import choose_split
from raytrain_app.data.readers.formats import format_by_name
from raytrain_app.errors import JobError, RaytrainError, RunError, first_line
from raytrain_app.storage.hub_retries import retrying
from raytrain_app.storage.location import Location, node_cache

_READER_SETTINGS = ("field", "column_names", "names", "skiprows", "columns", "filters")


def hub_files(request: SourceRequest) -> tuple[list[DataFile], str]:
    """Returns the files and the commit. A commit that this node has downloaded before needs no hub."""
    revision = request.source.revision
    if revision:
        cached = _cached_files(request, revision)
        if cached:
            return cached, revision
    files, commit = _fetch_from_hub(request)
    with suppress(OSError):  # without a manifest, the hub is asked again
        manifest = [(file.name, str(file.path), file.path.stat().st_size) for file in files]
        _manifest_path(request, commit).write_bytes(json.dumps(manifest).encode())
    return files, commit


def _manifest_path(request: SourceRequest, commit: str) -> Location:
    """Returns where the list of a split's files is cached. Without that list, only the hub knows the files."""
    source = request.source
    identity = json.dumps([request.key, source.path, commit, source.config, source.split])
    digest = hashlib.sha256(identity.encode()).hexdigest()
    return Location.of(node_cache() / "hub" / f"{digest[:32]}.json")


def _cached_files(request: SourceRequest, commit: str) -> list[DataFile] | None:
    """Returns the files in the manifest, or None if it is unusable or a file has gone or changed size."""
    with suppress(OSError, ValueError, TypeError):
        manifest = json.loads(_manifest_path(request, commit).read_bytes())
        if all(Path(path).stat().st_size == size for _, path, size in manifest):
            return [DataFile(request, name, Path(path)) for name, path, _ in manifest]
    return None


def _fetch_from_hub(request: SourceRequest) -> tuple[list[DataFile], str]:
    from huggingface_hub import HfApi, errors

    key = request.key
    name = request.source.path
    revision = request.source.revision
    try:
        commit = retrying(name, lambda: HfApi().dataset_info(name, revision=revision, timeout=30)).sha
    except RunError:
        raise
    except errors.RevisionNotFoundError:
        raise JobError(f"{key}.revision: {name} has no revision {revision}; use a branch, tag or commit.") from None
    except Exception as error:  # the client's HTTP library has errors of its own
        raise JobError(
            f"{key}: {name} is not a file or folder, and the hub does not serve it ({first_line(error)}); "
            "check the name and the network, and set HF_TOKEN if it is private or gated."
        ) from None
    try:
        return _download(request, str(commit)), str(commit)
    except RaytrainError:
        raise
    except Exception as error:  # `datasets` raises anything from ValueError to RuntimeError
        cause = first_line(error)
        if "config" in cause.lower():
            choices = " ".join(str(error).partition("Example of usage")[0].split()).rstrip(".")
            raise JobError(f"{key}.config: {name}: {choices}; choose as in {{path: {name}, config: ...}}.") from None
        raise JobError(
            f"{key}: can't load {name} ({cause}); if it is gated, accept its terms and set HF_TOKEN, "
            "or else download its files and give their folder."
        ) from None


def _download(request: SourceRequest, commit: str) -> list[DataFile]:
    import datasets
    from huggingface_hub import hf_hub_download

    name = request.source.path
    load_builder = partial(datasets.load_dataset_builder, name, request.source.config, revision=commit)
    builder = retrying(name, load_builder)
    splits = {str(split): urls for split, urls in builder.config.data_files.items()}
    split = choose_split(request, splits)
    repo_files = [url.removeprefix(f"hf://datasets/{name}@{commit}/") for url in splits[split]]
    are_readable = all("://" not in path and format_by_name(path) not in (None, "text") for path in repo_files)
    has_reader_settings = any(getattr(builder.config, setting, None) for setting in _READER_SETTINGS)
    if are_readable and not has_reader_settings:
        # Read the files directly: `datasets` would fetch every split, and turn the cells 007 and NA into 7 and null.
        download = partial(hf_hub_download, name, repo_type="dataset", revision=commit)
        files = []
        for file in repo_files:
            path = retrying(name, partial(download, file))
            files.append(DataFile(request, f"{name}/{file}", Path(path)))
        return files
    retrying(name, builder.download_and_prepare)
    paths = [file["filename"] for file in builder.as_dataset(split).cache_files]
    return [DataFile(request, f"{name}/{Path(path).name}", Path(path)) for path in paths]
