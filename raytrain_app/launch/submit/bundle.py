"""The bundle that `raytrain submit` sends: this package, the job, and the local data that the job reads.

raytrain writes the zip file itself, so no ignore file can leave anything out, and nothing else is included.
"""

import glob
import os
import zipfile
from pathlib import Path

from raytrain_app.config import yaml_text
from raytrain_app.config.schema.data import SourceSection, listed
from raytrain_app.config.schema.job import Job
from raytrain_app.data.formats.forms import Forms
from raytrain_app.data.images import references
from raytrain_app.data.images.decoding import SUFFIXES
from raytrain_app.data.images.fetching import files_named
from raytrain_app.data.readers import Data, check_first_rows, open_sources
from raytrain_app.data.readers.finding import paths
from raytrain_app.data.readers.image_folders import FORMAT as IMAGE_FOLDER
from raytrain_app.data.readers.selection import split_and_selection
from raytrain_app.errors import JobError, counted
from raytrain_app.launch.portable_job import model_folders, portable_settings
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.storage.location import Location

JOB_FILE = "job.yaml"
MAX_ZIPPED_BYTES = 100 << 20  # Ray's limit on an upload
MAX_BYTES = 400 << 20  # more data would seldom zip to that limit, and trying would be slow

_PACKAGE = Path(__file__).parents[2]


def write_bundle(job: Job, target: Path, report: Report) -> None:
    if "://" not in job.storage and not job.storage.startswith(("/", "~")):
        raise JobError(
            f"storage: {job.storage} would be inside the Ray job's working folder, which is deleted with the job; "
            "use object storage, or the absolute path of a folder that every node mounts."
        )
    for key, folder in model_folders(job).items():
        folder = folder if folder.startswith(("~", "file://")) else str(Path(folder).absolute())
        section, _, name = key.partition(".")
        job = job.derived(**{section: {name: folder}})
        report(Notice(f"{key}: models are not sent, so every node needs {folder}."))
    files: dict[str, Path] = {}
    for key in ("train", "eval"):
        sources = [_add_source(job, key, source, files, report) for source in listed(getattr(job.data, key))]
        job = job.derived(data={key: sources or None})

    for name in (metric.partition(":")[0].partition(".")[0] for metric in job.eval.metrics if ":" in metric):
        files |= {str(path): path for path in (Path(f"{name}.py"), *Path(name).rglob("*.py")) if path.is_file()}

    size = _checked_size(files)
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as bundle:
        bundle.writestr(JOB_FILE, yaml_text.dump(portable_settings(job)))
        for path in sorted([*_PACKAGE.rglob("*.py"), *_PACKAGE.rglob("*.jinja")]):
            bundle.write(path, path.relative_to(_PACKAGE.parent))
        for name, path in files.items():
            bundle.write(path, name)
    if (zipped := target.stat().st_size) >= MAX_ZIPPED_BYTES:
        raise _too_big(size)
    report(Notice(f"Sending raytrain, the job and {counted(len(files), 'data file')} ({zipped / 1e6:.1f} MB)."))


def _add_source(job: Job, key: str, source: SourceSection, files: dict[str, Path], report: Report) -> SourceSection:
    """Adds the source's files to `files`, and returns the source with its path on the cluster."""
    if "://" in source.path or paths.is_on_hub(source):
        return source
    if source.path.startswith("/") and not Path(source.path).exists() and not glob.glob(source.path, recursive=True):  # noqa: PTH207
        report(Notice(f"data.{key}: {source.path} is not on this machine, so the cluster's head needs it."))
        return source
    forms = Forms(job.data, source)
    wanted = [*forms.wanted_columns(), *job.objective_settings.wanted_columns(job.data)]
    check_first_rows(f"data.{key}", source, wanted)
    data = open_sources(f"data.{key}", source, wanted)
    for note in data.notes:
        report(Notice(note))
    _, selection = split_and_selection(f"data.{key}", source)
    # Numbered, so that the glob takes just these files, in this order, whatever they are called.
    folder = f"data/{key}/{len(files)}"
    if data.formats == {IMAGE_FOLDER}:
        whole = open_sources(
            f"data.{key}", source.model_copy(update={"split": paths.split_name(source), "limit": None}), wanted
        )
        images = files_named(whole, [forms], references.CLASSIFIER_COLUMNS, is_strict=True)
        files |= {f"{folder}/{name}": Path(file) for name, file in images}
        return source.model_copy(update={"path": folder, "image_root": folder})
    files |= {f"{folder}/{number:06}-{path.name}": path for number, path in enumerate(data.paths)}
    _checked_size(files)  # before all the rows are read for their images
    sent = {"path": f"{folder}/*", "split": selection.as_slice}
    return source.model_copy(update=sent | _add_images(job, data, forms, files))


def _add_images(job: Job, data: Data, forms: Forms, files: dict[str, Path]) -> dict[str, str]:
    """Adds the local images that rows name by relative paths, and returns the key that finds them on the cluster."""
    usual = references.CLASSIFIER_COLUMNS if job.objective_settings.wanted_columns(job.data) else references.COLUMNS
    roots = set()
    is_strict = job.data.bad_rows != "skip"
    for path, file in files_named(data, [forms], usual, is_strict) if job.model.vision != "none" else ():
        if (
            file.is_local
            and not path.startswith(("/", "file://"))
            and Path(file).suffix.lower() in SUFFIXES
            and Path(file).is_file()
        ):
            root = str(Location.of(forms.data.image_root) if forms.data.image_root else data.folder)
            roots.add(root)
            files[_name_in_bundle(root, path)] = Path(file)
    if len(roots) > 1:
        raise JobError("data: a source's files are in several folders, each with images; list each folder as a source.")
    return {"image_root": f"images{roots.pop()}"} if roots else {}


def _name_in_bundle(root: str, path: str) -> str:
    """Returns where the cluster looks for an image. There, the data file is elsewhere, so paths start in `root`."""
    name = os.path.normpath(Path(root, path.strip().replace("\\", "/")))
    if not Path(name).is_relative_to(root):
        raise JobError(
            f"data.image_root: {path} leads out of {root}, so the cluster would not find it; "
            "give the folder that the paths lead into, such as pictures for ../pictures/cat.png."
        )
    return f"images{name}"


def _checked_size(files: dict[str, Path]) -> int:
    size = sum(path.stat().st_size for path in files.values())
    if size > MAX_BYTES:
        raise _too_big(size)
    return size


def _too_big(size: int) -> JobError:
    return JobError(
        f"data: {size / 1e6:,.0f} MB of local data is too much to send (400 MiB at most, and 100 MiB zipped); "
        "put it in object storage, or name a copy that the cluster's head has, as in data.train=file:///mnt/data."
    )
