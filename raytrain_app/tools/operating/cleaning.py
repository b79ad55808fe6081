"""`raytrain clean`: deletes the checkpoints, samples, cached tokens and audits' losses that no run needs.

Exports, metrics and the files of a running run are never deleted.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import pyarrow as pa

from raytrain_app.config.schema.job import Job, exported_folders
from raytrain_app.data.cache import files
from raytrain_app.errors import JobError, counted, first_line
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.reporting.online.samples import rollout_files, steps_to_show
from raytrain_app.run import leases, ownership
from raytrain_app.run.dependents import dependents_of
from raytrain_app.run.folder import RunFolder
from raytrain_app.storage.layout import AUDITS_FOLDER
from raytrain_app.storage.location import Location, storage_errors
from raytrain_app.storage.manifests import Manifest
from raytrain_app.tools.operating.listing import find_runs, read_state
from raytrain_app.training.checkpoints.catalog import UNFINISHED, Catalog, Checkpoint
from raytrain_app.training.metrics.history import History

_CACHE_FILE = re.compile(r"[0-9a-f]{32}\.arrow")
_AUDIT = re.compile(r"[0-9a-f]{32}")
_FINGERPRINT = re.compile(rb'"fingerprint": "(\d+ examples, tokens [0-9a-f]+)"')
_SUMMARY_BYTES = 4 << 20  # a cache file's summary is within this many bytes of its end

FileStats = dict[str, tuple[int, int | None]]  # each file's size and time of last change


@dataclass(frozen=True)
class Leftover:
    """Describes a checkpoint, a run's samples, a token cache file or an audit's losses that can be deleted."""

    location: Location
    size: int
    why: str  # what it is, for the user to confirm
    delete: Callable[[], None]
    storage: Location
    why_to_keep: Callable[[], str | None]  # returns a reason if it has become needed since it was found


def find_leftovers(place: str, report: Report) -> list[Leftover]:
    """Returns what can be deleted in a storage, or in one run. This deletes nothing."""
    storage, runs = find_runs(place)
    found: list[Leftover] = []
    for run in runs:
        with storage_errors(run):
            try:
                found += list(_unneeded_checkpoints(RunFolder(run), report))
                found += list(_unneeded_samples(RunFolder(run), report))
            except JobError as error:
                report(Notice(f"Leaving {run.name} as it is. {first_line(error)}."))
    if storage:
        with storage_errors(storage):
            found += _unneeded_tokens(storage)
            found += _kept_audits(storage)
    return found


def delete(leftovers: list[Leftover], report: Report) -> int:
    """Deletes the leftovers, and returns the number of bytes freed.

    Each leftover is checked again first, because a run may have started while the user read the list.
    """
    freed = 0
    for leftover in leftovers:
        with storage_errors(leftover.location):
            reason = leftover.why_to_keep()
            command = leases.holder_of(leftover.storage, leftover.location)
            if command and not reason:
                reason = f"a running {command} needs it"
            if reason:
                report(Notice(f"Leaving {leftover.location}, since {reason}."))
                continue
            leftover.delete()
        freed += leftover.size
    for storage in {leftover.storage for leftover in leftovers}:
        with storage_errors(storage):
            leases.delete_ended(storage)
    return freed


def _unneeded_checkpoints(folder: RunFolder, report: Report) -> Iterator[Leftover]:
    """Yields the checkpoints that the run needs neither to resume nor to make its export again."""
    stored = folder.stored()
    if stored is None or folder.checkpoints.is_link():
        return
    job, record = stored
    if read_state(folder.path).state == "running":
        report(Notice(f"Leaving {folder.path.name} as it is, since it is running."))
        return
    why_to_keep = partial(_change_since, folder, _file_stats(folder))
    checkpoints = Catalog(folder.checkpoints, record.id).newest_first()
    intact = [checkpoint for checkpoint in checkpoints if not checkpoint.damage]
    exported_step = _exported_step(folder)
    is_exported = bool(intact) and exported_step is not None and _is_verified(folder, job, exported_step, report)
    best_step = _best_step(job, intact[0]) if intact else None
    # A run resumes from an older checkpoint if the latest is corrupt, so verify the latest before deleting any other.
    is_latest_verified = not is_exported and len(intact) > 1 and not intact[0].checksum_damage()
    for checkpoint in checkpoints:
        if checkpoint.damage == UNFINISHED:
            why = "a save that was never completed"
        elif checkpoint.damage or checkpoint.location.is_link():
            continue
        elif is_exported and (checkpoint.step != best_step or checkpoint.step == exported_step):
            why = "a checkpoint of a run that has finished and been exported"
        elif is_latest_verified and checkpoint is not intact[0] and checkpoint.step not in (best_step, exported_step):
            why = "a checkpoint that is neither the latest nor the best"
        else:
            continue
        size = sum(checkpoint.location.file_sizes().values())
        yield Leftover(checkpoint.location, size, why, checkpoint.delete, folder.path.parent, why_to_keep)


def _unneeded_samples(folder: RunFolder, report: Report) -> Iterator[Leftover]:
    """Yields a finished run's samples, except those that its report shows and any that have been edited since."""
    rollouts = folder.rollouts
    if not rollouts.is_dir() or rollouts.is_link() or read_state(folder.path).state != "finished":
        return
    result = folder.result()
    stats = _file_stats(folder)
    listing = {name: info for name, info in rollouts.listing().items() if info.is_file and info.size}
    names = rollout_files(listing)
    shown = steps_to_show(names, result.metrics.get("steps", 0) if result else 0)
    finished_at = folder.result_file.info().mtime_ns or 0
    unneeded = [name for step, name in names.items() if step not in shown and listing[name].mtime_ns <= finished_at]
    if not unneeded:
        return

    def why_to_keep() -> str | None:
        readers = dependents_of(folder.path, [rollouts])
        return f"the job of {readers[0]} reads it" if readers else _change_since(folder, stats)

    def delete_files() -> None:
        for name in unneeded:
            (rollouts / name).delete()

    reason = why_to_keep()
    if reason:
        report(Notice(f"Leaving {rollouts}, since {reason}."))
        return
    size = sum(listing[name].size for name in unneeded)
    why = f"the samples of {counted(len(unneeded), 'step')} of a finished run; those that its report shows are kept"
    yield Leftover(rollouts, size, why, delete_files, folder.path.parent, why_to_keep)


