"""`raytrain runs`."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from raytrain_app.config.schema.job import Job
from raytrain_app.config.secrets import refuse_secrets
from raytrain_app.errors import JobError, printable
from raytrain_app.reporting.amounts import duration, figure, size
from raytrain_app.reporting.run_state import RunState
from raytrain_app.runs import attempts
from raytrain_app.storage.location import Location, storage_errors

_THREADS = 16
_SIGNS_OF_A_RUN = {attempts.FOLDER, "result.json", "metrics.jsonl", "checkpoints"}


def find_runs(place: str | None) -> tuple[Location | None, list[Location]]:
    """Returns the storage and its runs. If `place` is one run, by folder or by name, there is no storage."""
    refuse_secrets("STORAGE", place)
    default = Location.of(Job.model_fields["storage"].default)
    location = Location.of(place) if place else default
    with storage_errors(location):
        for candidate in (location, default / place) if place and location.is_local else (location,):
            if _is_a_run(candidate):
                return None, [candidate]
            if candidate.is_dir():
                break
        else:
            if place:
                raise JobError(f"{location}: there is no such folder; give a job's storage, or a run's folder.")
        names = [name for name, info in location.listing().items() if not info.is_file and not name.startswith(".")]
        with ThreadPoolExecutor(_THREADS) as pool:
            are_runs = pool.map(_is_a_run, (location / name for name in names))
        return location, [location / name for name, is_run in zip(names, are_runs, strict=True) if is_run]


def list_runs(place: str | None) -> list[RunState]:
    _, runs = find_runs(place)
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(read_state, runs))


def read_state(run: Location) -> RunState:
    with storage_errors(run):
        return RunState.read(run)


def _is_a_run(folder: Location) -> bool:
    try:
        names = folder.listing().keys()
    except (PermissionError, NotADirectoryError):  # such as lost+found, or a file
        return False
    return not names.isdisjoint({"job.yaml", ".job.yaml"}) and not names.isdisjoint(_SIGNS_OF_A_RUN)


def as_table(runs: Sequence[RunState]) -> str:
    rows = [("NAME", "STATE", "STEP", "LOSS", "TOKENS/S", "TIME LEFT", "SIZE", ""), *map(_cells, runs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _cells(run: RunState) -> tuple[str, ...]:
    return (
        printable(run.name).replace("\n", "\\n"),
        run.state,
        f"{run.step:,}/{run.steps:,}" if run.steps else f"{run.step:,}",
        figure(run.loss) if run.step else "",
        f"{run.tokens_per_second:,.0f}" if run.tokens_per_second else "",
        duration(run.seconds_left) if run.seconds_left else "",
        size(run.size_bytes),
        printable((run.reason or "").partition("\n")[0])[:100] if run.state == "failed" else "",
    )
