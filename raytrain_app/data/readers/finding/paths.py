"""Resolves a path, glob or URI to data files."""

import difflib
import os
import re
from contextlib import suppress
from pathlib import Path

from raytrain_app.config.schema.data import Sources, SourceSection, listed
from raytrain_app.config.working_folder import is_in_ray_job
from raytrain_app.data.readers.file import DataFile, SourceRequest
from raytrain_app.data.readers.finding import folders
from raytrain_app.data.readers.formats import format_by_name
from raytrain_app.errors import JobError
from raytrain_app.storage.location import Location

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_GLOB = re.compile(r"[*?\[]")


def is_on_hub(source: SourceSection) -> bool:
    """Tells whether the source names a hub data set: `owner/name` that does not look like a mistyped path."""
    path = Path(source.path)
    if not _HUB_NAME.fullmatch(source.path) or path.exists():
        return False
    like_a_file = format_by_name(path.name) or re.fullmatch(r"\.[A-Za-z]{2,6}", path.suffix) or path.parent.is_dir()
    return bool(source.config or source.revision) or not like_a_file


def located(path: str) -> Location:
    """Makes a path absolute. A symlink is kept, since its name tells the format and its target's name may not."""
    if "://" in path:
        return Location.of(path)
    local = Path(path).expanduser().absolute()
    if local.name in ("", ".."):
        return Location(os.path.realpath(local))
    return Location(str(local.parent.resolve() / local.name))


def split_name(source: SourceSection) -> str | None:
    """Returns the source's split without any slice. As in `datasets`, `train[:10%]` of a file slices its rows."""
    name, bracket, _ = (source.split or "").partition("[")
    if bracket and name.strip() == "train" and not is_on_hub(source) and not located(source.path).is_dir():
        return None
    return name.strip() or None


def files_named_by(key: str, sources: Sources | None) -> list[Location]:
    """Returns the sources' files without fetching them. A source that can't be read has none."""
    found = []
    for source in listed(sources):
        if not is_on_hub(source):
            with suppress(JobError, OSError):  # the error is reported when the source is read
                whole = source.model_copy(update={"split": split_name(source)})
                found += locations_at(SourceRequest(key, whole, ()), located(source.path))
    return found


def files_at(request: SourceRequest, location: Location) -> list[DataFile]:
    """Returns the data files at a location, copied to this node if they are in object storage."""
    files = locations_at(request, location)
    return [DataFile(request, _display_name(file), file.on_this_node(), folder=file.parent) for file in files]


def locations_at(request: SourceRequest, location: Location) -> list[Location]:
    """Returns the files that a path, a folder or a glob stands for. Raises if there are none."""
    if is_web_address(location):
        raise JobError(
            f"{request.key}: {_display_name(location)} is a web address; download the file, "
            "or give a hub data set as owner/name."
        )
    if location.is_dir():
        request.refuse_options(("config", "revision"), "which is a folder")
        return [location / name for name in folders.in_folder(request, location)]
    if location.exists():
        request.refuse_options(("config", "split", "revision"), "which is one file")
        if location.is_local and not Path(location).is_file():
            raise JobError(f"{request.key}: {location} is a pipe or device; save the data to a file.")
        return [location]
    if _GLOB.search(_display_name(location)):
        request.refuse_options(("config", "split", "revision"), "which is a glob")
        found = _expand_glob(request, location)
        if found:
            return found
    advice = _advice_for_missing(location)
    raise JobError(f"{request.key}: can't read {_display_name(location)} (No such file or folder); {advice}")


def is_web_address(location: Location) -> bool:
    return location.text.startswith(("http://", "https://"))


def _has_glob_in_path(location: Location) -> bool:
    """Tells whether the path has wildcards. The scheme, bucket and query of a URI do not count."""
    path = _display_name(location).split("://")[-1].partition("/")[2]
    return bool(_GLOB.search(path))


def _display_name(location: Location) -> str:
    return location.text if location.is_local else location.text.partition("?")[0]


def _expand_glob(request: SourceRequest, location: Location) -> list[Location]:
    pattern: list[str] = []
    # The name of an existing folder is literal, even if it holds glob characters.
    while _has_glob_in_path(location) and not location.is_dir():
        pattern.insert(0, location.name)
        location = location.parent
    if not pattern:
        return []
    return [location / name for name in folders.matching(request, location, pattern)]


def _advice_for_missing(missing: Location) -> str:
    """Suggests the closest existing name for the first missing part of the path."""
    if is_in_ray_job(missing):
        cause = "ray job submit leaves behind what .gitignore or .rayignore lists"
        return f"{cause}; check the path, or use raytrain submit."
    with suppress(OSError):
        below = ""
        while missing.is_local and not missing.parent.exists():
            below = f"/{missing.name}{below}"
            missing = missing.parent
        names = {name.lower(): name for name in missing.parent.listing()}
        close = difflib.get_close_matches(missing.name.lower(), names, n=1)
        if close:
            return f"did you mean {_display_name(missing.parent / names[close[0]])}{below}?"
    return "check the path. A relative one starts at the working folder, and a hub data set is owner/name."
