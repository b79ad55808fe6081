"""Manifests, which record the content of the files that raytrain wrote. A file is raytrain's only while it matches.

Each export and each output file has a hidden manifest beside it: `.model.files`, or `.predicted.csv.files`.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from raytrain_app.storage.location import Location


class Entry(NamedTuple):
    """What a manifest records of one file."""

    name: str  # inside the export, or the output file's own
    size: int
    sha256: str | None = None  # format 1 recorded only sizes

    @classmethod
    def of_content(cls, name: str, content: bytes) -> "Entry":
        return cls(name, len(content), hashlib.sha256(content).hexdigest())


def entries_of(folder: Location, sizes: Mapping[str, int]) -> set[Entry]:
    """Returns an entry for each file in `sizes`. Each file is read in full, to hash it."""

    def entry(name: str) -> Entry:
        digest = (folder / name).read_with(lambda file: hashlib.file_digest(file, "sha256"))
        return Entry(name, sizes[name], digest.hexdigest())

    with ThreadPoolExecutor(8) as pool:
        return set(pool.map(entry, sizes))


@dataclass(frozen=True)
class Manifest:
    """The hidden file that lists what raytrain wrote into an export or an output file."""

    file: Location

    @classmethod
    def of(cls, written: Location) -> "Manifest":
        return cls(written.parent / f".{written.name}.files")

    def read(self) -> set[Entry] | None:
        """Returns the entries, or None if there is no manifest. A damaged manifest has no entries."""
        if not self.file.exists():
            return None
        with suppress(FileNotFoundError, ValueError, TypeError):
            return {Entry(*fields) for fields in json.loads(self.file.read_bytes())}
        return set()

    def has_hashes(self) -> bool:
        listed = self.read() or set()
        return bool(listed) and all(entry.sha256 for entry in listed)

    def write(self, entries: Iterable[Entry]) -> None:
        self.file.write_bytes(json.dumps(sorted(entries, key=str)).encode())

    def unchanged(self, folder: Location, sizes: Mapping[str, int]) -> set[Entry]:
        """Returns the entries of those files in the folder that are still as they were recorded."""
        recorded = self.read() or set()
        same_size = {entry for entry in recorded if sizes.get(entry.name) == entry.size}
        without_hash = {entry for entry in same_size if not entry.sha256}
        to_hash = {entry.name: entry.size for entry in same_size if entry.sha256}
        return without_hash | (same_size & entries_of(folder, to_hash))
