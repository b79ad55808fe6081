"""`--fresh`: a new run takes the place of an old one, which stays whole until the new one has a checkpoint.

Until then, the new run keeps its job and its metrics in a hidden folder. Its checkpoints lie beside the old run's,
under other names.

The new run's small files wait in `.fresh/`, and its checkpoints lie beside the old ones. Object storage can't rename a
folder; this way nothing large is moved, and a kill needs no rollback.
"""

from collections.abc import Callable

from raytrain_app.config.schema.job import Job
from raytrain_app.errors import JobError
from raytrain_app.run import attempts, ownership, status
from raytrain_app.run import record as job_record
from raytrain_app.run.dependents import dependents_of
from raytrain_app.run.leases import holder_of
from raytrain_app.run.ownership import PENDING
from raytrain_app.storage.location import Location

_COMMITTED = "committed"  # is written before anything of the old run is deleted
_COMMAND = "command"  # holds the token of the command that began the pending run
_MOST_NAMED = 5


def refuse_if_needed(run: Location, parts: list[Location], harm: str, remedy: str) -> None:
    """Raises `JobError` if another run, or a running command, needs any of those parts of the run."""
    others = dependents_of(run, parts)
    if others:
        named = ", ".join(map(str, others[:_MOST_NAMED]))
        if len(others) > _MOST_NAMED:
            named += ", ..."
        raise JobError(
            f"{harm}, which other runs need to resume or export: {named}. {remedy}, or first delete those runs."
        )
    command = holder_of(run.parent, *parts)
    if command:
        raise JobError(f"{harm}, which a running {command} needs. {remedy}, or wait for that command.")


def refuse_to_replace(run: Location) -> None:
    parts = [run / name for name in (*ownership.OUTPUTS, "exports")]
    refuse_if_needed(run, parts, f"name: --fresh would delete the run in {run}", f"Use name={run.name}-2")


def refuse_if_being_replaced(run: Location) -> None:
    """Raises `JobError` if a running `--fresh` is replacing the run.

    Call it after saying that the run is needed, so that one of the two commands sees the other.
    """
    if (run / PENDING / job_record.FILE).exists() and holder_of(run.parent, run / PENDING):
        raise JobError(f"{run}: a running raytrain train --fresh is replacing this run; wait for it, or stop it.")


def begin_pending(run: Location, token: str, job_file: bytes) -> None:
    (run / PENDING / _COMMAND).write_bytes(token.encode())
    for name in (job_record.SPARE_FILE, job_record.FILE):
        (run / PENDING / name).write_bytes(job_file)


def replace_old_run(run: Location, job: Job) -> None:
    """Moves the pending run up into the run's folder. If this is cut short, calling it again completes it."""
    pending = run / PENDING
    token = (pending / _COMMAND).read_bytes().decode()
    (pending / _COMMITTED).write_bytes(b"")
    ownership.delete_file(run / "result.json")  # first, so that the new run never looks finished
    if (pending / job_record.SPARE_FILE).exists():
        (pending / job_record.SPARE_FILE).move(run / job_record.FILE)  # which works on a full disk too
    ownership.delete_exports(run)
    _delete_checkpoints(run, lambda other: other != token)
    for match in filter(None, map(status.FILE.fullmatch, (run / attempts.FOLDER).listing())):
        if match["token"] != token:
            (run / attempts.FOLDER / match[0]).delete()
    _delete_logs(run, job)
    (run / job_record.SPARE_FILE).write_bytes((run / job_record.FILE).read_bytes())
    for name in pending.file_sizes().keys() - {job_record.FILE, _COMMAND, _COMMITTED}:
        (pending / name).move(run / name)
    _delete_pending(run)


def settle(run: Location) -> None:
    """Completes a replacement that was cut short if it had begun to delete, and otherwise keeps the old run."""
    pending = run / PENDING
    if not (pending / job_record.FILE).exists():
        pending.delete()
    elif (pending / _COMMITTED).exists():
        job, _ = job_record.decoded((pending / job_record.FILE).read_bytes(), pending)
        replace_old_run(run, job)
    else:
        pending_token = (pending / _COMMAND).read_bytes().decode()
        _delete_checkpoints(run, lambda token: token == pending_token)
        _delete_pending(run)


def _delete_pending(run: Location) -> None:
    (run / PENDING / job_record.FILE).delete()  # first, since it is what makes a run pending
    (run / PENDING).delete()


def _delete_checkpoints(run: Location, is_of_command: Callable[[str], bool]) -> None:
    for match in filter(None, map(ownership.CHECKPOINT.fullmatch, (run / "checkpoints").listing())):
        _, token, _ = attempts.age(match[2])
        if is_of_command(token):
            ownership.delete_checkpoint(run / "checkpoints" / match[0])


def _delete_logs(run: Location, job: Job) -> None:
    """Deletes the old run's metrics and reports. The new run's trackers have replaced their own files already."""
    for name in ownership.FILES:
        if name != ownership.OFFLINE_STEP or "wandb" not in job.report.trackers:
            ownership.delete_file(run / name)
    ownership.delete_from(run / "profiles")
    ownership.delete_from(run / "rollouts")
    if "tensorboard" not in job.report.trackers:
        ownership.delete_from(run / "tensorboard")
