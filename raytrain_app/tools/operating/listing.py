"""`raytrain runs`: finds the runs in a storage, and shows their states as a table."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from raytrain_app.config.schema.job import Job
from raytrain_app.config.secrets import refuse_secrets
from raytrain_app.errors import JobError, printable
from raytrain_app.reporting.amounts import duration, metric_figure, size
from raytrain_app.reporting.best_score import BestScore, best_score, differing_keys, evaluated_lines, rankings
from raytrain_app.reporting.run_state import RunState
from raytrain_app.run import attempts, record
from raytrain_app.run.folder import RunFolder
from raytrain_app.storage.location import Location, storage_errors

_THREADS = 16
_JOB_FILES = {record.FILE, record.SPARE_FILE}
_RUN_OUTPUTS = {attempts.FOLDER, "result.json", "metrics.jsonl", "checkpoints"}


@dataclass(frozen=True)
class ListedRun(RunState):
    best: BestScore | None


def find_runs(place: str | None) -> tuple[Location | None, list[Location]]:
    """Returns the storage and its runs. If `place` is one run's folder or name, the storage is None."""
    refuse_secrets("STORAGE", place)
    default = Location.of(Job.model_fields["storage"].default)
    location = Location.of(place) if place else default
    with storage_errors(location):
        candidates = [location]
        if place and location.is_local:
            candidates.append(default / place)  # `place` may be the name of a run in the default storage
        for candidate in candidates:
            if _is_a_run(candidate):
                return None, [candidate]
            if candidate.is_dir():
                break
        else:
            if place:
                raise JobError(f"{location}: there is no such folder; give a job's storage, or a run's folder.")
        names = [name for name, info in location.listing().items() if not info.is_file and not name.startswith(".")]
        folders = [location / name for name in names]
        with ThreadPoolExecutor(_THREADS) as pool:
            are_runs = pool.map(_is_a_run, folders)
        return location, [folder for folder, is_run in zip(folders, are_runs, strict=True) if is_run]


def list_runs(place: str | None) -> list[ListedRun]:
    """Returns the state and the best eval score of each run in a storage, or of one run."""
    _, runs = find_runs(place)
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(_listed, runs))


def read_state(run: Location) -> RunState:
    with storage_errors(run):
        return RunState.read(run)


def _listed(run: Location) -> ListedRun:
    state = read_state(run)
    folder = RunFolder(run)
    folder.replaces_a_run = state.state == "running"  # under --fresh, the state is that of the new run
    best = None
    with suppress(JobError):  # one damaged run must not hide the others
        lines = evaluated_lines(folder)
        stored = folder.stored() if lines else None
        if stored:
            best = best_score(*stored, lines)
    return ListedRun(**vars(state), best=best)


def ranked(runs: Sequence[ListedRun]) -> list[list[ListedRun]]:
    """Groups the runs whose scores can be compared, each with its best run first. Runs with no score come last."""
    groups = [[runs[position] for position in group] for group in rankings([run.best for run in runs])]
    unscored = [run for run in runs if not run.best]
    return [*groups, unscored] if unscored else groups


def _is_a_run(folder: Location) -> bool:
    """Returns whether the folder has both a job file and something that a run writes."""
    try:
        names = folder.listing().keys()
    except (PermissionError, NotADirectoryError):  # such as lost+found, or a file
        return False
    has_job = any(name in names for name in _JOB_FILES)
    has_output = any(name in names for name in _RUN_OUTPUTS)
    return has_job and has_output


def as_records(runs: Sequence[ListedRun], by_score: bool = False) -> list[dict[str, object]]:
    """Returns what `--json` prints. Scores with the same `group` can be compared, and `rank` counts from 1 in each."""
    groups = ranked(runs)
    scores = {}
    for number, group in enumerate(groups, 1):
        keys = [run.best.sort_key for run in group if run.best]
        for run in group:
            if run.best:
                score = {name: getattr(run.best, name) for name in ("metric", "value", "step", "direction")}
                scores[run.folder] = score | {"group": number, "rank": keys.index(run.best.sort_key) + 1}
    ordered = [run for group in groups for run in group] if by_score else runs
    return [vars(run) | {"best": scores.get(run.folder)} for run in ordered]


def as_table(runs: Sequence[ListedRun], by_score: bool = False) -> str:
    """Formats the runs as a table. Sorted by score, each group of comparable runs follows a blank line."""
    if not by_score:
        return "\n".join(_aligned_lines(runs))
    groups = ranked(runs)
    header, *rows = _aligned_lines([run for group in groups for run in group])
    remaining = iter(rows)
    table = "\n\n".join("\n".join(islice(remaining, len(group))) for group in groups)
    parts = [f"{header}\n{table}".rstrip()]
    keys = differing_keys([run.best for run in runs if run.best])
    if keys:
        parts.append(f"Each group is ranked on its own, since the scores differ in {', '.join(keys)}.")
    return "\n\n".join(parts)


def _aligned_lines(runs: Sequence[ListedRun]) -> list[str]:
    """Returns the header, and a line for each run. An online run has a reward in place of a loss."""
    metrics: list[str] = sorted({run.main_metric for run in runs if run.step}) or ["loss"]
    last_values = [f"LAST {name.upper()}" for name in metrics]
    header = ("NAME", "STATE", "STEP", "BEST EVAL SCORE", *last_values, "TOKENS/S", "TIME LEFT", "SIZE", "")
    rows = [header, *(_cells(run, metrics) for run in runs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return lines


def _cells(run: ListedRun, metrics: Sequence[str]) -> tuple[str, ...]:
    score = metric_figure(run.main_metric, getattr(run, run.main_metric)) if run.step else ""
    best = f"{run.best.metric} {run.best.shown} (step {run.best.step:,})" if run.best else ""
    failure = ""
    if run.state == "failed" and run.reason:
        first_line = run.reason.partition("\n")[0]
        failure = printable(first_line)[:100]
    return (
        printable(run.name).replace("\n", "\\n"),
        run.state,
        f"{run.step:,}/{run.steps:,}" if run.steps else f"{run.step:,}",
        printable(best).replace("\n", "\\n"),
        *(score if name == run.main_metric else "" for name in metrics),
        f"{run.tokens_per_second:,.0f}" if run.tokens_per_second else "",
        duration(run.seconds_left) if run.seconds_left else "",
        size(run.size_bytes),
        failure,
    )