def _best_step(job: Job, latest: Checkpoint) -> int | None:
    """Returns the step with the best evaluation, or None if there is none.

    The metrics come from the latest checkpoint, as in a resumed run, because metrics.jsonl may have been edited.
    """
    try:
        steps = History.of(job, {}, latest.lines()).best_first()
    except (ValueError, TypeError, AttributeError):
        raise JobError(f"{latest.location}: its metrics are damaged") from None
    return steps[0] if steps else None


def _exported_step(folder: RunFolder) -> int | None:
    """Returns the step that the run exported, or None if the run has not finished."""
    result = folder.result()
    return result.metrics.get("exported_step", result.metrics.get("steps")) if result else None


def _is_verified(folder: RunFolder, job: Job, step: int, report: Report) -> bool:
    """Returns whether the run's export matches its checksums, and reports any damage.

    An export that has no checksums counts as verified if `exports/` has a verified export of the same step.
    """
    for name in exported_folders(job):
        export = folder.path / name
        damage = ownership.export_damage(export)
        remedy = f"move {name}/ elsewhere, and raytrain export makes it again"
        if export.is_dir() and not Manifest.of(export).has_hashes():
            copy = folder.path / "exports" / f"step-{step}" / name
            if not ownership.export_damage(copy):
                continue
            remedy = "raytrain export makes a copy that has them"
        if damage:
            report(Notice(f"Keeping step {step} of {folder.path.name}, since {damage}; {remedy}."))
            return False
    return True


def _file_stats(folder: RunFolder) -> FileStats:
    """Returns the size and modification time of the files that decide which checkpoints and samples are needed."""
    listing = folder.path.listing(recursive=True)
    prefixes = ("job.yaml", "result.json", "model/", "adapter/", "exports/", "rollouts/")
    return {
        name: (info.size, info.mtime_ns) for name, info in listing.items() if info.is_file and name.startswith(prefixes)
    }


def _change_since(folder: RunFolder, stats: FileStats) -> str | None:
    """Says how the run has changed since `stats` was taken, or returns None if it has not."""
    if read_state(folder.path).state == "running":
        return "its run is running again"
    return "its run has changed" if _file_stats(folder) != stats else None


def _needed_tokens(storage: Location) -> set[str] | None:
    """Returns the fingerprints of the tokens that unfinished runs train on, or None if that is not known."""
    needed: set[str] = set()
    _, runs = find_runs(str(storage))
    for run in runs:
        if (run / "result.json").exists():
            continue
        try:
            stored = RunFolder(run).stored()
        except JobError:
            return None
        if stored is None:
            return None
        _, record = stored
        needed.update(record.content.values())
    return needed


def _read_fingerprint(file: pa.NativeFile) -> str | None:
    """Returns the fingerprint in the summary at the end of a token cache file."""
    size = min(file.size(), _SUMMARY_BYTES)
    if not size:
        return None
    tail = file.read_at(size, file.size() - size)
    fingerprints = _FINGERPRINT.findall(tail)
    return fingerprints[-1].decode() if fingerprints else None


def _is_needed(file: Location, needed: set[str] | None) -> bool:
    """Returns whether an unfinished run may train on this token cache file. In any doubt, the file is needed."""
    if needed is None:
        return True
    if not needed:
        return False
    try:
        fingerprint = file.read_with(_read_fingerprint)
    except FileNotFoundError:  # `raytrain predict` deletes its own tokens when it ends
        return True
    return fingerprint is None or fingerprint in needed


def _unneeded_tokens(storage: Location) -> Iterator[Leftover]:
    """Yields the token cache files that no unfinished run trains on, and that no running command has leased."""
    needed = _needed_tokens(storage)

    @cache
    def needed_when_deleting() -> set[str] | None:
        return _needed_tokens(storage)

    def why_to_keep(file: Location) -> str | None:
        return "a run has begun to train on it" if _is_needed(file, needed_when_deleting()) else None

    cache_folder = storage / files.FOLDER
    for name, info in cache_folder.listing().items():
        file = cache_folder / name
        is_cache_file = info.is_file and _CACHE_FILE.fullmatch(name)
        if is_cache_file and not _is_needed(file, needed) and not leases.holder_of(storage, file):
            why = "tokens that no unfinished run trains on"
            yield Leftover(file, info.size, why, file.delete, storage, partial(why_to_keep, file))


def _kept_audits(storage: Location) -> Iterator[Leftover]:
    for name in (storage / AUDITS_FOLDER).listing():
        folder = storage / AUDITS_FOLDER / name
        if _AUDIT.fullmatch(name) and not folder.is_link() and not leases.holder_of(storage, folder):
            size = sum(folder.file_sizes().values())
            yield Leftover(folder, size, "the losses that an audit has kept", folder.delete, storage, lambda: None)
