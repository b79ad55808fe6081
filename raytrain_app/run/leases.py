"""Leases, by which a running command names the files in a storage that it needs, so that no other deletes them.

A lease is renewed every few seconds, and ends with its command. A command goes on if it can't write its lease,
since the storage may be read-only.

A lease is a file that is renewed, because `clean` and `--fresh` may run on another machine, and a killed command must
not block them for ever.
"""

import os
import secrets
import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pydantic import TypeAdapter

from raytrain_app.run.status import SECONDS_BETWEEN_BEATS, Status
from raytrain_app.storage.layout import TOKENS_FOLDER
from raytrain_app.storage.location import Location

# Leases are inside the token cache's folder, since even a run with the least access can write there.
FOLDER = f"{TOKENS_FOLDER}/leases"


@dataclass(frozen=True)
class _Content:
    command: str
    paths: list[str]  # inside the storage, which other machines may mount elsewhere
    status: Status


_CONTENT = TypeAdapter(_Content)


class Lease(AbstractContextManager["Lease"]):
    """Claims files for a command. Nothing is written before `hold`. Hold a file before checking that it exists."""

    def __init__(self, storage: Location, command: str) -> None:
        self._storage = storage
        self._command = command
        self._file = storage / FOLDER / f"{secrets.token_hex(8)}.json"
        self._paths: list[str] = []
        # A job that is refused must leave nothing behind, so these go with the lease if they are empty.
        folders = Path(self._file).parents if storage.is_local else ()
        self._new_folders = [folder for folder in folders if not os.path.lexists(folder)]
        self._lock = threading.Lock()
        self._has_ended = threading.Event()
        self._renewing = threading.Thread(target=self._renew, daemon=True)

    def hold(self, locations: Iterable[Location]) -> None:
        """Makes these the files and folders that the command needs, in place of any that it held before."""
        paths = (_inside(self._storage, location) for location in locations)
        self._paths = [path for path in paths if path]
        self._write()
        if self._renewing.ident is None:
            self._renewing.start()

    def release(self) -> None:
        with self._lock, suppress(OSError):
            self._has_ended.set()
            if self._renewing.ident is not None:
                self._file.delete()
                for folder in self._new_folders:
                    folder.rmdir()

    def __exit__(self, *_: object) -> None:
        self.release()

    def _renew(self) -> None:
        while not self._has_ended.wait(SECONDS_BETWEEN_BEATS):
            self._write()

    def _write(self) -> None:
        with self._lock, suppress(OSError):
            if not self._has_ended.is_set():
                content = _Content(self._command, self._paths, Status.now("running", None, None))
                self._file.write_bytes(_CONTENT.dump_json(content))


def holder_of(storage: Location, *locations: Location) -> str | None:
    """Returns a running command that needs any of these files or folders, as in "raytrain predict"."""
    inside = [_inside(storage, location) for location in locations]
    wanted = [PurePosixPath(path) for path in inside if path]
    for content in _read_all(storage).values():
        if not content.status.is_alive:
            continue
        held = map(PurePosixPath, content.paths)
        if any(path.is_relative_to(other) or other.is_relative_to(path) for path in held for other in wanted):
            return f"raytrain {content.command}"
    return None


def delete_ended(storage: Location) -> None:
    """Deletes the leases of commands that were killed. A command that was only late writes its lease again."""
    for file, content in _read_all(storage).items():
        if not content.status.is_alive:
            file.delete()


def _read_all(storage: Location) -> dict[Location, _Content]:
    found = {}
    for name in (storage / FOLDER).listing():
        file = storage / FOLDER / name
        with suppress(FileNotFoundError, PermissionError, ValueError):  # it has just ended, or is another user's
            if name.endswith(".json"):
                found[file] = _CONTENT.validate_json(file.read_bytes())
    return found


def _without_query(location: Location) -> str:
    return location.text if location.is_local else location.text.partition("?")[0]


def _inside(storage: Location, location: Location) -> str | None:
    """Returns the location's path inside the storage, or None if it lies outside."""
    root = _without_query(storage)
    path = _without_query(location)
    return path.removeprefix(f"{root}/") if path.startswith(f"{root}/") else None
