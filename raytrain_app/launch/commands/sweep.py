"""A sweep from start to end. Its trials are driven from a process that is connected to Ray.

On a cluster that is the command's own process, and otherwise the child process of the local Ray.
"""

import pickle
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from raytrain_app.errors import JobError, RunError
from raytrain_app.launch.connection import has_cluster, torchrun_rank
from raytrain_app.launch.failures import IF_KILLED
from raytrain_app.launch.interrupts import StopRequest, on_interrupt
from raytrain_app.launch.pod import endings
from raytrain_app.launch.ray.local.session import Errand, Head, LocalRay, RayDied
from raytrain_app.reporting.events import Event, Notice, Report
from raytrain_app.reporting.progress import ProgressView
from raytrain_app.run.folder import RunFolder
from raytrain_app.storage.location import node_cache, storage_errors
from raytrain_app.storage.output_files import NotOursError, own_entries
from raytrain_app.tools.sweep.progress import TrialBegins
from raytrain_app.tools.sweep.results import SweepResult, read_result
from raytrain_app.tools.sweep.trials import Sweep

_DRIVER = "raytrain_app.launch.ray.sweep.driver"


def train_and_rank(sweep: Sweep, fresh: bool) -> SweepResult:
    """Trains each trial that has not ended, and writes the comparison page. Raises KeyboardInterrupt if interrupted."""
    if torchrun_rank() is not None:
        raise JobError("A sweep runs on Ray Tune, and not under torchrun; start it with raytrain sweep alone.")
    _check_page(sweep)
    log = node_cache() / "logs" / f"sweep-{secrets.token_hex(3)}.log"
    with ProgressView() as view:
        train = _on_cluster if has_cluster() else _on_local_ray
        errors = train(sweep, fresh, log, view.show)
        if errors is None:
            again = "Without --fresh, the same command" if fresh else "The same command"
            view.show(Notice(f"The sweep has stopped. {again} continues it."))
            raise KeyboardInterrupt
        if errors and all(error.is_final for error in errors.values()):
            endings.record(endings.Ending.INVALID)  # which counts only if the command then fails
        messages = {name: str(error) for name, error in errors.items()}
        return replace(read_result(sweep, messages), page=_write_page(sweep, view.show))


def _on_cluster(sweep: Sweep, fresh: bool, log: Path, report: Report) -> dict[str, RunError] | None:
    from raytrain_app.launch.ray.sweep.driver import SweepDriver

    stop = threading.Event()
    with _saving_once_begun(stop.set, report) as watching:
        return SweepDriver(sweep, fresh, log, watching, stop).run()


def _on_local_ray(sweep: Sweep, fresh: bool, log: Path, report: Report) -> dict[str, RunError] | None:
    errand = Errand(partial(_in_the_head, sweep, fresh, log), log)
    try:
        with LocalRay(sweep.jobs[0], modules=[_DRIVER]) as local_ray:
            returned = local_ray.send(errand, report, StopRequest(), _saving_once_begun)
    except RayDied:
        raise RunError(f"Ray ended without a word. The same command continues. {IF_KILLED} See {log}") from None
    return pickle.loads(returned) if returned else None


def _in_the_head(sweep: Sweep, fresh: bool, log: Path, head: Head) -> bytes:
    from raytrain_app.launch.ray.sweep.driver import SweepDriver

    return pickle.dumps(SweepDriver(sweep, fresh, log, head.report, head.stop, head).run())


@contextmanager
def _saving_once_begun(ask_to_stop: Callable[[], None], report: Report) -> Iterator[Report]:
    """Handles signals as `on_interrupt` does. Yields a wrapper of `report` that notices when a trial begins."""
    has_begun = False

    def watching(event: Event) -> None:
        nonlocal has_begun
        has_begun |= isinstance(event, TrialBegins)
        report(event)

    with on_interrupt(ask_to_stop, lambda: has_begun):
        yield watching


def _check_page(sweep: Sweep) -> None:
    try:
        with storage_errors(sweep.page):
            own_entries(sweep.page)
    except NotOursError:
        raise JobError(
            f"name: the sweep would replace {sweep.page}, which raytrain did not write, or which has changed since; "
            "move that file, or give the sweep another name."
        ) from None


def _write_page(sweep: Sweep, report: Report) -> str | None:
    """Returns where the comparison is. A failure to write it must not lose the table."""
    from raytrain_app.reporting.page.writing import write_report

    folders = [str(folder.path) for folder in map(RunFolder.of, sweep.jobs) if folder.stored()]
    try:
        return str(write_report(folders, str(sweep.page))) if folders else None
    except JobError as error:
        report(Notice(f"Warning: there is no comparison page. {error}"))
        return None
