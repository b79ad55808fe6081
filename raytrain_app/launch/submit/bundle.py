"""The bundle that `raytrain submit` sends: this package, the job, its local data and the user's modules.

raytrain writes the zip file itself, so no ignore file can leave anything out, and nothing else is included.

It is a zip file of our own, because Ray's folder upload obeys `.gitignore`, which leaves data behind, and uploads
everything else.
"""

import glob
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

from raytrain_app.config import yaml_text
from raytrain_app.config.loading import MAX_JOB_BYTES
from raytrain_app.config.schema.data import SourceSection, listed
from raytrain_app.config.schema.job import Job, reward_models, with_model_locations
from raytrain_app.data.formats.forms import Forms
from raytrain_app.data.readers import check_first_rows, open_sources
from raytrain_app.data.readers.finding import paths
from raytrain_app.data.readers.selection import split_and_selection
from raytrain_app.errors import JobError, counted
from raytrain_app.launch.portable_job import model_folders, portable_settings, sweep_file
from raytrain_app.launch.submit.images import add_image_folder, add_images_of_rows, is_image_folder
from raytrain_app.launch.submit.modules import users_modules
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.tools.sweep.progress import without_repeats
from raytrain_app.tools.sweep.trials import Sweep

JOB_FILE = "job.yaml"
SWEEP_FILE = "sweep.yaml"
MAX_ZIPPED_BYTES = 100 << 20  # Ray's limit on an upload
MAX_BYTES = 400 << 20  # more data would seldom zip to that limit, and trying would be slow

_PACKAGE = Path(__file__).parents[2]


@dataclass
class _SentData:
    """The data files in a bundle. A source that several trials of a sweep read is sent once."""

    files: dict[str, Path] = field(default_factory=dict)
    folders: dict[tuple[str, ...], str] = field(default_factory=dict)

    def folder_for(self, key: str, source: SourceSection) -> str:
        identity = (key, source.model_dump_json(exclude={"name", "repeat"}))
        return self.folders.setdefault(identity, f"data/{key}/{len(self.folders)}")


def write_bundle(job: Job, target: Path, report: Report) -> None:
    """Writes the zip file to `target`. The job inside it names its data by paths in the bundle."""
    sent = _SentData()
    job = _with_sent_data(job, sent, report)
    text = yaml_text.dump(portable_settings(job))
    _write({JOB_FILE: text.encode(), **users_modules(job, report)}, sent.files, target, report)


def write_sweep_bundle(sweep: Sweep, target: Path, report: Report) -> None:
    """Writes a zip file with all the trials of a sweep, in place of a job."""
    report = without_repeats(report)
    sent = _SentData()
    jobs = [_with_sent_data(job, sent, report) for job in sweep.jobs]
    text = sweep_file(sweep, jobs)
    if len(text.encode()) > MAX_JOB_BYTES:
        raise JobError(f"--sweep: the jobs of {counted(len(jobs), 'trial')} are over 1 MiB to send; give fewer values.")
    _write({SWEEP_FILE: text.encode(), **users_modules(jobs[0], report, jobs)}, sent.files, target, report)


def _with_sent_data(job: Job, sent: _SentData, report: Report) -> Job:
    """Adds the job's local data to `sent`, and returns the job with its paths on the cluster."""
    if "://" not in job.storage and not job.storage.startswith(("/", "~")):
        raise JobError(
            f"storage: {job.storage} would be inside the Ray job's working folder, which is deleted with the job; "
            "use object storage, or the absolute path of a folder that every node mounts."
        )
    for key, folder in model_folders(job).items():
        is_name_of_run = key in reward_models(job) and "/" not in folder and not Path(folder).exists()
        if not is_name_of_run and not folder.startswith(("~", "file://")):
            folder = str(Path(folder).absolute())
        job = with_model_locations(job, {key: folder})
        report(Notice(f"{key}: models are not sent, so every node needs {folder}."))
    for key in ("train", "eval"):
        sources = [_add_source(job, key, source, sent, report) for source in listed(getattr(job.data, key))]
        job = job.derived(data={key: sources or None})
    return job


def _write(contents: dict[str, bytes], files: dict[str, Path], target: Path, report: Report) -> None:
    size = _checked_size(files)
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as bundle:
        for path in sorted([*_PACKAGE.rglob("*.py"), *_PACKAGE.rglob("*.jinja")]):
            bundle.write(path, path.relative_to(_PACKAGE.parent))
        for name, path in files.items():
            bundle.write(path, name)
        for name, content in contents.items():
            bundle.writestr(name, content)
    zipped = target.stat().st_size
    if zipped >= MAX_ZIPPED_BYTES:
        raise _too_big(size)
    report(Notice(f"Sending raytrain, the job and {counted(len(files), 'data file')} ({zipped / 1e6:.1f} MB)."))


def _is_only_on_cluster(path: str) -> bool:
    """Tells whether an absolute path or glob matches nothing on this machine."""
    if not path.startswith("/") or Path(path).exists():
        return False
    return not glob.glob(path, recursive=True)  # noqa: PTH207


def _add_source(job: Job, key: str, source: SourceSection, sent: _SentData, report: Report) -> SourceSection:
    """Adds the source's files to `sent`, and returns the source with its path on the cluster."""
    if "://" in source.path or paths.is_on_hub(source):
        return source
    if _is_only_on_cluster(source.path):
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
    folder = sent.folder_for(key, source)
    files = sent.files
    if is_image_folder(data):
        return add_image_folder(f"data.{key}", source, forms, wanted, folder, files)
    files |= {f"{folder}/{number:06}-{path.name}": path for number, path in enumerate(data.paths)}
    _checked_size(files)  # before all the rows are read for their images
    in_bundle = {"path": f"{folder}/*", "split": selection.as_slice}
    return source.model_copy(update=in_bundle | add_images_of_rows(job, data, forms, files))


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
