"""The first process of a Ray pod. It runs KubeRay's `ray start`, and leaves as soon as the run has been saved.

`ray start` alone would stay for the whole grace period on a head, where Ray Train leaves an actor behind. A worker
would stay for a minute if its head has gone, and either would miss a SIGTERM that comes while it starts.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from raytrain_app.launch.pod.first_process import Termination, wait_until
from raytrain_app.launch.ray.job import JOB_CONFIG

START_COMMAND = "KUBERAY_GEN_RAY_START_CMD"
_SHELLS = ("sh", "dash", "bash")
_TITLES_WITHOUT_WORK = ("ray::IDLE", "ray::DashboardAgent", "ray::RuntimeEnvAgent")
_SECONDS_TO_REPORT = 4  # in which the submitter reads the end of the log, and KubeRay the job's status
_SECONDS_TO_UNREGISTER = 3  # in which an idle worker tells its head that it is leaving


def main(role: str) -> int:
    termination = Termination()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # if it were ignored, the drivers would inherit that
    script = f"ulimit -n ${{RAY_START_ULIMIT_OPEN_FILES:-65536}}; exec {os.environ[START_COMMAND]}"
    ray_start = subprocess.Popen(["bash", "-c", script])
    termination.wait_for(ray_start)
    if not termination.is_asked:
        return ray_start.returncode
    if role == "head":
        _stop_drivers()
    else:
        _drain(ray_start)
    for process in _descendants():
        with suppress(psutil.Error):
            process.kill()
    return 128 + signal.SIGTERM


def _stop_drivers() -> None:
    """Asks each Ray job's program to save and stop, and waits for it."""
    drivers = _drivers()
    for driver in drivers:
        # Deleting a RayJob also stops its job with SIGTERM, and a second SIGTERM would cut the save short.
        with suppress(psutil.Error):
            driver.send_signal(signal.SIGHUP)
    wait_until(lambda: not any(map(_is_running, drivers)))
    if drivers:
        time.sleep(_SECONDS_TO_REPORT)


def _drivers() -> list[psutil.Process]:
    """Returns the programs that Ray jobs run. If the shell around one were ended, Ray would kill the program."""
    programs = {}
    for process in _descendants():
        with suppress(psutil.Error):
            if JOB_CONFIG in process.environ() and process.name() not in _SHELLS:
                programs[process] = process.parents()
    return [process for process, parents in programs.items() if programs.keys().isdisjoint(parents)]


def _drain(ray_start: subprocess.Popen[bytes]) -> None:
    """Has Ray give notice of preemption, on which the run saves, and waits until no work is left in this pod."""
    ray_start.terminate()
    busy_at = time.monotonic()

    def has_drained() -> bool:
        nonlocal busy_at
        if any(map(_has_work, _descendants())):
            busy_at = time.monotonic()
        return ray_start.poll() is not None or time.monotonic() - busy_at > _SECONDS_TO_UNREGISTER

    wait_until(has_drained)


def _has_work(process: psutil.Process) -> bool:
    """Tells whether the process runs a task or an actor, which Ray then names in its title."""
    with suppress(psutil.Error):
        title = " ".join(process.cmdline())
        return title.startswith("ray::") and not title.startswith(_TITLES_WITHOUT_WORK)
    return False


def _is_running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
