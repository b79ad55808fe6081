"""What a command tells other commands through the run's folder: that it is alive, what it printed, and how it ended.

Each command has files of its own beside its marker, named by its token, so one that was replaced can't speak for the
run. Nothing here is needed to resume or export the run.
"""

import hashlib
import os
import re
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

import psutil
from pydantic import TypeAdapter

from raytrain_app.run import attempts
from raytrain_app.storage.location import Location

State = Literal["running", "stopped", "failed", "finished"]

SECONDS_BETWEEN_BEATS = 5
SECONDS_TO_BE_MISSED = 45  # this allows for slow storage, and for clocks that differ a little
KILLED = "it was killed, or its machine was lost"
STOPPED = "stopped: "  # before the reason, in the `ended` of a line of starts.jsonl
HOW_TO_DELETE = "RAYTRAIN_HOW_TO_DELETE"  # a manifest sets this variable to the command that deletes its objects
FILE = re.compile(r"(?P<token>[0-9a-f]+)(\.json|\.stop|-(?P<part>\d+)\.log)")


@dataclass(frozen=True)
class Status:
    state: State
    reason: str | None
    steps: int | None  # in the whole run
    time: float
    machine: str
    pid: int
    how_to_delete: str | None = None

    @classmethod
    def now(cls, state: State, reason: str | None, steps: int | None) -> "Status":
        return cls(state, reason, steps, time.time(), _this_machine(), os.getpid(), os.environ.get(HOW_TO_DELETE))

    @property
    def is_alive(self) -> bool:
        """Tells whether the command still runs. On its own machine, a kill shows at once."""
        if self.machine == _this_machine():
            try:
                if psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE:
                    return False
            except psutil.NoSuchProcess:
                return False
        return time.time() - self.time < SECONDS_TO_BE_MISSED


_STATUS = TypeAdapter(Status)


@dataclass(frozen=True)
class CommandFiles:
    run: Location
    token: str

    @classmethod
    def oldest_first(cls, run: Location, names: Iterable[str]) -> list["CommandFiles"]:
        """Returns the run's commands, given the names in its attempts folder."""
        markers = sorted(map(attempts.age, filter(attempts.NAME.fullmatch, names)))
        return [cls(run, token) for token in dict.fromkeys(token for _, token, _ in markers)]

    @property
    def stop_request(self) -> Location:
        return self._file(".stop")

    def log(self, part: int) -> Location:
        """Returns a part of the log. It has parts because object storage can only rewrite a whole file."""
        return self._file(f"-{part}.log")

    def read_status(self) -> Status | None:
        with suppress(FileNotFoundError, ValueError):
            return _STATUS.validate_json(self._file(".json").read_bytes())
        return None

    def write_status(self, status: Status) -> None:
        self._file(".json").write_bytes(_STATUS.dump_json(status))

    def _file(self, ending: str) -> Location:
        return self.run / attempts.FOLDER / f"{self.token}{ending}"


def reason_for_stop(ended: str | None) -> str | None:
    """Returns why workers stopped, given the `ended` of their line in starts.jsonl, or None if they did not stop."""
    for prefix in (STOPPED, "paused: "):  # earlier releases wrote the second
        if ended and ended.startswith(prefix):
            return ended.removeprefix(prefix)
    return None


def continuing_on_kubernetes(how_to_delete: str) -> str:
    """Says how to continue a run whose objects have ended. Applying them again as they are does nothing."""
    again = "apply its manifest or run its pipeline again"
    return f"Unless Kubernetes restarts it, continue it with `{how_to_delete}`, and then {again}."


@cache
def _this_machine() -> str:
    """Identifies the processes whose ids this one can look up: those of the same boot and container."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        namespace = Path("/proc/self/ns/pid").readlink()
        parts += [boot, str(namespace)]
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]
