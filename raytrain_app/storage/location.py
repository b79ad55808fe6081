"""A file or folder, on a disk or behind any URI that `pyarrow.fs` understands. Every failure is an `OSError`."""

import errno
import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlsplit

import pyarrow as pa
from filelock import FileLock
from pyarrow import fs
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_chain, wait_fixed

from raytrain_app.errors import JobError, RunError, first_line
from raytrain_app.storage.upload import BinaryWriter, Upload

T = TypeVar("T")

_PAUSES = (0.5, 1, 3)  # seconds between tries at object storage
_COPY_BYTES = 16 << 20
_LISTING_ATTEMPTS = 5
_LARGEST_COPY = 5 * 10**9  # bytes that S3 copies in one request
_UNUSABLE_PATH_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)


@dataclass(frozen=True)
class Location:
    """The address of a file or folder, with the operations that work on any storage."""

    text: str  # an absolute path, or a URI

    @classmethod
    def of(cls, text: str | os.PathLike[str]) -> "Location":
        text = os.fspath(text)
        if text.startswith("file://"):
            text = unquote(urlsplit(text).path)
        if "://" not in text:
            return cls(str(Path(text).expanduser().resolve()))
        path, mark, query = text.partition("?")
        return cls(path.rstrip("/") + mark + query)

    def __str__(self) -> str:
        return self.text

    def __fspath__(self) -> str:
        assert self.is_local
        return self.text

    def __truediv__(self, name: str) -> "Location":
        if self.is_local:
            return Location(str(Path(self.text, name)))
        path, mark, query = self.text.partition("?")
        return Location(f"{path}/{quote(name, safe='/=@,()')}{mark}{query}")

    @property
    def is_local(self) -> bool:
        return "://" not in self.text

    @property
    def name(self) -> str:
        if self.is_local:
            return Path(self.text).name
        path = self.text.partition("?")[0]
        return unquote(path.rpartition("/")[2])

    @property
    def parent(self) -> "Location":
        if self.is_local:
            return Location(str(Path(self.text).parent))
        path, mark, query = self.text.partition("?")
        return Location(path.rpartition("/")[0] + mark + query)

    def info(self) -> fs.FileInfo:
        return self._retry(lambda filesystem, path: filesystem.get_file_info(path))

    def exists(self) -> bool:
        return self.info().type != fs.FileType.NotFound

    def is_dir(self) -> bool:
        return self.info().type == fs.FileType.Directory

    def is_link(self) -> bool:
        return self.is_local and Path(self).is_symlink()

    def is_within(self, places: Iterable["Location"]) -> bool:
        """Returns whether this location is one of `places` or inside one, however their paths are spelled."""
        alike = [place for place in places if place.is_local == self.is_local]
        if not self.is_local:  # a server has many names, so only the kind of storage and the path are compared
            return any(self._key().is_relative_to(place._key()) for place in alike)
        real = Path(os.path.realpath(self))
        return not _inodes(alike).isdisjoint(_inodes([real, *real.parents]))

    def listing(self, recursive: bool = False) -> dict[str, fs.FileInfo]:
        """Returns the files and subfolders by their paths inside this folder, or nothing if it is missing."""

        def read(filesystem: fs.FileSystem, path: str) -> dict[str, fs.FileInfo]:
            # On GCS, pyarrow lists a subfolder only if it has a marker object, so the files' paths must show them.
            is_deep = recursive or filesystem.type_name == "gcs"
            found = _list(filesystem, fs.FileSelector(path, allow_not_found=True, recursive=is_deep))
            named = {info.path[len(path) :].strip("/"): info for info in found}
            implied = {str(folder) for name in named for folder in PurePosixPath(name).parents[:-1]}
            return {name: fs.FileInfo(f"{path}/{name}", fs.FileType.Directory) for name in implied} | named

        entries = sorted(self._retry(read).items())
        return {name: info for name, info in entries if name and (recursive or "/" not in name)}

    def file_sizes(self) -> dict[str, int]:
        """Returns the size of every file under this folder, by its path inside the folder."""
        return {name: info.size for name, info in self.listing(recursive=True).items() if info.is_file}

    def read_with(self, read: Callable[[pa.NativeFile], T]) -> T:
        """Calls `read` with the open, seekable file, and retries if storage fails."""

        def attempt(filesystem: fs.FileSystem, path: str) -> T:
            with filesystem.open_input_file(path) as file:
                return read(file)

        return self._retry(attempt)

    def read_bytes(self) -> bytes:
        return self.read_with(lambda file: file.read())

    def open_to_write(self) -> Any:
        """Returns a local file or an `Upload`. Unlike `write_with`, the write is not atomic."""
        if self.is_local:
            Path(self).parent.mkdir(parents=True, exist_ok=True)
            return Path(self).open("wb")
        return self._retry(Upload)

    def write_with(self, write: Callable[[BinaryWriter], T]) -> T:
        """Calls `write` with a binary stream, and retries if storage fails. The file appears atomically."""
        if self.is_local:
            with replacing(Path(self)) as partial, partial.open("wb") as file:
                return write(file)

        def attempt(filesystem: fs.FileSystem, path: str) -> T:
            stream = Upload(filesystem, path)
            try:
                result = write(stream)
            except BaseException:  # pyarrow has no way to abandon an upload
                with suppress(OSError):
                    stream.close()
                    filesystem.delete_file(path)
                raise
            stream.close()
            return result

        return self._retry(attempt)

    def write_bytes(self, content: bytes) -> None:
        self.write_with(lambda stream: stream.write(content))

    def upload(self, source: Path) -> None:
        def copy(stream: BinaryWriter) -> None:
            with source.open("rb") as file:
                shutil.copyfileobj(file, stream, _COPY_BYTES)

        self.write_with(copy)

    def download(self, target: Path) -> None:
        def copy(file: pa.NativeFile) -> None:
            with replacing(target) as partial, partial.open("wb") as stream:
                shutil.copyfileobj(file, stream, _COPY_BYTES)

        self.read_with(copy)

    def download_once(self, copy: Path) -> Path:
        """Downloads the file unless `copy` exists. One of the node's processes does so while the others wait."""
        copy.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(copy.with_name(f".{copy.name}.lock")):
            if not copy.exists():
                self.download(copy)
        return copy

    def on_this_node(self) -> Path:
        """Returns the file itself, or a copy that all of this node's processes and runs share."""
        return Path(self) if self.is_local else self.download_once(self.copy_path())

    def copy_path(self) -> Path:
        """Returns the path of this node's cached copy, which differs for each version of the object."""
        version = self.read_with(lambda file: (self.text, file.size(), sorted(file.metadata().items())))
        stamp = repr((version, self.info().mtime_ns))
        return node_cache() / hashlib.sha256(stamp.encode()).hexdigest()[:32] / self.name

    def move(self, target: "Location") -> None:
        """Renames the file, in place of any at `target`. In object storage, that is a copy and a deletion."""
        if self.is_local:
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            Path(self).replace(target)
            return
        if self.info().size < _LARGEST_COPY:
            self._retry(lambda filesystem, path: filesystem.copy_file(path, target.opened()[1]))
        else:
            self.read_with(target._fill_from)
        self.delete()

    @contextmanager
    def replacing_file(self) -> Iterator["Location"]:
        """Yields a file to write, which replaces this one unless the block raises."""
        partial = self.parent / _partial(Path(self.name)).name
        try:
            yield partial
            partial.move(self)
        except BaseException:
            with suppress(OSError):
                partial.delete()
            raise

    @contextmanager
    def replacing_folder(self, before_commit: Callable[[Path], None], check: Callable[[], None]) -> Iterator[Path]:
        """Yields a local folder to fill, which then replaces this one. Either callback may raise to prevent that.

        Objects can't be renamed, so they are uploaded one by one, with a `check` before each. A model's config goes
        last, since nothing loads the folder without it.
        """
        beside = Path(self.parent) if self.is_local else node_cache()
        if self.is_local:
            for leftover in beside.glob(f".{self.name}.*.partial"):
                shutil.rmtree(leftover, ignore_errors=True)
        partial = _partial(beside / self.name)
        replaced = _partial(beside / self.name)
        partial.mkdir(parents=True)
        try:
            yield partial
            before_commit(partial)
            if self.is_local:
                if self.exists():
                    Path(self).rename(replaced)
                partial.rename(self)
                return
            names = Location.of(partial).file_sizes()
            for name in self.file_sizes().keys() - names:
                (self / name).delete()
            for name in sorted(names, key=lambda name: name in ("config.json", "adapter_config.json")):
                check()
                (self / name).upload(partial / name)
        finally:
            for folder in (partial, replaced):
                shutil.rmtree(folder, ignore_errors=True)

    def delete(self) -> None:
        """Deletes the file, or the folder and its contents, if it exists."""

        def remove(filesystem: fs.FileSystem, path: str) -> None:
            with suppress(FileNotFoundError):
                is_dir = filesystem.get_file_info(path).type == fs.FileType.Directory
                delete = filesystem.delete_dir if is_dir else filesystem.delete_file
                delete(path)

        self._retry(remove)

    def opened(self) -> tuple[fs.FileSystem, str]:
        """Returns pyarrow's file system, and this location's path in it."""
        if self.is_local:
            return fs.LocalFileSystem(), self.text
        path, mark, query = self.text.partition("?")
        scheme, _, rest = path.partition("://")
        bucket, _, key = rest.partition("/")
        if scheme in ("gs", "gcs") and "retry_limit_seconds" not in query:  # or each try could last 15 minutes
            mark = "?"
            query = f"{query}&retry_limit_seconds=30" if query else "retry_limit_seconds=30"
        try:
            # Each kind of storage puts something else before a key: a bucket, a container, a slash or nothing.
            filesystem, sample = _filesystem(f"{scheme}://{bucket}/key{mark}{query}")
        except pa.ArrowException as error:
            raise OSError(str(error)) from None
        root = sample.removesuffix("key")
        if key:
            return filesystem, root + unquote(key)
        return filesystem, root.rstrip("/") or root

    def _fill_from(self, file: pa.NativeFile) -> None:
        def copy(stream: BinaryWriter) -> None:
            file.seek(0)
            shutil.copyfileobj(file, stream, _COPY_BYTES)

        self.write_with(copy)

    def _key(self) -> PurePosixPath:
        filesystem, path = self.opened()
        return PurePosixPath(f"{filesystem.type_name}/{path}")

    def _retry(self, action: Callable[[fs.FileSystem, str], T]) -> T:
        """Calls `action` with the file system and the path, and retries if object storage fails."""
        filesystem, path = self.opened()
        try:
            if self.is_local:
                return action(filesystem, path)
            retry = Retrying(
                retry=retry_if_exception(_may_be_transient),
                wait=wait_chain(*map(wait_fixed, _PAUSES)),
                stop=stop_after_attempt(len(_PAUSES) + 1),
                reraise=True,
            )
            return retry(action, filesystem, path)
        except pa.ArrowInvalid as error:
            raise OSError(str(error)) from None


