"""A Ray of our own, in a child process: on loopback, with a token, asking nothing of the network.

Ray reads its settings once, at import, and takes over signals and streams. A child process gives it
the right ones whatever the caller has imported, and a session of processes that can be ended whole.
"""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import psutil

from raytrain_app.job.errors import RaytrainError, RunError, first_line
from raytrain_app.launch.failures import Mishap, giving_up
from raytrain_app.launch.interrupts import stopping_gently
from raytrain_app.launch.request import Request
from raytrain_app.planning.choices import usable_cores
from raytrain_app.reporting.events import Notice, Report

_LONGEST_TEMP_PATH = 24  # Ray adds some 65 characters to make socket paths, which may have 107
_DIED = Mishap("Ray ended without a word")


def run(request: Request, report: Report) -> bytes | None:
    """As `Supervisor.run`. If Ray itself dies, another is started."""
    for retry in range(request.parallel.retries + 1):
        if retry:
            report(Notice(f"{_DIED.cause}. Retry {retry} of {request.parallel.retries}."))
        with suppress(EOFError, ConnectionError):
            return _run_once(request, report)
    raise giving_up(_DIED, request)


def _run_once(request: Request, report: Report) -> bytes | None:
    ours, theirs = Pipe()
    scratch = tempfile.mkdtemp(prefix="rt-", dir=None if len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH else "/tmp")
    with request.log.open("ab") as log, theirs:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), scratch],
            env={**os.environ, **private_environment(), "PYTHONPATH": _import_path()},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    stop = threading.Event()

    def ask_to_stop() -> None:
        stop.set()
        ours.send("stop")

    try:
        ours.send(replace(request, rendezvous=Path(scratch)))
        with stopping_gently(ask_to_stop, report) as watching:
            while not isinstance(message := ours.recv(), bytes | RaytrainError | None):
                watching(message)
    except (EOFError, ConnectionError):
        if stop.is_set():  # the same signal reached Ray
            return None
        raise
    finally:
        ours.close()  # on which the child ends its session, should a second Ctrl-C cut this short
        _end_session(child.pid, scratch)
        child.wait()
    if isinstance(message, RaytrainError):
        raise message
    return message


def private_environment() -> dict[str, str]:
    """To be set before Ray is imported."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds Ray to loopback, on Linux too
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_COLOR_PREFIX": "0",
        "RAY_DEDUP_LOGS_SKIP_REGEX": "State API may be temporarily unavailable",  # each second, with no dashboard
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }


def start_ray(scratch: Path, cpus: int) -> None:
    """A Ray head asks the cloud's metadata service where it is, unless its home has a bootstrap file."""
    import ray

    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    with _home_at(scratch) as real_home:
        ray.init(
            address="local",
            num_cpus=cpus,
            object_store_memory=min(psutil.virtual_memory().available // 4, 2 << 30),  # macOS allows no more
            include_dashboard=False,
            runtime_env={"env_vars": {"HOME": real_home}},
            _temp_dir=str(scratch),
        )


@contextmanager
def _home_at(folder: Path) -> Iterator[str]:
    real = str(Path.home())
    os.environ["HOME"] = str(folder)
    try:
        yield real
    finally:
        os.environ["HOME"] = real


def _import_path() -> str:
    """The child finds what the caller found: this package in a checkout, or libraries in the user's home."""
    return os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)


def _end_session(session: int, scratch: str) -> None:
    """Kills the child's session. Ray's workers leave its process group, but stay in that."""

    def members() -> Iterator[psutil.Process]:
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                is_member = process.pid != os.getpid() and os.getsid(process.pid) == session
                if is_member and process.status() != psutil.STATUS_ZOMBIE:
                    yield process

    deadline = time.monotonic() + 30
    while (alive := list(members())) and time.monotonic() < deadline:
        for process in alive:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)
    shutil.rmtree(scratch, ignore_errors=True)


def _serve(parent: Connection, scratch: str) -> None:
    def end_with_parent() -> None:
        with suppress(EOFError, OSError):
            while parent.recv():
                stop.set()
        _end_session(os.getpid(), scratch)
        os._exit(0)

    request: Request = parent.recv()
    stop, watchdog = threading.Event(), threading.Thread(target=end_with_parent)
    watchdog.start()
    try:
        start_ray(Path(scratch), max(usable_cores(), request.placement.workers))
        from raytrain_app.launch.supervisor import Supervisor

        parent.send(Supervisor(request, parent.send, stop).run())
    except RaytrainError as error:
        parent.send(error)
    except BaseException as error:
        traceback.print_exc()
        parent.send(RunError(f"Ray failed: {first_line(error)}. See {request.log}"))
    watchdog.join()


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    _serve(Connection(int(sys.argv[1])), sys.argv[2])
