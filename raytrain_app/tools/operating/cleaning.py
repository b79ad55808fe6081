"""`raytrain clean`: finds what no run needs any more. Exports, metrics and live runs are never among it."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from raytrain_app.config.schema.job import Job, exported_folders
from raytrain_app.data.cache.files import FOLDER as TOKENS
from raytrain_app.errors import JobError, first_line
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.runs import leases, ownership
from raytrain_app.runs.folder import RunFolder
from raytrain_app.storage.location import Location, storage_errors
from raytrain_app.storage.manifests import Manifest
from raytrain_app.tools.operating.listing import find_runs, read_state
from raytrain_app.training.checkpoints.catalog import UNFINISHED, Catalog, Checkpoint
from raytrain_app.training.metrics.history import History

_CACHE_FILE = re.compile(r"[0-9a-f]{32}\.arrow")
_FINGERPRINT = re.compile(rb'"fingerprint": "(\d+ examples, tokens [0-9a-f]+)"')
_SUMMARY_BYTES = 4 << 20  # a cache file's summary lies this near its end

Stamps = dict[str, tuple[int, int | None]]  # each file's size and time of last change


@dataclass(frozen=True)
class Leftover:
    location: Location
    size: int
    why: str
    delete: Callable[[], None]
    storage: Location
    why_to_keep: Callable[[], str | None]  # tells what has changed since it was found


def find_leftovers(place: str, report: Report) -> list[Leftover]:
    storage, runs = find_runs(place)
    found: list[Leftover] = []
    for run in runs:
        with storage_errors(run):
            try:
                found += list(_unneeded_checkpoints(RunFolder(run), report))
            except JobError as error:
                report(Notice(f"Leaving {run.name} as it is. {first_line(error)}."))
    if storage:
        with storage_errors(storage):
            found += _unneeded_tokens(storage)
    return found


def delete(leftovers: list[Leftover], report: Report) -> int:
    """Deletes the leftovers that are still not needed, since the user may have taken long. Returns the bytes freed."""
    freed = 0
    for leftover in leftovers:
        with storage_errors(leftover.location):
            reason = leftover.why_to_keep()
            command = leases.holder_of(leftover.storage, leftover.location)
            if reason or command:
                report(Notice(f"Leaving {leftover.location}, since {reason or f'a running {command} needs it'}."))
                continue
            leftover.delete()
        freed += leftover.size
    for storage in {leftover.storage for leftover in leftovers}:
        with storage_errors(storage):
            leases.delete_ended(storage)
    return freed


def _unneeded_checkpoints(folder: RunFolder, report: Report) -> Iterator[Leftover]:
    stored = folder.stored()
    if stored is None or folder.checkpoints.is_link():
        return
    job, record = stored
    if read_state(folder.path).state == "running":
        report(Notice(f"Leaving {folder.path.name} as it is, since it is running."))
        return
    why_to_keep = partial(_change_since, folder, _stamps(folder))
    checkpoints = Catalog(folder.checkpoints, record.id).newest_first()
    intact = [each for each in checkpoints if not each.damage]
    exported_step = _exported_step(folder)
    is_exported = bool(intact) and exported_step is not None and _is_verified(folder, job, exported_step, report)
    best = _best_step(job, intact[0]) if intact else []
    # A run falls back on an older checkpoint if the latest is corrupt, so the latest is read before any other goes.
    is_latest_sound = not is_exported and len(intact) > 1 and not intact[0].checksum_damage()
    for checkpoint in checkpoints:
        if checkpoint.damage == UNFINISHED:
            why = "a save that was never completed"
        elif checkpoint.damage or checkpoint.location.is_link():
            continue
        elif is_exported and (checkpoint.step not in best or checkpoint.step == exported_step):
            why = "a checkpoint of a run that has finished and been exported"
        elif is_latest_sound and checkpoint is not intact[0] and checkpoint.step not in (*best, exported_step):
            why = "a checkpoint that is neither the latest nor the best"
        else:
            continue
        size = sum(checkpoint.location.file_sizes().values())
        yield Leftover(checkpoint.location, size, why, checkpoint.delete, folder.path.parent, why_to_keep)


def _best_step(job: Job, latest: Checkpoint) -> list[int]:
    """Reads the metrics from the latest checkpoint, as a resumed run does, since metrics.jsonl may have been edited."""
    try:
        return History.of(job, {}, latest.lines()).best_first()[:1]
    except (ValueError, TypeError, AttributeError):
        raise JobError(f"{latest.location}: its metrics are damaged") from None


def _exported_step(folder: RunFolder) -> int | None:
    result = folder.result()
    return result.metrics.get("exported_step", result.metrics.get("steps")) if result else None


def _is_verified(folder: RunFolder, job: Job, step: int, report: Report) -> bool:
    """Tells whether the run's export matches its checksums. If it has none, a later export of its step may."""
    for name in exported_folders(job):
        export, remedy = folder.path / name, f"move {name}/ elsewhere, and raytrain export makes it again"
        damage = ownership.export_damage(export)
        if export.is_dir() and not Manifest.of(export).has_hashes():
            copy_damage = ownership.export_damage(folder.path / "exports" / f"step-{step}" / name)
            damage, remedy = copy_damage and damage, "raytrain export makes a copy that has them"
        if damage:
            report(Notice(f"Keeping step {step} of {folder.path.name}, since {damage}; {remedy}."))
            return False
    return True


def _stamps(folder: RunFolder) -> Stamps:
    """Describes the files that a decision about the run's checkpoints rests on."""
    files = folder.path.listing(recursive=True).items()
    parts = ("job.yaml", "result.json", "model/", "adapter/", "exports/")
    return {name: (info.size, info.mtime_ns) for name, info in files if info.is_file and name.startswith(parts)}


def _change_since(folder: RunFolder, stamps: Stamps) -> str | None:
    if read_state(folder.path).state == "running":
        return "its run is running again"
    return "its run has changed" if _stamps(folder) != stamps else None


def _needed_tokens(storage: Location) -> set[str] | None:
    """Returns the fingerprints of the tokens that unfinished runs train on, or None if that is not known."""
    needed: set[str] = set()
    for run in find_runs(str(storage))[1]:
        if (run / "result.json").exists():
            continue
        try:
            stored = RunFolder(run).stored()
        except JobError:
            return None
        if stored is None:
            return None
        needed.update(stored[1].content.values())
    return needed


def _unneeded_tokens(storage: Location) -> Iterator[Leftover]:
    def fingerprint(file: Any) -> str | None:
        size = min(file.size(), _SUMMARY_BYTES)
        found = _FINGERPRINT.findall(file.read_at(size, file.size() - size)) if size else []
        return found[-1].decode() if found else None

    def is_needed(file: Location, needed: set[str] | None) -> bool:
        with suppress(FileNotFoundError):  # a `predict` deletes its own tokens as it ends
            return needed is None or (bool(needed) and file.read_with(fingerprint) in {None, *needed})
        return True

    def why_to_keep(file: Location) -> str | None:
        return "a run has begun to train on it" if is_needed(file, needed_later()) else None

    needed, needed_later = _needed_tokens(storage), cache(partial(_needed_tokens, storage))
    for name, info in (storage / TOKENS).listing().items():
        file = storage / TOKENS / name
        is_cached = info.is_file and _CACHE_FILE.fullmatch(name)
        if is_cached and not is_needed(file, needed) and not leases.holder_of(storage, file):
            why = "tokens that no unfinished run trains on"
            yield Leftover(file, info.size, why, file.delete, storage, partial(why_to_keep, file))
