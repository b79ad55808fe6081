"""Divides what Ray prints among the logs of a sweep's runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO, cast

from raytrain_app.launch.ray.cluster import log_file, redirect_output
from raytrain_app.reporting.streams import open_log
from raytrain_app.run.folder import RunFolder


class TrialLogs:
    """A stream that writes to the ray.log of every trial that is training, or else to the sweep's own log.

    Ray prints all workers' output in the one process, and does not say which trial a line is from.
    """

    def __init__(self, of_sweep: TextIO) -> None:
        self._of_sweep = of_sweep
        self._of_trials: list[TextIO] = []

    def __getattr__(self, name: str) -> object:
        return getattr(self._of_sweep, name)

    def write(self, text: str) -> int:
        for stream in list(self._of_trials) or [self._of_sweep]:
            stream.write(text)
        return len(text)

    @contextmanager
    def also_to(self, folder: RunFolder) -> Iterator[Path]:
        """Writes to the run's log too, and yields its path."""
        with log_file(folder) as path, open_log(path) as stream:
            self._of_trials.append(stream)
            try:
                yield path
            finally:
                self._of_trials.remove(stream)


@contextmanager
def capturing_output(log: Path) -> Iterator[TrialLogs]:
    with open_log(log) as stream:
        logs = TrialLogs(stream)
        with redirect_output(cast(TextIO, logs)):
            yield logs
