"""Sets up what a command needs to run workers: the local Ray, the progress view, the launcher and a lease."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from raytrain_app.config.schema.job import Job
from raytrain_app.launch.interrupts import StopRequest
from raytrain_app.launch.ray.local.session import LocalRay
from raytrain_app.planning.host_memory import is_too_small_for_ray
from raytrain_app.reporting.events import Report
from raytrain_app.reporting.progress import ProgressView
from raytrain_app.run.leases import Lease
from raytrain_app.storage.location import Location

if TYPE_CHECKING:
    from raytrain_app.launch.launchers import Launcher
    from raytrain_app.launch.resource_errors import ResourceErrors


@dataclass(frozen=True)
class CommandContext:
    """The services that last for as long as a command runs."""

    storage: Location
    show: Report
    resource_errors: "ResourceErrors"
    launcher: "Launcher"
    lease: Lease  # keeps the files that the command uses from being deleted
    stop: StopRequest


@contextmanager
def command_context(
    name: str, job: Job, storage: Location, stop: StopRequest | None = None, trains: bool = True
) -> Iterator[CommandContext]:
    """Starts the services of the command `name`. Import the command's own module inside this context."""
    stop = stop or StopRequest()
    in_process = not trains or is_too_small_for_ray()
    with LocalRay(job, likely=not in_process or job.parallel.workers not in ("auto", 1)) as local_ray:
        # The local Ray's process loads its libraries while this process loads its own.
        from raytrain_app.launch.launchers import launcher_for
        from raytrain_app.launch.resource_errors import ResourceErrors

        with (
            ProgressView() as view,
            ResourceErrors() as resource_errors,
            launcher_for(job.parallel, local_ray, stop, trains, in_process) as launcher,
            Lease(storage, name) as lease,
        ):
            yield CommandContext(storage, view.show, resource_errors, launcher, lease, stop)


def token_cache(storage: Location) -> Location:
    """Returns the folder of all token files, which a command leases until it knows which files are its own."""
    from raytrain_app.data.cache.files import FOLDER

    return storage / FOLDER
