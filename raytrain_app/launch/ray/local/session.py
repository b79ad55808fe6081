"""A local Ray in a child process. It listens on loopback, requires a token, and makes no network requests.

Ray reads its settings once, at import, and takes over signals and streams. A child process gives it
the right settings whatever the caller has imported, and a process session that can be killed as a whole.
"""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import psutil

from raytrain_app.config.schema.job import Job, exported_folders
from raytrain_app.errors import RaytrainError, RunError
from raytrain_app.launch.connection import has_cluster, torchrun_rank
from raytrain_app.launch.failures import IF_KILLED, TransientFailure, giving_up
from raytrain_app.launch.interrupts import StopRequest, graceful_stop
from raytrain_app.launch.request import Request
from raytrain_app.planning.allocator import CPU_WORKER_ENVIRONMENT, release_freed_memory
from raytrain_app.planning.choices import usable_cores
from raytrain_app.planning.host_memory import free_host_memory
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.storage.location import cause_of

_LONGEST_TEMP_PATH = 24  # Ray adds some 65 characters to make socket paths, which may have 107
_DIED = TransientFailure("Ray ended without a word", IF_KILLED)


@dataclass(frozen=True)
class Head:
    """The child process, as the function that it runs sees it."""

    scratch: Path
    python: str
    report: Report  # to the parent, from any thread
    stop: threading.Event  # the parent sets it

    def start_ray(self, workers: int) -> None:
        start_ray(self.scratch, max(usable_cores(), workers), self.python)


@dataclass(frozen=True)
class Errand:
    """What the child process is to do. It is pickled."""

    function: Callable[[Head], bytes | None]
    log: Path


class RayDied(Exception):
    """The child process ended without an answer."""


# A context that handles signals, as `graceful_stop` does.
SignalHandling = Callable[[Callable[[], None], Report], AbstractContextManager[Report]]


class LocalRay:
    """Starts the child process on entry, unless there is a cluster or torchrun. Ray itself starts only in `run`.

    If Ray is not `likely` to be needed, the child too waits until `run`. It imports `modules` while it waits.
    """

    def __init__(self, job: Job, likely: bool = True, modules: Sequence[str] = ()) -> None:
        self._likely = likely
        self._libraries = ["peft", *modules] if "adapter" in exported_folders(job) else list(modules)
        self._idle_child: tuple[subprocess.Popen[bytes], Connection] | None = None

    def __enter__(self) -> "LocalRay":
        if self._likely and torchrun_rank() is None and not has_cluster():
            self._idle_child = self._start_child()
        return self

    def __exit__(self, *_: object) -> None:
        if self._idle_child:
            child, connection = self._idle_child
            child.kill()
            child.wait()
            connection.close()

    def run(self, request: Request, report: Report, stop_request: StopRequest) -> bytes | None:
        """Returns what `Supervisor.run` returns in the child. If Ray itself dies, another is started."""
        errand = Errand(partial(_supervise, request), request.log)
        for retry in range(request.parallel.retries + 1):
            if retry:
                report(Notice(f"{_DIED.cause}. Retry {retry} of {request.parallel.retries}."))
            with suppress(RayDied):
                return self.send(errand, report, stop_request, graceful_stop)
        raise giving_up(_DIED, request)

    def send(self, errand: Errand, report: Report, stop_request: StopRequest, signals: SignalHandling) -> bytes | None:
        """Returns what the errand returns in the child, which then ends."""
        scratch = _make_scratch()
        child, connection = self._idle_child or self._start_child()
        self._idle_child = None
        try:
            return _run_once(child, connection, scratch, errand, report, stop_request, signals)
        except (EOFError, ConnectionError):
            raise RayDied from None

    def _start_child(self) -> tuple[subprocess.Popen[bytes], Connection]:
        # The child must find what the caller found: this package in a checkout, or libraries in the user's home.
        python_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        command = [sys.executable, "-P", "-m", "raytrain_app.launch.ray.local.head"]
        connection, child_end = Pipe()
        with child_end:
            child = subprocess.Popen(
                [*command, str(child_end.fileno()), *self._libraries],
                env={**os.environ, **private_environment(), **CPU_WORKER_ENVIRONMENT, "PYTHONPATH": python_path},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[child_end.fileno()],
                start_new_session=True,
            )
        return child, connection


