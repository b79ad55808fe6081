"""The parts that the first processes of all containers share."""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

_POLL_SECONDS = 0.25


def command_of(module: str) -> list[str]:
    """Returns the command that runs a module of this package as a container's first process.

    Linux drops a signal for which a first process has no handler, so SIGTERM is held back while Python starts.
    """
    return ["env", "--block-signal=TERM", "python", "-m", f"{__package__}.{module}"]


class Termination:
    """Notes the SIGTERM with which the kubelet tells the pod to go."""

    def __init__(self) -> None:
        self.is_asked = False
        signal.signal(signal.SIGTERM, self._note)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def wait_for(self, child: subprocess.Popen[bytes]) -> None:
        """Returns when the child has ended, or the pod has been told to go."""
        wait_until(lambda: self.is_asked or _has_ended(child))

    def _note(self, *_: object) -> None:
        self.is_asked = True


def _has_ended(child: subprocess.Popen[bytes]) -> bool:
    """Also reaps the orphans that this process has inherited. Ray takes a zombie for a job that is still running."""
    with suppress(ChildProcessError):
        while True:
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if ended is None or ended.si_pid == child.pid:
                break
            os.waitpid(ended.si_pid, 0)
    return child.poll() is not None


def wait_until(condition: Callable[[], bool], seconds: float = float("inf")) -> None:
    """Waits for at most `seconds`. The kubelet ends any wait that outlasts the grace period."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
