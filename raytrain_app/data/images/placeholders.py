"""Passes a message's images through a chat template, which writes a placeholder for each."""

import re
from collections.abc import Sequence
from typing import Any

from raytrain_app.data.chat.messages import IMAGE_MARK, IMAGES, MASKED, ChatImage, Message
from raytrain_app.data.rows import UnfitJob
from raytrain_app.data.tokenize.vocabulary import as_plain_text
from raytrain_app.errors import counted

TYPED_MARK = "<image>"  # stands for an image in a prompt, as in LLaVA's and LLaMA-Factory's data


def content_parts(content: str) -> list[dict[str, str]]:
    """Splits a message's marked content into the text and image parts that a template reads."""
    parts = []
    for piece in re.split(f"({IMAGE_MARK})", content):
        if piece == IMAGE_MARK:
            parts.append({"type": "image"})
        elif piece:
            parts.append({"type": "text", "text": piece})
    return parts


def shown_images(messages: list[Message]) -> list[ChatImage]:
    """Returns the images that the messages' content has marks for. Raises if the job did not read them."""
    images = []
    for message in messages:
        if IMAGES in message:
            marks = message["content"].count(IMAGE_MARK)  # there are none if a marker has replaced the content
            images += message[IMAGES][:marks]
    if not all(isinstance(image, ChatImage) for image in images):
        raise UnfitJob(
            "a message has a part of type 'image', and this job trains only on text; use a vision-language model "
            "with model.vision: frozen, or set model.vision: none to leave the images out."
        )
    return images


def with_plain_tokens(reply: Message, tokens: Sequence[str]) -> Message:
    """Marks these tokens as ordinary text. Each is marked in two pieces, so that it is not taken for a placeholder."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(plain, value))
        if isinstance(value, str):
            for token in tokens:
                value = value.replace(token, as_plain_text(token[0]) + as_plain_text(token[1:]))
        return value

    marked = plain(reply)
    if MASKED in reply:  # the marks move the characters after them
        content = reply["content"]
        marked[MASKED] = [(len(plain(content[:start])), len(plain(content[:stop]))) for start, stop in reply[MASKED]]
    return marked


def expand_placeholders(text: str, images: list[ChatImage]) -> str:
    """Replaces each image's placeholder, as the processor does before it tokenises."""
    first, *rest = text.split(images[0].placeholder)
    if len(rest) != len(images):
        raise UnfitJob(
            f"the chat template writes {images[0].placeholder} {counted(len(rest), 'time')} for "
            f"{counted(len(images), 'image')}; take it out of any prompt that also has image parts, set "
            "data.chat_template to the model's own, or move the images into the user's messages."
        )
    return first + "".join(image.expansion + after for image, after in zip(images, rest, strict=True))
