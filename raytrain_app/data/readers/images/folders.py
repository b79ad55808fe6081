"""Reads a folder of images as rows of `image` and `label`. The label is the name of the outermost subfolder."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence

from raytrain_app.data.images.decoding import SUFFIXES
from raytrain_app.data.readers.file import DataFile, SourceRequest
from raytrain_app.data.readers.finding import folders
from raytrain_app.data.readers.formats import format_by_name
from raytrain_app.data.rows import Row
from raytrain_app.errors import JobError
from raytrain_app.storage.location import Location, node_cache

FORMAT = "images"
_SPLIT = re.compile(r"train(ing)?|val(id(ation)?)?|dev|eval|test(ing)?", re.IGNORECASE)


def image_folder(request: SourceRequest, folder: Location) -> DataFile | None:
    """Returns a file that lists the folder's images, or None if the folder's rows are in data files."""
    declared = request.source.format
    if declared not in ("auto", FORMAT):
        return None
    names = folders.visible_files(folder) if folder.is_dir() else []
    images = [name for name in names if name.lower().endswith(SUFFIXES)]
    if declared == "auto" and (not images or _has_data_files(request, names)):
        return None
    if not images:
        raise JobError(f"{request.key}: {request.source.path} is not a folder with images; check the path.")
    request.refuse_options(("config", "revision"), "which is a folder")
    folders.note_skipped(request, names, images)
    prefix = _split_folder(request, images)
    in_split = [name for name in images if name.startswith(prefix)]
    lines = [json.dumps([name, name.removeprefix(prefix)]) + "\n" for name in in_split]
    listing = "".join(lines).encode()
    file = Location.of(node_cache() / "listings" / hashlib.sha256(listing).hexdigest()[:32])
    if not file.exists():
        file.write_bytes(listing)
    return DataFile(request, folder.text.partition("?")[0], file.on_this_node(), FORMAT, folder)


def _has_data_files(request: SourceRequest, names: Sequence[str]) -> bool:
    formats = set(map(format_by_name, names)) - {None}
    if request.count_matching_columns(["image"]):
        formats.discard("text")  # the job reads images, so text files beside them are only notes
    return bool(formats)


def read_listing(file: DataFile) -> Iterator[Row]:
    """Yields a row for each image in a listing that `image_folder` wrote."""
    with file.path.open("rb") as lines:
        for line in lines:
            name, in_split = json.loads(line)
            label = {"label": in_split.partition("/")[0]} if "/" in in_split else {}
            file.progress = lines.tell() / file.initial_stat.st_size
            yield Row(f"{file.name}/{name}", {"image": name, **label}, len(name))


def _split_folder(request: SourceRequest, images: Sequence[str]) -> str:
    """Returns the subfolder of the source's split, with its slash, or nothing if the subfolders are the classes."""
    subfolders = sorted({name.partition("/")[0] for name in images})
    if request.source.split is None and not all(map(_SPLIT.fullmatch, subfolders)):
        return ""
    return folders.choose_split(request, subfolders) + "/"
