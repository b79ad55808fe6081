"""Takes the traces of a row's images out of its text, for a job that has chosen to train without them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from raytrain_app.config.schema.data import DataSection
from raytrain_app.data.chat.messages import IMAGE_MARK, IMAGES, Chat, Message
from raytrain_app.data.formats.forms import Content, PromptCompletion
from raytrain_app.data.images import references
from raytrain_app.data.images.placeholders import TYPED_MARK
from raytrain_app.data.rows import BadRow, folded, is_null
from raytrain_app.data.tokenize.vocabulary import Vocabulary
from raytrain_app.run.migrations.rules import leaves_out_image_marks

_COLUMNS = (*references.CLASSIFIER_COLUMNS, "image_url")
_MARK = re.compile(rf"\n{TYPED_MARK}\Z|{TYPED_MARK}\n?")  # LLaVA's data gives the mark a line of its own


def without_images(content: Content, columns: Mapping[str, Any], data: DataSection, vocabulary: Vocabulary) -> Content:
    """Returns the content without the image parts and the typed marks of the images that the job leaves out.

    The job leaves out all images with `model.vision: none`, and those of a column with `data.ignore`.
    """
    is_chosen = vocabulary.leaves_out_images or data.ignore
    if not (is_chosen and leaves_out_image_marks(vocabulary.tokenisation)):
        return content
    has_parts = vocabulary.leaves_out_images and isinstance(content, Chat) and bool(content.images)
    has_marks = any(TYPED_MARK in text for text in _prompt_texts(content))
    if not (has_parts or (has_marks and _has_a_left_out_column(columns, data, vocabulary))):
        return content
    changed = _without_marks(content, has_parts)
    if not any(map(str.strip, _prompt_texts(changed, roles=("user",)))):
        raise BadRow("the prompt has nothing but images, and the job leaves them out; add a text, or remove the row.")
    return changed


def _has_a_left_out_column(columns: Mapping[str, Any], data: DataSection, vocabulary: Vocabulary) -> bool:
    """Tells whether the row's marks stand for images. An ignored column is not looked at, so it counts in every row."""
    if any(folded(name) in _COLUMNS for name in data.ignore or ()):
        return True
    if not vocabulary.leaves_out_images:
        return False
    if data.image:
        return bool(references.in_column(columns, data.image, ()))
    cells = [value for name, value in columns.items() if folded(name) in _COLUMNS]
    return any(not is_null(value) and value not in ("", [], "[]") for value in cells)


def _prompt_texts(content: Content, roles: tuple[str, ...] = ("system", "developer", "user", "tool")) -> list[str]:
    if isinstance(content, Chat):
        return [message["content"] for message in content.messages if message["role"] in roles]
    if isinstance(content, PromptCompletion):
        return [content.prompt]
    return [content] if isinstance(content, str) else []


def _without_marks(content: Content, has_parts: bool) -> Content:
    def cleaned(message: Message) -> Message:
        if message["role"] == "assistant":  # a mark in a reply is text
            return message
        kept = message | {"content": _MARK.sub("", message["content"])}
        if has_parts and kept.pop(IMAGES, None):
            kept["content"] = kept["content"].replace(IMAGE_MARK, "")
        return kept

    if isinstance(content, Chat):
        return content.with_messages(list(map(cleaned, content.messages)))
    if isinstance(content, PromptCompletion):
        return replace(content, prompt=_MARK.sub("", content.prompt))
    assert isinstance(content, str)
    return _MARK.sub("", content)
