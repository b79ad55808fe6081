"""The command, run as a user would."""

import os
import re
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress

import psutil
import pytest
import yaml

from raytrain_app import load_job
from raytrain_app.tools.sweep.arguments import sweep_from_arguments

COMMAND = [sys.executable, "-m", "raytrain_app"]


def write_job(path, job):
    path.write_text(yaml.safe_dump(job))
    return str(path)


def load_as_typed(file, words):
    """Loads a job file as the command with these words would, without running it."""
    settings = [word for word in words if re.match(r"[\w.]+=", word)]
    if {"sweep", "--sweep"}.isdisjoint(words):
        return load_job(file, settings)
    return sweep_from_arguments(str(file), settings, "--stop-early" in words, None, lambda _: None)


def raytrain(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)


class Marked:
    """An environment whose descendants can be found, wherever they end up in the process tree."""

    def __init__(self, **extra):
        self._mark = uuid.uuid4().hex
        # Ray overwrites its workers' environment block with their title, unless told not to.
        self.env = {**os.environ, "RAYTRAIN_TEST_MARK": self._mark, "SPT_NOENV": "1", **extra}

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("RAYTRAIN_TEST_MARK") == self._mark:
                    found.append(process)
        return found

    def kill(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()


class Background:
    """A command, with what it has said so far."""

    def __init__(self, command, log, **env):
        self.marked, self._log = Marked(**env), log
        with log.open("w") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            self.process = subprocess.Popen(list(map(str, command)), env=self.marked.env, process_group=0, **streams)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        print(self.said)

    def kill(self):
        self.marked.kill()
        self.process.wait()

    @property
    def said(self):
        return self._log.read_text()

    def wait_for(self, *texts):
        """Each after the one before."""

        def has_said():
            rest = self.said
            for text in texts:
                _, found, rest = rest.partition(text)
            return found

        wait_until(lambda: self.process.poll() is not None or has_said())
        assert has_said(), self.said


def needs(is_there, what):
    if not is_there:
        pytest.skip(f"needs {what}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.2)
