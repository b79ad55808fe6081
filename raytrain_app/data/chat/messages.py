"""A chat, as chat templates expect it. `reading.py` converts the formats of other trainers to this one."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raytrain_app.data.chat.fields.unused import Unused

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")  # a template may have others
REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "reasoning", "thinking")
WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale", "train", "training", "loss")
CALL_KEYS = ("id", "type", "function")
FUNCTION_KEYS = ("name", "arguments")
IN_PROMPT = "is_in_the_prompt"  # marks a row's message that is never trained, before the message is read

# Notes on how a message was given. No template sees them.
GIVEN_ROLE = "given_role"  # the row's own word for the role `tool`
REASONING_SOURCE = "reasoning_source"  # the name of the field that held the reasoning
WEIGHTS = "given_weights"  # the name and the value of each weight of the message and its parts
NO_TEXT = "has_no_text"  # the error to raise, unless the template writes another of the message's fields
REFUSAL = "is_a_refusal"  # the content was given as a refusal
INLINED = "has_inlined_reasoning"  # the reasoning has been moved into the content
GENERATED = "is_generated"  # the model wrote the message, so no token in it was typed
NOTES = frozenset((GIVEN_ROLE, REASONING_SOURCE, WEIGHTS, NO_TEXT, REFUSAL, INLINED, GENERATED))

MASKED = "masked_characters"  # the ranges of a reply's content that are not targets
IMAGES = "image_parts"  # a message's images, in the order of the marks in its content
IMAGE_MARK = "\ufdd2"  # Unicode reserves this character for a program's internal use

_USUAL_KEYS = NOTES | {"role", "content", "tool_calls", "weight", REASONING, MASKED, IMAGES}
_NOT_WRITTEN = NOTES | {IMAGES, MASKED, IN_PROMPT, *WEIGHT_KEYS}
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
    unused: frozenset["Unused"] = frozenset()  # the row's fields that have been left out so far

    @property
    def trained_turns(self) -> list[int]:
        return [turn for turn, message in enumerate(self.messages) if is_trained(message)]

    @property
    def images(self) -> list[Any]:
        return [image for message in self.messages for image in message.get(IMAGES, ())]

    def with_messages(self, messages: list[Message]) -> "Chat":
        return Chat(messages, self.tools, self.arguments, self.unused)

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
    """Returns what a template's branches usually depend on: the role, and which parts and keys the message has."""
    parts = (bool(message["content"]), REASONING in message, len(message.get("tool_calls", ())), IMAGES in message)
    return message["role"], is_trained(message), *parts, *message


def holds_nothing(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, dict | list):
        return all(map(holds_nothing, value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, float) and math.isnan(value))


def other_fields(fields: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Returns the fields that hold something, apart from the known ones."""
    return {key: value for key, value in fields.items() if key not in known and not holds_nothing(value)}


def own_fields(message: Message) -> dict[str, Any]:
    """Returns the fields that only a template can give a meaning to, such as `name`, if they hold anything."""
    return other_fields(message, _USUAL_KEYS)


def without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != REASONING}


def with_arguments(call: dict[str, Any], arguments: Any) -> dict[str, Any]:
    return {**call, "function": {**call["function"], "arguments": arguments}}


def as_written(message: Message) -> Message:
    """Returns a message as a data set holds it, with its images among the parts of its content."""
    written = {key: value for key, value in message.items() if key not in _NOT_WRITTEN}
    if IMAGES not in message:
        return written
    first, *later = message["content"].split(IMAGE_MARK)
    parts: list[dict[str, Any]] = [{"type": "text", "text": first}]
    for image, text in zip(message[IMAGES], later, strict=True):
        parts.append({"type": "image"} if image is None else {"type": "image", "image": image})
        parts.append({"type": "text", "text": text})
    return written | {"content": [part for part in parts if part.get("text") != ""]}
