"""Passes a message's images through a chat template, which writes a placeholder for each."""

import re

from raytrain_app.data.chat.messages import IMAGE_MARK, IMAGES, ChatImage, Message
from raytrain_app.data.rows import UnfitJob
from raytrain_app.errors import counted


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
            "a message has a part of type 'image', and this job trains only on text; remove the part, or use the "
            "objective sft, a vision-language model and model.vision: frozen."
        )
    return images


def expand_placeholders(text: str, images: list[ChatImage]) -> str:
    """Replaces each image's placeholder, as the processor does before it tokenises."""
    first, *rest = text.split(images[0].placeholder)
    if len(rest) != len(images):
        raise UnfitJob(
            f"the chat template writes {images[0].placeholder} {counted(len(rest), 'time')} for "
            f"{counted(len(images), 'image')}; set data.chat_template to the model's own, or move the images into "
            "the user's messages."
        )
    return first + "".join(image.expansion + after for image, after in zip(images, rest, strict=True))
