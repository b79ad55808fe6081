"""Finds the file that a row's path names, and refuses one outside the data's folder or `data.image_root`."""

import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote

from raytrain_app.data import in_memory
from raytrain_app.data.rows import BadRow, UnfitJob
from raytrain_app.errors import JobError
from raytrain_app.storage.location import Location


class OutOfReach(UnfitJob):
    """The path leads outside the folders that its row may read."""


@dataclass(frozen=True)
class Reach:
    """The folders in which a row's images may be. A relative path starts in the first that has the file."""

    roots: tuple[Location, ...]
    has_whole_disk: bool = False  # for paths that the user typed, or that their program made

    @classmethod
    def of_rows(cls, folder: Location | None, image_root: str | None) -> "Reach":
        """Returns the reach of the rows of a file in `folder`. A file of a data set on the Hub has no folder."""
        if image_root and image_root.lower().startswith(("http:", "https:")):
            raise JobError("data.image_root: this is a web address; download the images, and give their folder.")
        roots = (Location.of(image_root) if image_root else None, folder)
        is_from_python = folder is not None and folder.is_local and folder.name == in_memory.FOLDER
        return cls(tuple(filter(None, roots)), has_whole_disk=is_from_python and not image_root)

    @classmethod
    def of_typed_paths(cls) -> "Reach":
        return cls((Location.of("."),), has_whole_disk=True)

    def located(self, path: str) -> Location:
        """Returns the file, which may be missing. Raises `BadRow` for a path that must not be read."""
        if path.lower().lstrip().startswith(("http:", "https:", "ftp:")):
            raise UnfitJob(f"{name_of(path)} is a web address, which is never fetched; download it, and give its path.")
        if len(path) > 4096 or "\0" in path:
            raise BadRow(f"{name_of(path)} is not a path; give a path, or a data URL such as data:image/png;base64,...")
        path = unquote(path.removeprefix("file://")) if path.startswith("file://") else path.strip()
        candidates = list(self._candidates(path))
        inside = [file for file in candidates if self._holds(file)]
        found = next(filter(_may_exist, inside), None)
        if found:
            return found
        outside = [file for file in candidates if file.is_local and file not in inside]
        if inside and not any(map(_may_exist, outside)):
            return inside[0]
        is_link = any(os.path.realpath(file) != file.text for file in outside)
        raise OutOfReach(
            f"{name_of(path)} {'is linked to a file' if is_link else 'is'} outside the data's folder and "
            "data.image_root; if you trust the data, set data.image_root to a folder that holds the images."
        )

    def _candidates(self, path: str) -> Iterator[Location]:
        if "://" in path:
            address, _, query = path.partition("?")
            for root in self.roots:
                if root.is_local:
                    continue
                own, _, own_query = root.text.partition("?")
                if address.split("/")[:3] == own.split("/")[:3] and query in ("", own_query):
                    yield _in_bucket(own, own_query, _key_of(address))
        elif path.startswith("/"):
            yield Location(posixpath.normpath(path))
        else:
            for root in self.roots:
                yield from _starting_in(root, path)

    def _holds(self, file: Location) -> bool:
        if file.is_local:
            return self.has_whole_disk or f"{os.path.realpath(file)}/".startswith(self._real_folders)
        key = PurePosixPath(_key_of(file.text))
        same_bucket = (root for root in self.roots if _bucket_of(root) == _bucket_of(file))
        return ".." not in key.parts and any(key.is_relative_to(_key_of(root.text)) for root in same_bucket)

    @cached_property
    def _real_folders(self) -> tuple[str, ...]:
        """The local roots without their links. A snapshot in the Hub's cache links its files to `blobs` beside it."""
        folders = [Path(os.path.realpath(root)) for root in self.roots if root.is_local]
        snapshots = [above for folder in folders for above in folder.parents if above.name == "snapshots"]
        folders += [each.parent / "blobs" for each in snapshots if each.parent.name.startswith("datasets--")]
        return tuple(f"{str(folder).rstrip('/')}/" for folder in folders)


def name_of(path: str) -> str:
    """Names an image in messages, without a URI's query and login, which may be secrets."""
    scheme, mark, rest = path.partition("://")
    host, slash, inside = rest.partition("?")[0].partition("/")
    return f"the image {scheme + mark + host.rpartition('@')[2] + slash + inside:.200}"


def _may_exist(file: Location) -> bool:
    """Looks only on a disk, since asking a bucket would take a request for each image."""
    return not file.is_local or os.path.isfile(file)  # noqa: PTH113 (Path raises for a name that is too long)


def _starting_in(root: Location, path: str) -> Iterator[Location]:
    with_slashes = path.replace("\\", "/")
    if root.is_local:
        for spelling in dict.fromkeys([path, with_slashes]):
            yield Location(posixpath.normpath(f"{root}/{spelling}"))
    else:
        address, _, query = root.text.partition("?")
        yield _in_bucket(address, query, posixpath.join(_key_of(address), with_slashes))


def _bucket_of(file: Location) -> list[str]:
    return file.text.partition("?")[0].split("/")[:3]


def _key_of(uri: str) -> str:
    return unquote("/".join(uri.partition("?")[0].split("/")[3:]))


def _in_bucket(address: str, query: str, key: str) -> Location:
    file = "/".join([*address.split("/")[:3], quote(posixpath.normpath(key))])
    return Location(f"{file}?{query}" if query else file)
