"""`raytrain clean`: finds what no run needs any more. Exports, metrics and live runs are never among it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from raytrain_app.data.cache import FOLDER as TOKENS
from raytrain_app.job import ownership
from raytrain_app.job.errors import JobError, first_line
from raytrain_app.job.location import Location, storage_errors
from raytrain_app.job.run_folder import RunFolder
from raytrain_app.operating.listing import find_runs, read_state
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.reporting.stored_run import read_lines
from raytrain_app.training.checkpoints.catalog import UNFINISHED, Catalog
from raytrain_app.training.metrics.history import History

_CACHE_FILE = re.compile(r"[0-9a-f]{32}\.arrow")
_FINGERPRINT = re.compile(rb'"fingerprint": "(\d+ examples, tokens [0-9a-f]+)"')
_SUMMARY_BYTES = 4 << 20  # a cache file's summary lies this near its end


@dataclass(frozen=True)
class Leftover:
    location: Location
    size: int
    why: str
    delete: Callable[[], None]
    run: Location | None = None


def find_leftovers(place: str, report: Report) -> list[Leftover]:
    storage, runs = find_runs(place)
    found: list[Leftover] = []
    needed: set[str] | None = set()  # the fingerprints of the tokens that unfinished runs train on
    for run in runs:
        with storage_errors(run):
            try:
                tokens = _add_leftovers_of(RunFolder(run), found, report)
            except JobError as error:
                report(Notice(f"Leaving {run.name} as it is. {first_line(error)}."))
                tokens = None
        needed = None if needed is None or tokens is None else needed | tokens
    if storage and needed is not None:
        with storage_errors(storage):
            found += _unneeded_tokens(storage / TOKENS, needed)
    return found


def delete(leftovers: list[Leftover], report: Report) -> int:
    """Deletes the leftovers, unless their run has started again since they were found. Returns the bytes freed."""
    freed = 0
    for leftover in leftovers:
        if leftover.run and read_state(leftover.run).state == "running":
            report(Notice(f"Leaving {leftover.location}, since its run is running again."))
            continue
        with storage_errors(leftover.location):
            leftover.delete()
        freed += leftover.size
    return freed


def _add_leftovers_of(folder: RunFolder, found: list[Leftover], report: Report) -> set[str] | None:
    """Adds the run's needless checkpoints to `found`. Returns the tokens that it needs, or None if that is unknown."""
    stored, state = folder.stored(), read_state(folder.path).state
    if stored is None:
        return None
    job, record = stored
    if state == "running":
        report(Notice(f"Leaving {folder.path.name} as it is, since it is running."))
        return set(record.content.values())
    checkpoints = [] if folder.checkpoints.is_link() else Catalog(folder.checkpoints, record.id).newest_first()
    is_exported = folder.result() is not None and not folder.missing_exports(job)
    intact = [each for each in checkpoints if not each.damage]
    best = History.of(job, {}, read_lines(folder.metrics)).best_first()[:1]
    # A run falls back on an older checkpoint if the latest is corrupt, so the latest is read before any other goes.
    is_latest_sound = not is_exported and len(intact) > 1 and not intact[0].checksum_damage()
    for checkpoint in checkpoints:
        if checkpoint.damage == UNFINISHED:
            why = "a save that was never completed"
        elif checkpoint.damage or checkpoint.location.is_link():
            continue
        elif is_exported and (checkpoint.step not in best or checkpoint.step == _exported_step(folder)):
            why = "a checkpoint of a run that has finished and been exported"
        elif is_latest_sound and checkpoint is not intact[0] and checkpoint.step not in best:
            why = "a checkpoint that is neither the latest nor the best"
        else:
            continue
        size = sum(checkpoint.location.file_sizes().values())
        remove = partial(ownership.delete_checkpoint, checkpoint.location)
        found.append(Leftover(checkpoint.location, size, why, remove, folder.path))
    return set() if state == "finished" else set(record.content.values())


def _exported_step(folder: RunFolder) -> int | None:
    result = folder.result()
    return result.metrics.get("exported_step", result.metrics.get("steps")) if result else None


def _unneeded_tokens(folder: Location, needed: set[str]) -> Iterator[Leftover]:
    def fingerprint(file: Any) -> str | None:
        size = min(file.size(), _SUMMARY_BYTES)
        found = _FINGERPRINT.findall(file.read_at(size, file.size() - size)) if size else []
        return found[-1].decode() if found else None

    for name, info in folder.listing().items():
        file = folder / name
        if (
            info.is_file
            and _CACHE_FILE.fullmatch(name)
            and (not needed or file.read_with(fingerprint) not in {None, *needed})
        ):
            yield Leftover(file, info.size, "tokens that no unfinished run trains on", file.delete)
