"""A chat, as chat templates expect it. `reading.py` converts the formats of other trainers to this one."""

from dataclasses import dataclass, field, replace
from typing import Any

Message = dict[str, Any]

REASONING = "reasoning_content"
MASKED = "masked_characters"  # the ranges of a reply's content that are not targets
IMAGES = "image_parts"  # a message's images, in the order of the marks in its content
IMAGE_MARK = "\ufdd2"  # Unicode reserves this character for a program's internal use

_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "path", "url", "value", "image_path", "bytes")


@dataclass(frozen=True)
class ChatImage:
    """An image that has been read. Before that, `IMAGES` holds whatever the row gave for it."""

    content: bytes = field(repr=False)
    placeholder: str  # what the chat template writes for it
    expansion: str  # what the processor puts in the placeholder's place
    tokens: int  # the image tokens in the expansion


@dataclass(frozen=True)
class Chat:
    """A normalised chat: every message has a role and text, and every tool call's arguments are an object."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    arguments: dict[str, Any] = field(default_factory=dict)  # this row's values for the template's variables

    @property
    def trained_turns(self) -> list[int]:
        return [turn for turn, message in enumerate(self.messages) if is_trained(message)]

    @property
    def images(self) -> list[Any]:
        return [image for message in self.messages for image in message.get(IMAGES, ())]

    def with_messages(self, messages: list[Message]) -> "Chat":
        return Chat(messages, self.tools, self.arguments)

    def until(self, turn: int, *then: Message) -> "Chat":
        """Returns the messages before `turn`, followed by `then`."""
        return self.with_messages([*self.messages[:turn], *then])

    def with_system(self, system: str | None) -> "Chat":
        """Prepends the system message, unless the chat has its own."""
        if not system or self.messages[0]["role"] in ("system", "developer"):
            return self
        return replace(self, messages=[{"role": "system", "content": system}, *self.messages])


def is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _IMAGE_TYPES


def image_in_part(part: dict[str, Any]) -> Any:
    """Returns what a part gives for its image, or None if it stands for the next one in the row's column."""
    source = part.get("source")
    if isinstance(source, dict):  # as in Anthropic's messages
        part = {"url": source.get("url"), "base64": source.get("data")} | part
    given = next(filter(None, map(part.get, _IMAGE_KEYS)), None)
    encoded = part.get("base64")
    if given or not isinstance(encoded, str) or not encoded:
        return given
    return encoded if encoded.startswith("data:") else f"data:image/*;base64,{encoded}"


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def shape_of(message: Message) -> tuple[object, ...]:
    """Returns what a template's branches usually depend on: the role, and which parts the message has."""
    parts = (bool(message["content"]), REASONING in message, len(message.get("tool_calls", ())), IMAGES in message)
    return message["role"], is_trained(message), *parts


def without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != REASONING}


def with_arguments(call: dict[str, Any], arguments: Any) -> dict[str, Any]:
    return {**call, "function": {**call["function"], "arguments": arguments}}
