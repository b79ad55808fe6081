"""Reads the image files that rows name. A row can reach only the storage that its own file, or the job, names."""

import hashlib
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from raytrain_app.data.forms import Forms
from raytrain_app.data.images import references
from raytrain_app.data.images.references import Reference
from raytrain_app.data.rows import BadRow, Row, UnfitJob
from raytrain_app.data.sources import Data
from raytrain_app.job.errors import JobError
from raytrain_app.job.location import Location, cause_of

MAX_BYTES = 64 << 20
_ROWS_AT_ONCE, _THREADS = 32, 16


class WithImages(dict[str, Any]):
    """A row's columns, with the bytes of each file that they name, or the reason why it can't be had."""

    files: dict[str, bytes | BadRow]


def content_of(columns: Mapping[str, Any], reference: Reference) -> tuple[bytes, str]:
    """Returns the bytes of one of the row's images, and its name in messages."""
    if isinstance(reference, bytes):
        return reference, "the image"
    found = columns.files[reference] if isinstance(columns, WithImages) else _read(reference, [Location.of(".")])
    if isinstance(found, BadRow):
        raise found
    return found, _name(reference)


def with_images(data: Data, rows: Iterable[Row], forms: Forms, usual: tuple[str, ...]) -> Iterator[Row]:
    """Yields the rows of one source with their images, of which only a few rows' are held at a time."""

    def fetched(item: tuple[Row, list[str], list[Location]]) -> Row:
        row, paths, roots = item
        columns = WithImages(row.columns)
        columns.files = {path: _read(path, roots) for path in paths}
        size = sum(len(content) for content in columns.files.values() if isinstance(content, bytes))
        return replace(row, columns=columns, size=row.size + size)

    items = _with_paths(data, rows, forms, usual)
    while some := list(islice(items, _ROWS_AT_ONCE)):
        if all(root.is_local for root in some[0][2]):
            yield from map(fetched, some)
            continue
        with ThreadPoolExecutor(_THREADS) as pool:
            done = list(pool.map(fetched, some))
        yield from done


def files_named(data: Data, forms: Iterable[Forms], usual: tuple[str, ...]) -> Iterator[tuple[str, Location]]:
    """Yields each path in the rows that may be read, with its file."""
    for rows, each in zip(data.rows_by_source(), forms, strict=True):
        for _, paths, roots in _with_paths(data, rows, each, usual):
            for path in paths:
                with suppress(BadRow):
                    yield path, _located(path, roots)


def stamp_of(data: Data, forms: Iterable[Forms], usual: tuple[str, ...]) -> str:
    """Returns a hash that changes when any of the image files does, without reading them."""
    digest, listing = hashlib.sha256(), lru_cache(4096)(Location.listing)  # a request for each folder, not each file
    for _, file in files_named(data, forms, usual):
        with suppress(OSError, KeyError, ValueError):
            info = file.info() if file.is_local else listing(file.parent)[file.name]
            digest.update(repr((file.text, info.size, info.mtime_ns)).encode())
    return digest.hexdigest()


def _with_paths(
    data: Data, rows: Iterable[Row], forms: Forms, usual: tuple[str, ...]
) -> Iterator[tuple[Row, list[str], list[Location]]]:
    """Yields each row with its images' paths, and the folders that they may be in. A relative path is in the first."""
    root = forms.data.image_root
    if root and root.lower().startswith(("http:", "https:")):
        raise JobError("data.image_root: this is a web address; download the images, and give their folder.")
    named = [Location.of(root)] if root else []
    for row in rows:
        paths = [each for each in references.in_row(row.columns, forms.data.image, usual) if isinstance(each, str)]
        yield row, paths, [*named, *filter(None, [data.folder])]


def _read(path: str, roots: list[Location]) -> bytes | BadRow:
    try:
        file = _located(path, roots)
        if file.is_local and not Path(file).is_file():
            place = "" if Path(path).is_absolute() else f" in {roots[0]}; mend the path, or set data.image_root"
            return BadRow(f"there is no file for {_name(path)}{place or '; mend the path'}.")
        content = file.read_with(lambda opened: opened.read() if opened.size() <= MAX_BYTES else None)
    except BadRow as error:
        return error
    except (FileNotFoundError, ValueError):
        return BadRow(f"there is no file for {_name(path)}; mend the path, or set data.image_root.")
    except OSError as error:  # the row is not at fault, so it must not be skipped
        raise JobError(f"data: can't read {_name(path)} ({cause_of(error)}); check your access to it.") from None
    if content is None:
        return BadRow(f"{_name(path)} is larger than the limit of {MAX_BYTES >> 20} MiB; scale it down.")
    return content


def _located(path: str, roots: list[Location]) -> Location:
    if path.lower().lstrip().startswith(("http:", "https:", "ftp:")):
        raise UnfitJob(f"{_name(path)} is a web address, which is never fetched; download it, and give its path.")
    if len(path) > 4096 or "\0" in path:
        raise BadRow(f"{_name(path)} is not a path; give a path, or a data URL such as data:image/png;base64,...")
    path = unquote(path.removeprefix("file://")) if path.startswith("file://") else path.strip()
    if "://" in path:
        address, _, query = path.partition("?")
        for own, mark, own_query in (root.text.partition("?") for root in roots if not root.is_local):
            if address.split("/")[:3] == own.split("/")[:3] and query in ("", own_query) and "/../" not in address:
                return Location(address + mark + own_query)
    elif path.startswith("/"):
        if any(root.is_local for root in roots):
            return Location(path)
    elif roots and roots[0].is_local:
        file = Location(posixpath.normpath(f"{roots[0]}/{path}")) if path.startswith("../") else roots[0] / path
        return file if "\\" not in path or file.exists() else roots[0] / path.replace("\\", "/")
    elif roots:
        own, mark, query = roots[0].text.partition("?")
        *bucket, folder = f"{own}/".split("/", 3)
        inside = posixpath.normpath(folder + quote(path.replace("\\", "/")))
        if not inside.startswith(".."):
            return Location("/".join([*bucket, inside]) + mark + query)
    raise UnfitJob(
        f"{_name(path)} is outside the data's own storage; if you trust the data, set data.image_root to the folder "
        "or bucket that holds the images."
    )


def _name(path: str) -> str:
    """Leaves out a URI's query and login, which may be secrets."""
    scheme, mark, rest = path.partition("://")
    host, slash, inside = rest.partition("?")[0].partition("/")
    return f"the image {scheme + mark + host.rpartition('@')[2] + slash + inside:.200}"
