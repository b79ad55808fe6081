"""The runs that start from another run, and so can neither resume nor export without it."""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from raytrain_app.config.schema.data import listed
from raytrain_app.config.schema.job import Job, model_locations
from raytrain_app.errors import JobError
from raytrain_app.run import record as job_record
from raytrain_app.run.ownership import PENDING
from raytrain_app.storage.location import Location

FOLDER = ".dependents"  # in a run, with a file for each run in another storage that has started from it
_DEPTH = 3  # of the deepest export in a run, exports/step-N/model
_THREADS = 16


def runs_needed_by(job: Job) -> list[Location]:
    """Returns the runs that the job's models are in."""
    runs = []
    for place in _locations(*model_locations(job).values()):
        with suppress(OSError):  # a model's parent folders need not be readable
            for _ in range(_DEPTH + 1):
                if (place / "result.json").exists() or (place / "checkpoints").exists():
                    if (place / job_record.FILE).exists():
                        runs.append(place)
                    break
                if _is_a_bucket(place):
                    break
                place = place.parent
    return runs


def _is_a_bucket(place: Location) -> bool:
    address = place.text.partition("?")[0].partition("://")[2]
    return not place.is_local and "/" not in address


def register(run: Location, needed: Location) -> None:
    """Tells a run in another storage that `run` needs it. Runs in the same storage are found by their jobs."""
    if needed.parent != run.parent:
        content = run.text.encode()
        file = needed / FOLDER / hashlib.sha256(content).hexdigest()[:16]
        with suppress(OSError):  # the other storage may be read-only to this user
            file.write_bytes(content)


def dependents_of(run: Location, parts: Sequence[Location]) -> list[Location]:
    """Returns the other runs whose jobs read any of those parts of the run."""

    def reads_a_part(job: Job) -> bool:
        data = [source.path for source in (*listed(job.data.train), *listed(job.data.eval))]
        places = _locations(*model_locations(job).values(), *data)
        return any(place.is_within(parts) or _stands_for_an_export(place, run, parts) for place in places)

    def depends(other: Location) -> bool:
        jobs = filter(None, map(_job_in, (other, other / PENDING)))
        return any(map(reads_a_part, jobs)) and not other.is_within([run])

    neighbours = []
    with suppress(OSError):  # the user may have access to this run alone
        neighbours = [run.parent / name for name, info in run.parent.listing().items() if not info.is_file]
    registrations = [run / FOLDER / name for name in (run / FOLDER).listing()]
    registered = [Location(file.read_bytes().decode(errors="replace")) for file in registrations]
    candidates = list(dict.fromkeys([*neighbours, *registered]))
    with ThreadPoolExecutor(_THREADS) as pool:
        answers = zip(candidates, pool.map(depends, candidates), strict=True)
        return [other for other, is_dependent in answers if is_dependent]


def _stands_for_an_export(place: Location, run: Location, parts: Sequence[Location]) -> bool:
    is_the_run = place.is_within([run]) and run.is_within([place])
    return is_the_run and not {run / "model", run / "adapter"}.isdisjoint(parts)


def _locations(*paths: str) -> Iterator[Location]:
    """Yields the folders and URIs among a stored job's paths, which are absolute. The others are on the Hub."""
    return (Location.of(path) for path in paths if path.startswith("/") or "://" in path)


def _job_in(run: Location) -> Job | None:
    file = run / job_record.FILE
    with suppress(OSError, JobError, job_record.Unreadable):
        content = job_record.read_content(file)
        if content is not None:
            job, _ = job_record.decoded(content, file)
            return job
    return None
