"""Keeps a command's status and log in the run's folder, and listens there for `raytrain stop`."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO, cast

from raytrain_app.config.secrets import without_secrets
from raytrain_app.errors import RaytrainError, first_line, printable
from raytrain_app.reporting.events import Event, Notice, Report
from raytrain_app.reporting.progress import ProgressView
from raytrain_app.run.folder import RunFolder
from raytrain_app.run.status import SECONDS_BETWEEN_BEATS, CommandFiles, State, Status

_PART_BYTES = 256 << 10
_SECONDS_BETWEEN_LOOKS = 2
_SECONDS_TO_FINISH = 15


class _Lines:
    """A stream that collects text for another thread."""

    def __init__(self) -> None:
        self.unsaved: deque[str] = deque()

    def write(self, text: str) -> None:
        self.unsaved.append(text)

    def flush(self) -> None:
        pass


class Heartbeat:
    """Records the events that it is shown. They are kept in memory until the command has the run's folder."""

    def __init__(self, folder: RunFolder, show: Report, ask_to_stop: Callable[[], None]) -> None:
        self._folder = folder
        self._show = show
        self._ask_to_stop = ask_to_stop
        self._files = CommandFiles(folder.path, folder.token)
        self._lines = _Lines()
        self._view = ProgressView(cast(TextIO, self._lines))
        self._part = 0
        self._content = b""
        self._is_saved = True
        self._ending: tuple[State, str | None] = ("running", None)
        self._has_ended = threading.Event()

    def show(self, event: Event) -> None:
        self._show(event)
        self._view.show(event)

    @contextmanager
    def beating(self, steps: int | None) -> Iterator[None]:
        """Writes the status and the log from a thread, and records how the context ends."""
        self._save(steps)  # at once, so that the run is never claimed but silent
        thread = threading.Thread(target=self._beat, args=(steps,), daemon=True)
        thread.start()
        try:
            yield
            self._ending = ("stopped", "it was asked to stop")  # a finished run is known by its result
        except (KeyboardInterrupt, SystemExit):
            self._ending = ("stopped", "it was interrupted")
            raise
        except BaseException as error:
            message = str(error) if isinstance(error, RaytrainError) else f"{type(error).__name__}: {first_line(error)}"
            self._ending = ("failed", printable(without_secrets(message)))
            self._view.show(Notice(without_secrets(message)))
            raise
        finally:
            self._has_ended.set()
            thread.join(_SECONDS_TO_FINISH)

    def _beat(self, steps: int | None) -> None:
        beat_at = time.monotonic()
        is_asked = False
        while not self._has_ended.wait(_SECONDS_BETWEEN_LOOKS):
            with suppress(OSError):  # nothing here may end a run
                if not is_asked and self._files.stop_request.exists():
                    is_asked = True
                    self.show(Notice("raytrain stop has asked this run to save and stop."))
                    self._ask_to_stop()
            self._save_log()
            if time.monotonic() - beat_at >= SECONDS_BETWEEN_BEATS - 1:
                beat_at = time.monotonic()
                self._save(steps)
        self._save(steps)

    def _save(self, steps: int | None) -> None:
        # The state is read first, so that the log is whole before the status says that the command has ended.
        state, reason = self._ending
        self._save_log()
        with suppress(OSError):
            self._files.write_status(Status.now(state, reason, steps))

    def _save_log(self) -> None:
        while self._lines.unsaved:
            self._content += self._lines.unsaved.popleft().encode(errors="backslashreplace")
            self._is_saved = False
        with suppress(OSError):
            if not self._is_saved:
                self._files.log(self._part).write_bytes(self._content)
                self._is_saved = True
            if len(self._content) > _PART_BYTES:
                self._part += 1
                self._content = b""
