"""Tells a Ray cluster or a Kubernetes operator how a command ended, where the exit code can't.

A run that was stopped is no success, though its command exits with 0. A job that is invalid would fail again, and an
operator would retry it with all of its GPUs.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from pathlib import Path

from raytrain_app.errors import RaytrainError
from raytrain_app.launch.pod import error_log
from raytrain_app.launch.ray.job import is_whole_ray_job, stop_own_ray_job

# The variables that a manifest sets.
ENDING_FILE = "RAYTRAIN_ENDING_FILE"  # where torchrun's ranks leave the ending for their pod's first process
STOP_IF_INVALID = "RAYTRAIN_STOP_IF_INVALID"  # KubeRay retries every Ray job that fails, but none that is stopped


class Ending(IntEnum):
    """How a command ended. The value is the exit code of a Kubeflow pod, which is 1 for any other failure."""

    FINISHED = 0
    INVALID = 2  # or any other failure that a retry would repeat
    STOPPED = 3
    INTERRUPTED = 130


FINAL = (Ending.INVALID, Ending.STOPPED)  # which no operator should retry
_endings: set[Ending] = set()
_started = time.time()


def record(ending: Ending) -> None:
    """Notes how this process's command is ending. Among a pod's ranks, the first to do so has the cause."""
    _endings.add(ending)
    file = os.environ.get(ENDING_FILE)
    if file:
        with suppress(OSError), Path(file).open("x") as stream:
            stream.write(ending.name)


def record_error(error: RaytrainError) -> None:
    """Notes the error that ends this process's command, and keeps its text beyond the pod's life."""
    if error.is_final:
        record(Ending.INVALID)
    error_log.keep(error, _started)


def recorded_ending() -> Ending | None:
    """Returns the ending that this pod's ranks have recorded."""
    with suppress(OSError, KeyError):
        return Ending[Path(os.environ[ENDING_FILE]).read_text()]
    return None


def forget_ending() -> None:
    Path(os.environ[ENDING_FILE]).unlink(missing_ok=True)


@contextmanager
def reporting() -> Iterator[None]:
    """Surrounds the command line, which always ends with `SystemExit`."""
    try:
        yield
    except SystemExit as leaving:
        if not leaving.code:
            record(Ending.FINISHED)
        would_be_retried = bool(leaving.code) and Ending.INVALID in _endings and STOP_IF_INVALID in os.environ
        if (Ending.STOPPED in _endings or would_be_retried) and is_whole_ray_job():
            if would_be_retried:
                print("A retry would fail in the same way, so the Ray job ends as STOPPED.", file=sys.stderr)
            if not stop_own_ray_job():
                raise SystemExit(leaving.code or Ending.STOPPED.value) from None
        raise
