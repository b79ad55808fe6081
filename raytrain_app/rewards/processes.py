"""Runs a reward in a process of its own, which can be ended if it hangs, and whose main thread may use signals."""

import asyncio
import inspect
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from raytrain_app.errors import first_line

SECONDS_TO_LOAD = 600  # a module may import torch, or download a model
_LIBRARIES = ("site-packages", "<frozen", str(Path(__file__).parents[1]), str(Path(os.__file__).parent))


class Failed(Exception):
    """Says what went wrong, in words that follow the function's name. `index` is the item's, or None in loading."""

    def __init__(self, problem: str, index: int | None = None) -> None:
        super().__init__(problem, index)
        self.problem = problem
        self.index = index


class TimedOut(Failed):
    """No result came within the time limit."""


def python_process(
    main: Callable[[int], None], stdin: int, **variables: str
) -> tuple["subprocess.Popen[bytes]", Connection]:
    """Starts a process in a session of its own, whose main function is given its end of the returned connection."""
    ours, theirs = Pipe()
    # Not `multiprocessing`, which would run the user's main script again.
    command = f"from {main.__module__} import {main.__name__} as main; main({theirs.fileno()})"
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", command],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), **variables},
            stdin=stdin,
            stdout=2,  # the command's own stdout is for its result
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return process, ours


class FunctionProcess:
    """Calls `load` once in a new process, and then the function that it returned on any items."""

    def __init__(self, load: Callable[[], Callable[[Any], Any]]) -> None:
        self._process, self._connection = python_process(serve, subprocess.PIPE)
        self._load: Callable[[], Callable[[Any], Any]] | None = load

    def map(self, items: Sequence[Any], timeout: float) -> Iterator[tuple[int, Any]]:
        """Yields each item's index and result. An async function has all the items at once."""
        if self._load:
            self._send(self._load)
            self._receive(max(timeout, SECONDS_TO_LOAD), None)
            self._load = None
        self._send(items)
        waiting = set(range(len(items)))
        while waiting:
            index, result = self._receive(timeout, min(waiting))
            waiting.remove(index)
            yield index, result

    def close(self) -> None:
        """Ends the process, together with any that the function started."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        assert self._process.stdin
        self._process.stdin.close()

    def _send(self, value: Any) -> None:
        with suppress(ConnectionError):  # `_receive` then says how the process ended
            self._connection.send(value)

    def _receive(self, timeout: float, index: int | None) -> Any:
        if not self._connection.poll(timeout):
            raise TimedOut(f"gave no result within {timeout:g} s", index)
        try:
            message = self._connection.recv()
        except (EOFError, ConnectionError):
            self.close()
            raise Failed(f"ended its process, with status {self._process.returncode}", index) from None
        if isinstance(message, Failed):
            raise message
        return message


def described(error: BaseException) -> str:
    """Says what a function raised, and at which line of the user's own code."""
    if isinstance(error, Failed):
        return error.problem
    if isinstance(error, SystemExit):
        return f"called sys.exit({error.code!r})"
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not any(part in frame.filename for part in _LIBRARIES)]
    where = f" at {Path(own[-1].filename).name}, line {own[-1].lineno}" if own else ""
    return f"raised {type(error).__name__}{where} ({first_line(error)})"


def serve(descriptor: int) -> None:
    """Is the new process's main function."""
    threading.Thread(target=_end_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(descriptor, False)
    sys.stdout = sys.stderr  # which is not buffered, so that a kill loses nothing that the function printed
    connection = Connection(descriptor)
    try:
        function = connection.recv()()
    except (Exception, SystemExit) as error:
        connection.send(Failed(described(error)))
        return
    connection.send(None)
    # One loop for all calls, since an async client is bound to the first loop that it is used in.
    with suppress(EOFError, ConnectionError), asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        while True:
            _answer(connection, function, connection.recv(), runner)


def _answer(connection: Connection, function: Callable[[Any], Any], items: list[Any], runner: asyncio.Runner) -> None:
    async def send_when_done(index: int, result: Awaitable[Any]) -> None:
        try:
            connection.send((index, await result))
        except (Exception, SystemExit) as error:
            connection.send(Failed(described(error), index))

    async def send_all() -> None:
        await asyncio.gather(*(send_when_done(index, result) for index, result in pending.items()))

    pending = {}
    for index, item in enumerate(items):
        try:
            result = function(item)
            if inspect.isawaitable(result):
                pending[index] = result
            else:
                connection.send((index, result))
        except (Exception, SystemExit) as error:
            connection.send(Failed(described(error), index))
            break
    if pending:
        runner.run(send_all())


def _end_with_parent(pipe: int) -> None:
    os.read(pipe, 1)  # returns when the parent has ended, however it did
    os.killpg(0, signal.SIGKILL)
