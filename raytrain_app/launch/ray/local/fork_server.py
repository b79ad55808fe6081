"""An executable that stands in for `python`, by forking a process that has imported the libraries already.

A Ray and one `TorchTrainer` run are some fifteen Python processes, most of which wait for the one before. Each would
take seconds to import Ray, pandas or torch.
"""

import marshal
import os
import runpy
import select
import shlex
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

_SCRIPT = """#!/bin/sh
case "$1" in -u) script=$2 ;; *) script=$1 ;; esac
case "$script" in {scripts}/*.py) exec {python} -I -S {client} {address} "$@" ;; esac
exec {python} "$@"
"""


def start(folder: Path, scripts: Path, when_orphaned: Callable[[], None]) -> str:
    """Forks the server, so call it before starting threads. Returns the executable, which lies in the private `folder`.

    Only files under `scripts` are run in forks, and their exit status is lost. Where there can be no forks, this
    returns plain Python.
    """
    executable = folder / "python"
    address = folder / "forks"
    words = {
        "python": sys.executable,
        "client": Path(__file__).with_name("fork_client.py"),
        "scripts": scripts,
        "address": address,
    }
    quoted = {name: shlex.quote(str(word)) for name, word in words.items()}
    executable.write_text(_SCRIPT.format_map(quoted))
    executable.chmod(0o700)
    if sys.platform != "linux" or not os.access(executable, os.X_OK):  # a folder may be mounted noexec
        return sys.executable
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(address))
        listener.listen()
        lifeline, write_end = os.pipe()  # this process holds its end open for as long as it lives
        if not os.fork():
            try:
                os.close(write_end)
                _serve(listener, lifeline)
                when_orphaned()
            finally:
                os._exit(1)
    return str(executable)


def _serve(listener: socket.socket, lifeline: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that exited forks are reaped automatically
    while lifeline not in select.select([listener.fileno(), lifeline], [], [])[0]:
        with listener.accept()[0] as client:
            if not os.fork():
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _run_script(client)


def _run_script(client: socket.socket) -> NoReturn:
    """Runs the client's script in this fork, with the client's streams, environment and working folder."""
    client.set_inheritable(True)  # the client waits for this to close, so it has to outlast an exec
    for number, stream in enumerate(socket.recv_fds(client, 1, 3)[1]):
        os.dup2(stream, number)
        os.close(stream)
    arguments, environment, folder = marshal.loads(client.makefile("rb").read())
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.argv = arguments[1:] if arguments[0] == "-u" else arguments
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(0)