_filesystem = cache(fs.FileSystem.from_uri)


def _may_be_transient(error: BaseException) -> bool:
    return isinstance(error, OSError) and not isinstance(error, FileNotFoundError)


def _list(filesystem: fs.FileSystem, selector: fs.FileSelector) -> list[fs.FileInfo]:
    """Lists again if a subfolder vanishes meanwhile, as when a running run deletes an old checkpoint."""
    for _ in range(_LISTING_ATTEMPTS - 1):
        with suppress(FileNotFoundError):
            return filesystem.get_file_info(selector)
    return filesystem.get_file_info(selector)


def _inodes(paths: Iterable[os.PathLike[str]]) -> set[tuple[int, int]]:
    """Identifies each file or folder that exists, through links, second mounts and names in another case."""
    found = set()
    for path in paths:
        with suppress(OSError):
            status = Path(path).stat()
            found.add((status.st_dev, status.st_ino))
    return found


def cause_of(error: OSError) -> str:
    """Returns a short description of the error, for a message."""
    return os.strerror(error.errno) if error.errno and error.errno != errno.EIO else first_line(error)


@contextmanager
def storage_errors(location: Location, who: str = "") -> Iterator[None]:
    """Turns an `OSError` into `JobError` for an unusable folder, or `RunError` for full or unreachable storage."""
    try:
        yield
    except OSError as error:
        problem = f"storage: {who}can't use {location} ({cause_of(error)})"
        if location.is_local and error.errno in _UNUSABLE_PATH_ERRNOS:
            raise JobError(f"{problem}; check its permissions, or choose another.") from None
        raise RunError(f"{problem}; check its space and your access to it, then run the command again.") from None


def node_cache() -> Path:
    """Returns the folder that this node's processes share for downloads and other copies."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "raytrain"


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write, which atomically replaces `path` once it is synced to disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _partial(path)
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
