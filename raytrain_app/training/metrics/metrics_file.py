"""metrics.jsonl, which rank 0 writes."""

import threading
from contextlib import suppress
from pathlib import Path

from raytrain_app.errors import RunError
from raytrain_app.reporting.stored_run import Line
from raytrain_app.training.checkpoints.store import as_jsonl
from raytrain_app.training.preflight import Attempt

_SECONDS_BETWEEN_CHECKS = 2  # on a disk, for a newer attempt
_SECONDS_BETWEEN_UPLOADS = 15  # to object storage


class MetricsFile:
    """Rewrites the file from `lines`. Object storage can't append, so there a thread rewrites it now and then."""

    def __init__(self, attempt: Attempt, lines: list[Line]) -> None:
        self._attempt = attempt
        self._is_local = attempt.folder.path.is_local
        self._chunks = [as_jsonl(lines)]
        self._write()
        # That write made a new file, so an older attempt that is still alive appends to a file that nobody sees.
        self._file = Path(attempt.folder.metrics).open("ab", buffering=0) if self._is_local else None  # noqa: SIM115
        self._replaced: RunError | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._sync_periodically, daemon=True)
        self._thread.start()

    def append(self, line: Line) -> None:
        if self._replaced:
            raise self._replaced
        if self._file:
            self._file.write(as_jsonl([line]))
        else:
            self._chunks.append(as_jsonl([line]))

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        if self._file:
            self._file.close()
        else:
            self._write()

    def _write(self) -> None:
        self._attempt.refuse_if_replaced()
        self._attempt.folder.metrics.write_bytes(b"".join(self._chunks))

    def _sync_periodically(self) -> None:
        interval = _SECONDS_BETWEEN_CHECKS if self._is_local else _SECONDS_BETWEEN_UPLOADS
        while not self._closing.wait(interval):
            try:
                with suppress(OSError):  # checkpoints hold the lines too
                    if self._file:
                        self._attempt.refuse_if_replaced()
                    else:
                        self._write()
            except RunError as error:
                self._replaced = error
                return
