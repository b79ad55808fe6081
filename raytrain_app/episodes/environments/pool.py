"""A worker's episodes' processes. The pool runs none of the user's code itself."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from contextvars import ContextVar
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any, Protocol

import psutil

from raytrain_app.episodes.environments.forking import SECONDS_TO_CLOSE, serve_forks
from raytrain_app.episodes.environments.runner import AgentCode
from raytrain_app.rewards.processes import SECONDS_TO_LOAD, Failed, python_process

MOST_EPISODES = 256  # that a worker runs at once
MOST_GROWTH = 2 << 30  # bytes by which an episode's process may outgrow the one that it was forked from
_SECONDS_BETWEEN_CHECKS = 0.2


class Crashed(Failed):
    """An episode's process has ended, or had to be ended."""


class Pool(Protocol):
    """Each episode may use it from its own thread."""

    def request(self, episode: Hashable, method: str, arguments: tuple[Any, ...], timeout: float) -> Any:
        """Calls a method of the episode's `Runner`, in a process that `start` starts. Raises `Failed`."""

    def end(self, episode: Hashable) -> None:
        """Closes the episode's environment, and ends its process and any that it has started."""

    def close(self) -> None: ...


class ProcessPool:
    def __init__(self, code: AgentCode) -> None:
        self._code = code
        self._lock = threading.Lock()
        self._parent: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._children: dict[Hashable, tuple[int, Connection]] = {}
        self._memory_at_fork = 0

    def request(self, episode: Hashable, method: str, arguments: tuple[Any, ...], timeout: float) -> Any:
        try:
            child, connection = self._fork(episode) if method == "start" else self._children[episode]
            connection.send((method, arguments))
            self._wait(child, connection, timeout)
            result = connection.recv()
        except (KeyError, EOFError, OSError, psutil.Error):
            self.end(episode)
            raise Crashed("ended its process") from None
        except Crashed:
            self.end(episode)
            raise
        if isinstance(result, Failed):
            raise result
        return result

    def end(self, episode: Hashable) -> None:
        with self._lock:
            if episode not in self._children or not self._parent:
                return
            child, _ = self._children.pop(episode)
            with suppress(OSError):
                self._parent[1].send(child)

    def close(self) -> None:
        with self._lock:
            self._end_parent()

    def _wait(self, child: int, connection: Connection, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while True:
            is_ready = connection.poll(max(0, min(_SECONDS_BETWEEN_CHECKS, deadline - time.monotonic())))
            if psutil.Process(child).memory_info().rss > self._memory_at_fork + MOST_GROWTH:
                raise Crashed(f"took more than {MOST_GROWTH >> 30} GiB of memory")
            if is_ready:
                return
            if time.monotonic() >= deadline:
                raise Crashed(f"gave no result within {timeout:g} s (objective.tool_timeout)")

    def _fork(self, episode: Hashable) -> tuple[int, Connection]:
        with self._lock:
            if self._parent and self._parent[0].poll() is not None:
                self._end_parent()
            process, to_parent = self._parent or self._start_parent()
            ours, theirs = Pipe()
            with theirs:
                to_parent.send(None)
                send_handle(to_parent, theirs.fileno(), process.pid)
            self._children[episode] = to_parent.recv(), ours
            return self._children[episode]

    def _start_parent(self) -> tuple["subprocess.Popen[bytes]", Connection]:
        process, connection = python_process(serve_forks, subprocess.DEVNULL, CUDA_VISIBLE_DEVICES="")
        self._parent = process, connection
        connection.send(self._code.load)
        failure = connection.recv() if connection.poll(SECONDS_TO_LOAD) else Failed("took too long to be imported")
        if failure:
            self._end_parent()
            raise failure
        self._memory_at_fork = psutil.Process(process.pid).memory_info().rss
        return self._parent

    def _end_parent(self) -> None:
        if self._parent is None:
            return
        process, connection = self._parent
        self._parent = None
        self._children = {}
        connection.close()
        try:
            process.wait(2 * SECONDS_TO_CLOSE)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


# A launcher that has a better place for a pool than the worker's own process sets this.
OPEN_POOL: ContextVar[Callable[[AgentCode], Pool]] = ContextVar("open_pool", default=ProcessPool)
