"""The process that imports the user's code once, and forks a child for each episode.

A fork takes milliseconds. It gives each episode its own random state, and whatever an episode leaks ends with it.
"""

import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import NoReturn

import psutil

from raytrain_app.episodes.environments.runner import Runner
from raytrain_app.rewards.processes import Failed, described

SECONDS_TO_CLOSE = 5  # after which a child is killed
_SECONDS_BETWEEN_CHECKS = 0.05


class _Terminated(BaseException):
    """Interrupts a call that has taken too long, so that the environment is still closed."""


def serve_forks(descriptor: int) -> None:
    """Is the main function. A message of None asks for a child, and a child's process id asks for its end."""
    sys.stdout = sys.stderr  # which is not buffered, so that a kill loses nothing that was printed
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    try:
        new_runner = connection.recv()()
    except (Exception, SystemExit) as error:
        connection.send(Failed(described(error)))
        os.killpg(0, signal.SIGKILL)
    connection.send(None)
    children = _Children()
    with suppress(EOFError, ConnectionError):  # the pool has closed, or its process has died
        while True:
            if connection.poll(_SECONDS_BETWEEN_CHECKS if children.ending else None):
                _obey(connection, children, new_runner)
            children.reap()
    for child in list(children.running):
        children.end(child)
    while children.ending:
        time.sleep(_SECONDS_BETWEEN_CHECKS)
        children.reap()
    os.killpg(0, signal.SIGKILL)  # with any thread or process that the user's module started on import


class _Children:
    """A child is reaped only after its group is killed, so its id can't have passed to another process by then."""

    def __init__(self) -> None:
        self.running: set[int] = set()
        self.ending: dict[int, float] = {}  # each with its deadline

    def end(self, child: int) -> None:
        self.running.remove(child)
        os.kill(child, signal.SIGTERM)
        self.ending[child] = time.monotonic() + SECONDS_TO_CLOSE

    def reap(self) -> None:
        for child, deadline in list(self.ending.items()):
            if time.monotonic() > deadline or psutil.Process(child).status() == psutil.STATUS_ZOMBIE:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(child, signal.SIGKILL)  # with any process that the episode has started
                os.waitpid(child, 0)
                del self.ending[child]


def _obey(connection: Connection, children: _Children, new_runner: Callable[[], Runner]) -> None:
    ended = connection.recv()
    if ended is not None:
        children.end(ended)
        return
    descriptor = recv_handle(connection)
    child = os.fork()
    if not child:
        connection.close()
        _serve_episode(descriptor, new_runner)
    os.setpgid(child, child)
    os.close(descriptor)
    children.running.add(child)
    connection.send(child)


def _serve_episode(descriptor: int, new_runner: Callable[[], Runner]) -> NoReturn:
    def terminate(*_: object) -> None:
        raise _Terminated

    runner = new_runner()
    try:
        signal.signal(signal.SIGTERM, terminate)
        os.set_inheritable(descriptor, False)
        with suppress(OSError):  # if the node runs out of memory, Linux then ends this process before a worker
            Path("/proc/self/oom_score_adj").write_text("1000")
        connection = Connection(descriptor)
        while True:
            method, arguments = connection.recv()
            try:
                result = getattr(runner, method)(*arguments)
            except Exception as error:
                result = Failed(described(error))
            connection.send(result)
    finally:
        with suppress(BaseException):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with suppress(BaseException):
            runner.close()
        os._exit(0)
