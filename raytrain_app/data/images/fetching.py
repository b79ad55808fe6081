"""Reads the image files that rows name."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from raytrain_app.data.formats.forms import Forms
from raytrain_app.data.images import references
from raytrain_app.data.images.reach import OutOfReach, Reach, name_of
from raytrain_app.data.images.references import Reference
from raytrain_app.data.readers import Data
from raytrain_app.data.rows import BadRow, Columns, Row
from raytrain_app.errors import JobError
from raytrain_app.storage.location import Location, cause_of

MAX_BYTES = 64 << 20
MAX_ROW_BYTES = 256 << 20
_ROWS_AT_ONCE = 32
_THREADS = 16


class WithImages(Columns):
    """A row's columns, with the bytes of each file that they name, or the reason why it can't be had."""

    files: dict[str, bytes | BadRow]


def content_of(columns: Mapping[str, Any], reference: Reference) -> tuple[bytes, str]:
    """Returns the bytes of one of the row's images, and its name in messages."""
    if isinstance(reference, bytes):
        return reference, "the image"
    found = columns.files[reference] if isinstance(columns, WithImages) else _read(reference, Reach.of_typed_paths())
    if isinstance(found, BadRow):
        raise found
    return found, name_of(reference)


def with_images(data: Data, rows: Iterable[Row], forms: Forms, usual: tuple[str, ...]) -> Iterator[Row]:
    """Yields the rows of one source with their images, of which only a few rows' are held at a time."""

    def fetched(item: tuple[Row, list[str], Reach]) -> Row:
        row, paths, reach = item
        columns = WithImages(row.columns)
        columns.files = _read_all(paths, reach)
        size = sum(len(content) for content in columns.files.values() if isinstance(content, bytes))
        return replace(row, columns=columns, size=row.size + size)

    items = _with_paths(data, rows, forms, usual)
    while some := list(islice(items, _ROWS_AT_ONCE)):
        _, _, first_reach = some[0]
        if all(root.is_local for root in first_reach.roots):
            yield from map(fetched, some)
            continue
        with ThreadPoolExecutor(_THREADS) as pool:
            done = list(pool.map(fetched, some))
        yield from done


def files_named(
    data: Data, forms: Iterable[Forms], usual: tuple[str, ...], is_strict: bool = False
) -> Iterator[tuple[str, Location]]:
    """Yields each path in the rows that may be read, with its file. If `is_strict`, a path out of reach raises."""
    for rows, each in zip(data.rows_by_source(), forms, strict=True):
        for row, paths, reach in _with_paths(data, rows, each, usual):
            for path in paths:
                try:
                    yield path, reach.located(path)
                except BadRow as error:
                    if is_strict and isinstance(error, OutOfReach):
                        raise JobError(f"{row.place}: {error}") from None


def stamp_of(data: Data, forms: Iterable[Forms], usual: tuple[str, ...]) -> str:
    """Returns a hash that changes when any of the image files does, without reading them."""
    digest = hashlib.sha256()
    listing = lru_cache(4096)(Location.listing)  # a request for each folder, not each file
    for _, file in files_named(data, forms, usual):
        with suppress(OSError, KeyError, ValueError):
            info = file.info() if file.is_local else listing(file.parent)[file.name]
            digest.update(repr((file.text, info.size, info.mtime_ns)).encode())
    return digest.hexdigest()


def _with_paths(
    data: Data, rows: Iterable[Row], forms: Forms, usual: tuple[str, ...]
) -> Iterator[tuple[Row, list[str], Reach]]:
    """Yields each row with its images' paths, and the folders that they may be in."""
    reach_of = lru_cache(1)(Reach.of_rows)
    for row in rows:
        found = references.in_row(row.columns, forms.data.image, usual)
        paths = [each for each in found if isinstance(each, str)]
        yield row, paths, reach_of(data.folder, forms.data.image_root)


def _read_all(paths: list[str], reach: Reach) -> dict[str, bytes | BadRow]:
    """Reads a row's files, up to the limit. A file counts each time it is named, since the tokens hold every copy."""
    files: dict[str, bytes | BadRow] = {}
    size = 0
    for path in paths:
        if path not in files:
            files[path] = _read(path, reach)
        content = files[path]
        if isinstance(content, bytes):
            size += len(content)
        if size > MAX_ROW_BYTES:
            limit = f"a row's image files may add up to {MAX_ROW_BYTES >> 20} MiB at most"
            return dict.fromkeys(paths, BadRow(f"{limit}; scale them down, or split the row."))
    return files


def _read(path: str, reach: Reach) -> bytes | BadRow:
    try:
        file = reach.located(path)
        if file.is_local and not Path(file).is_file():
            if Path(path).is_absolute():
                return BadRow(f"there is no file for {name_of(path)}; mend the path.")
            return BadRow(
                f"there is no file for {name_of(path)} in {reach.roots[0]}; mend the path, or set data.image_root."
            )
        content = file.read_with(lambda opened: opened.read() if opened.size() <= MAX_BYTES else None)
    except BadRow as error:
        return error
    except (FileNotFoundError, ValueError):
        return BadRow(f"there is no file for {name_of(path)}; mend the path, or set data.image_root.")
    except OSError as error:  # the row is not at fault, so it must not be skipped
        raise JobError(f"data: can't read {name_of(path)} ({cause_of(error)}); check your access to it.") from None
    if content is None:
        return BadRow(f"{name_of(path)} is larger than the limit of {MAX_BYTES >> 20} MiB; scale it down.")
    return content
