"""Finds the images that a row names or holds, in a column of their own or among the parts of its messages."""

import base64
import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from raytrain_app.config.schema.data import SourceSection
from raytrain_app.data.chat.messages import image_in_part, is_image_part
from raytrain_app.data.chat.reading import unpacked
from raytrain_app.data.formats import meanings
from raytrain_app.data.formats.forms import Forms
from raytrain_app.data.formats.templates import field_of
from raytrain_app.data.rows import BadRow, Cells, is_null

Reference = str | bytes  # a path or a URI, or the file's own bytes

COLUMNS = meanings.IMAGES
CLASSIFIER_COLUMNS = meanings.CLASSIFIED_IMAGES


def with_images_of(forms: Forms, source: SourceSection) -> Forms:
    """Returns the forms, with any keys by which another source says where its images are."""
    keys = source.model_dump(include={"image", "image_root"}, exclude_none=True)
    changed = copy.copy(forms)
    changed.data = forms.data.model_copy(update=keys)
    return changed


def in_column(columns: Mapping[str, Any], named: str | None, usual: tuple[str, ...]) -> list[Reference]:
    """Returns the images in the column that `data.image` has `named`, or else in the first of the `usual` ones."""
    if named:
        value = field_of("data.image", columns, named.strip().removeprefix("{").removesuffix("}"))
    else:
        cells = Cells(columns)
        value = next((cells[name] for name in usual if cells[name] is not None), None)
    if isinstance(value, str) and value.startswith(('["', "[]")):  # a list in a table's cell
        value = unpacked("the list of images", value)
    values = value if isinstance(value, list) else [value]
    return [reference_in(each) for each in values if not is_null(each) and each != ""]


def in_row(columns: Mapping[str, Any], named: str | None, usual: tuple[str, ...]) -> list[Reference]:
    """Returns all of a row's images. What is wrong with the row is left for its encoder to report."""
    found: list[Reference] = []
    with suppress(BadRow):
        found += in_column(columns, named, usual)
    for value in columns.values():
        with suppress(BadRow):
            found += map(reference_in, _in_parts(value))
    return found


def reference_in(value: Any) -> Reference:
    """Reads an image as `datasets` stores it, as a data URL, or as a path."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, str) and value.startswith("data:image/"):
        try:
            return base64.b64decode(value.partition("base64,")[2])
        except ValueError:
            raise BadRow("the data URL of an image is not base64; encode the file again.") from None
    if not isinstance(value, str | bytes) or not value:
        raise BadRow(f"the image is given as {value!r:.40}; give its path, or the bytes of its file.")
    return value


def _in_parts(messages: Any) -> Iterator[Any]:
    """Yields the images of a value's messages. It may be JSON text, one message, or an object that holds a chat."""
    if isinstance(messages, str) and messages.lstrip()[:1] in ("[", "{") and "image" in messages:
        messages = unpacked("", messages)
    if isinstance(messages, dict):
        for value in messages.values():
            with suppress(BadRow):
                yield from _in_parts(value)
        messages = [messages]
    if not (isinstance(messages, list) and messages and isinstance(messages[0], dict)):
        return
    for message in messages:
        if not isinstance(message, dict):
            continue
        for parts in message.values():
            if isinstance(parts, list):
                given = [image_in_part(part) for part in parts if is_image_part(part)]
                yield from filter(None, given)
