"""Error messages for running out of memory or disk space, with advice on what to change."""

import shutil
import tempfile
from contextlib import AbstractContextManager

from raytrain_app.backends.fsdp.sizing import advice_on_memory
from raytrain_app.errors import JobError, OutOfMemory, RunError
from raytrain_app.launch.failures import LESS_MEMORY, out_of_space
from raytrain_app.reporting.events import Event, MemoryEstimated, Report
from raytrain_app.training.spec import RunSpec

_MIN_FREE_BYTES = 16 << 20  # more than zero, since Ray's processes free a little space as they die


class ResourceErrors(AbstractContextManager["ResourceErrors"]):
    """Adds advice to these errors. The driver works it out on demand, since the failed worker no longer can."""

    _latest: tuple[RunSpec, MemoryEstimated] | None = None

    def watching(self, spec: RunSpec, report: Report) -> Report:
        """Returns a wrapper of `report` that remembers the latest estimate of memory, for the advice."""

        def watch(event: Event) -> None:
            if isinstance(event, MemoryEstimated):
                self._latest = spec, event
            report(event)

        return watch

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OutOfMemory):
            advice = advice_on_memory(*self._latest) if self._latest else f"To use less, {LESS_MEMORY}."
            raise OutOfMemory(f"{error} {advice}") from None
        # Whatever was being read or written when the disk filled, the job is not at fault.
        if isinstance(error, JobError | OSError):
            disk_error = out_of_space(error)
            if disk_error:
                raise disk_error from None
        # Ray's own processes die silently when they can't write their files.
        is_unexplained = isinstance(error, RunError) and not out_of_space(error)
        if is_unexplained and shutil.disk_usage(tempfile.gettempdir()).free < _MIN_FREE_BYTES:
            raise RunError(
                f"{error}\n{tempfile.gettempdir()} is full (No space left on device), which may be the cause. "
                "Free some space there, then run the same command to continue from the last checkpoint."
            ) from None
