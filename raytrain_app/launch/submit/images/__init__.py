"""Adds the local images that a job's data names to the bundle of `raytrain submit`."""

import os
from pathlib import Path

from raytrain_app.config.schema.data import SourceSection
from raytrain_app.config.schema.job import Job
from raytrain_app.data.formats.forms import Forms
from raytrain_app.data.images import references
from raytrain_app.data.images.decoding import SUFFIXES
from raytrain_app.data.images.fetching import files_named
from raytrain_app.data.readers import Data, Wanted, open_sources
from raytrain_app.data.readers.finding import paths
from raytrain_app.data.readers.images.folders import FORMAT as IMAGE_FOLDER
from raytrain_app.errors import JobError
from raytrain_app.storage.location import Location


def is_image_folder(data: Data) -> bool:
    return data.formats == {IMAGE_FOLDER}


def add_image_folder(
    key: str, source: SourceSection, forms: Forms, wanted: Wanted, folder: str, files: dict[str, Path]
) -> SourceSection:
    """Adds all images of the source's split to `files`, inside `folder`. Returns the source for the cluster."""
    whole_split = source.model_copy(update={"split": paths.split_name(source), "limit": None})
    data = open_sources(key, whole_split, wanted)
    images = files_named(data, [forms], references.CLASSIFIER_COLUMNS, is_strict=True)
    files |= {f"{folder}/{name}": Path(file) for name, file in images}
    return source.model_copy(update={"path": folder, "image_root": folder})


def add_images_of_rows(job: Job, data: Data, forms: Forms, files: dict[str, Path]) -> dict[str, str]:
    """Adds the local images that rows name by relative paths, and returns the key that finds them on the cluster."""
    if job.model.vision == "none":
        return {}
    has_own_columns = job.objective_settings.wanted_columns(job.data)
    columns = references.CLASSIFIER_COLUMNS if has_own_columns else references.COLUMNS
    is_strict = job.data.bad_rows != "skip"
    roots = set()
    for path, file in files_named(data, [forms], columns, is_strict):
        if _is_sent(path, file):
            root = str(Location.of(forms.data.image_root) if forms.data.image_root else data.folder)
            roots.add(root)
            files[_name_in_bundle(root, path)] = Path(file)
    if len(roots) > 1:
        raise JobError("data: a source's files are in several folders, each with images; list each folder as a source.")
    return {"image_root": f"images{roots.pop()}"} if roots else {}


def _is_sent(path: str, file: Location) -> bool:
    """Tells whether `path` is a relative path to an image on this machine."""
    if not file.is_local or path.startswith(("/", "file://")):
        return False
    return Path(file).suffix.lower() in SUFFIXES and Path(file).is_file()


def _name_in_bundle(root: str, path: str) -> str:
    """Returns where the cluster looks for an image. There, the data file is elsewhere, so paths start in `root`."""
    name = os.path.normpath(Path(root, path.strip().replace("\\", "/")))
    if not Path(name).is_relative_to(root):
        raise JobError(
            f"data.image_root: {path} leads out of {root}, so the cluster would not find it; "
            "give the folder that the paths lead into, such as pictures for ../pictures/cat.png."
        )
    return f"images{name}"