def _supervise(request: Request, head: Head) -> bytes | None:
    from raytrain_app.launch.ray.supervisor import Supervisor

    head.start_ray(request.placement.workers)
    return Supervisor(replace(request, rendezvous=head.scratch), head.report, head.stop).run()


def _make_scratch() -> Path:
    try:
        is_short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH
        return Path(tempfile.mkdtemp(prefix="rt-", dir=None if is_short else "/tmp"))
    except OSError as error:
        raise RunError(
            f"Ray needs a temporary folder ({cause_of(error)}); free some space, or name another disk in TMPDIR."
        ) from None


def _run_once(
    child: subprocess.Popen[bytes],
    connection: Connection,
    scratch: Path,
    errand: Errand,
    report: Report,
    stop_request: StopRequest,
    signals: SignalHandling,
) -> bytes | None:
    stop = threading.Event()

    def ask_to_stop() -> None:
        stop.set()
        connection.send("stop")

    try:
        connection.send((errand, scratch))
        with signals(ask_to_stop, report) as watching, stop_request.forwarded_to(ask_to_stop):
            release_freed_memory()  # this process only waits from here on
            message = connection.recv()
            while not isinstance(message, bytes | RaytrainError | None):
                watching(message)
                message = connection.recv()
    except (EOFError, ConnectionError):
        if stop.is_set():  # the same signal reached Ray
            return None
        raise
    finally:
        connection.close()  # makes the child end its own session, in case a second Ctrl-C cuts this short
        end_session(child.pid, scratch)
        child.wait()
    if isinstance(message, RaytrainError):
        raise message
    return message


def private_environment() -> dict[str, str]:
    """Returns the environment variables of a local Ray, which must be set before Ray is imported."""
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds Ray to loopback, on Linux too
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_enable_worker_prestart": "0",  # prestarted workers would lack our runtime environment, and never be used
        "RAY_prestart_worker_first_driver": "0",
        "RAY_COLOR_PREFIX": "0",
        "RAY_DEDUP_LOGS_SKIP_REGEX": "State API may be temporarily unavailable",  # repeats with no dashboard
        "HF_HUB_DISABLE_TELEMETRY": "1",
        **loopback_environment(),
    }


def loopback_environment() -> dict[str, str]:
    """Returns the environment variables that keep local workers' collectives off the network."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}


def start_ray(scratch: Path, cpus: int, python: str = sys.executable) -> None:
    from raytrain_app.launch.ray.compat import init_offline

    runtime: dict[str, object] = {"env_vars": {"HOME": str(Path.home())}}
    if python != sys.executable:
        runtime["py_executable"] = python
    store_bytes = min(free_host_memory() // 4, 2 << 30)  # macOS allows no more
    init_offline(
        scratch,
        python,
        num_cpus=cpus,
        object_store_memory=store_bytes,
        include_dashboard=False,
        runtime_env=runtime,
    )


def end_session(session: int, scratch: Path) -> None:
    """Kills every process in the child's session. Ray's workers leave the process group, but not the session."""

    def members() -> Iterator[psutil.Process]:
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                is_member = process.pid != os.getpid() and os.getsid(process.pid) == session
                if is_member and process.status() != psutil.STATUS_ZOMBIE:
                    yield process

    deadline = time.monotonic() + 30
    while alive := list(members()):
        if time.monotonic() >= deadline:
            break
        for process in alive:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)
    shutil.rmtree(scratch, ignore_errors=True)
