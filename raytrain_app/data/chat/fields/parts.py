"""The fields of a message's content parts, of which only the text or the image reaches the chat template."""

from collections.abc import Iterator
from typing import Any

from raytrain_app.data.chat.fields.unused import MEDIA, MEDIA_TYPES, Unused, leftovers
from raytrain_app.data.chat.messages import REASONING_KEYS, WEIGHT_KEYS, holds_nothing, image_in_part, is_image_part

TEXT_TYPES = ("text", "input_text", "output_text")


def text_key(part: dict[str, Any]) -> str | None:
    """Returns the key under which a part of text, reasoning or refusal has its text, or None for any other part."""
    kind = part.get("type", "text")
    if kind in TEXT_TYPES:
        return "text" if "text" in part else "value"
    if kind in (*REASONING_KEYS, "refusal"):
        return next((key for key in (kind, "text", "value") if part.get(key)), kind)
    return None


def unused_in_parts(parts: list[dict[str, Any]]) -> Iterator[Unused]:
    for part in parts:
        if is_image_part(part):
            yield from _unused_in_image(part)
            continue
        yield from leftovers("part", part, ("type", text_key(part) or "", *WEIGHT_KEYS))


def media_in_data(items: list[dict[str, Any]]) -> Iterator[Unused]:
    """Yields the media parts of a tool's result, which would otherwise be written out as JSON."""
    are_parts = any(item.get("type") in TEXT_TYPES for item in items)
    for item in items:
        kind = item.get("type")
        if kind in MEDIA_TYPES and kind != "file" and (are_parts or kind in item):  # a tool may well list files
            yield Unused(f"part.{kind}", MEDIA)


def _unused_in_image(part: dict[str, Any]) -> Iterator[Unused]:
    image = image_in_part(part)
    used = ["type", *WEIGHT_KEYS]
    for key in part.keys() - used:
        if image_in_part({name: value for name, value in part.items() if name != key}) != image:
            used.append(key)
    for field in leftovers("part", part, used):
        key = field.name.removeprefix("part.")
        is_a_copy = not holds_nothing(image) and part.get(key) == image
        if key == "text":
            yield Unused(field.name, "holds text in an image's part; move it to a part of type text")
        else:
            yield Unused(field.name) if is_a_copy else field
    if isinstance(image, dict) and "url" in image:  # OpenAI's form, which may also have a `detail`
        yield from leftovers("part", image, ("url",))
