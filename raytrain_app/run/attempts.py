"""Lets only the newest attempt at a run write to the run's folder.

Object storage has no locks, and a lock held by a frozen process would block the retry that is meant to replace it. So
each attempt writes a marker file whose name sorts after the existing markers, and checks again before it publishes.
"""

import re
from dataclasses import dataclass

from raytrain_app.errors import RunError
from raytrain_app.storage.location import Location

FOLDER = ".attempts"
NAME = re.compile(r"(\d+)-([0-9a-f]+)-(\d+)")  # the command's number and token, and its group of workers


def age(name: str) -> tuple[int, str, int]:
    """Returns a key that sorts the oldest marker first. An older command's worker groups precede a newer command."""
    number, token, group = name.split("-")
    return int(number), token, int(group)


@dataclass(frozen=True)
class Attempts:
    run: Location
    token: str  # identifies this command

    def exist(self) -> bool:
        return bool(self._names())

    def own_markers(self) -> list[str]:
        return [name for name in self._names() if age(name)[1] == self.token]

    def begin_command(self) -> None:
        latest = max((age(name)[0] for name in self._names()), default=0)
        self._write_marker(latest + 1, group=0)

    def begin_workers(self) -> str:
        number, _, group = age(self.own_markers()[-1])
        name = self._write_marker(number, group + 1)
        self.refuse_if_replaced(name)
        return name

    def is_newest(self) -> bool:
        return any(age(name)[1] == self.token for name in self._names()[-1:])

    def refuse_if_replaced(self, name: str) -> None:
        if self._names()[-1:] != [name]:
            raise RunError(f"A newer attempt has taken over the run in {self.run}, so this one has stopped.")

    def _names(self) -> list[str]:
        return sorted(filter(NAME.fullmatch, (self.run / FOLDER).listing()), key=age)

    def _write_marker(self, number: int, group: int) -> str:
        name = f"{number}-{self.token}-{group}"
        (self.run / FOLDER / name).write_bytes(b"")
        return name
