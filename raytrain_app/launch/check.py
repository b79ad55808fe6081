"""`raytrain check`, which runs a miniature job on the job's own workers, in a scratch folder of its storage.

Heavy libraries are imported late, so that a mistake in the job is reported at once.
"""

import os
import secrets
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from raytrain_app.config.loading import load_job
from raytrain_app.config.schema.job import Job
from raytrain_app.errors import RaytrainError, RunError
from raytrain_app.launch.connection import torchrun_rank
from raytrain_app.launch.ray.local.session import LocalRay
from raytrain_app.reporting.events import Event, Report
from raytrain_app.run.folder import RunFolder
from raytrain_app.storage.location import Location, cause_of
from raytrain_app.tools.check.results import Check, Checking
from raytrain_app.tools.check.transport import nccl_logging

if TYPE_CHECKING:
    from raytrain_app.launch.launchers import Launcher
    from raytrain_app.training.spec import RunSpec

_NO_MODEL = "(a small Llama)"
_WITHOUT_A_JOB = {"model": {"path": _NO_MODEL}, "data": {"train": "(made-up rows)"}}
_WORKERS_IF_UNKNOWN = 8


def job_to_check(arguments: Sequence[str]) -> Job:
    """Loads the job to check. The first argument is the job file, unless it is an override."""
    if arguments and ("=" not in arguments[0] or Path(arguments[0]).expanduser().is_file()):
        return load_job(arguments[0], arguments[1:])
    return load_job(_WITHOUT_A_JOB, arguments)


def check(job: Job, report: Report) -> list[Check]:
    """Runs the checks. Raises `JobError` if the job is wrong; any other failure becomes a failed check."""
    with nccl_logging(), LocalRay(job) as local_ray:  # in that order, so that Ray inherits the variables
        from raytrain_app.launch.launchers import launcher_for

        with launcher_for(job.parallel, local_ray) as launcher:
            return check_with(job, launcher, report)


def check_with(job: Job, launcher: "Launcher", report: Report) -> list[Check]:
    """Runs the checks on this launcher's workers."""
    from raytrain_app.tools.check.server import run_server_checks, spec_for_server
    from raytrain_app.tools.check.task import run_checks

    progress = Checking("", "workers", ())

    def track_progress(event: Event) -> None:
        nonlocal progress
        if isinstance(event, Checking):
            progress = event
        report(event)

    with ExitStack() as cleanup:
        spec = launcher.once(lambda: _prepare(job, cleanup))
        if isinstance(spec, Check):
            return [spec]
        with_server = launcher.once(lambda: spec_for_server(job, spec)) if job.sampling.server else None
        try:
            checks = launcher.run(run_checks, spec, track_progress)
            if with_server:
                progress = Checking("", "server", tuple(checks))
                checks += launcher.run(run_server_checks, with_server, report)
            return checks
        except RaytrainError as error:
            cause = str(error).rstrip(".")
            advice = "Mend that, and check again."
            if isinstance(error, RunError) and torchrun_rank() is None:
                cleanup.pop_all()
                advice = f"Ray's log is kept in {spec.folder.path.parent}, which you may delete afterwards."
            return [*progress.done, Check(progress.name, False, cause, advice)]


def _prepare(job: Job, cleanup: ExitStack) -> "RunSpec | Check":
    """Returns the miniature job's `RunSpec`, or the check that failed while preparing it."""
    from raytrain_app.model.verify.packing import why_not_packable
    from raytrain_app.prepare.plan import with_settings_from_first_rows
    from raytrain_app.prepare.run import prepare_run
    from raytrain_app.tools.check import miniature
    from raytrain_app.tools.check.hardware import STORAGE_ADVICE
    from raytrain_app.tools.check.numerics import VERSIONS_ADVICE

    # Training falls back to unpacked batches if a model can't be packed. A Llama can, so here that is a fault.
    obstacle = why_not_packable(miniature.default_config(), trust_remote_code=False)
    if obstacle:
        return Check("attention", False, f"a Llama can't be packed here: {obstacle}", VERSIONS_ADVICE)
    if job.objective_settings.head == "classes":  # its labels decide its loss
        job = with_settings_from_first_rows(job)
    config = miniature.default_config() if job.model.path == _NO_MODEL else miniature.narrow_config(job)
    scratch = Location.of(job.storage) / f".raytrain-check-{secrets.token_hex(4)}"
    workers = job.parallel.workers
    max_workers = max(workers) if isinstance(workers, list) else workers
    if max_workers == "auto":
        max_workers = int(os.environ.get("WORLD_SIZE", _WORKERS_IF_UNKNOWN))
    cleanup.callback(_delete, scratch)
    try:
        miniature_job = miniature.write_miniature(job, config, scratch, max_workers)
        spec = prepare_run(miniature_job, RunFolder.of(miniature_job), lambda _: None)
        cleanup.enter_context(spec.folder.claim(spec.job, spec.record))
    except OSError as error:
        return Check("storage", False, f"can't write to {scratch.parent} ({cause_of(error)})", STORAGE_ADVICE)
    except RunError as error:
        return Check("storage", False, str(error).rstrip("."), STORAGE_ADVICE)
    return spec


def _delete(scratch: Location) -> None:
    with suppress(OSError):  # storage that is broken has been reported already
        scratch.delete()
