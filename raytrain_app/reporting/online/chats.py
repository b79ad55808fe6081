"""Reads the chats in a run's files, as turns to show."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic import BaseModel, JsonValue

_MOST_TURNS = 24  # of one chat
_MOST_CALLS = 8  # of one turn


class StoredFunction(BaseModel):
    name: str
    arguments: JsonValue = None

    def __str__(self) -> str:
        if not isinstance(self.arguments, dict):
            return f"{self.name}({self.arguments or ''})"
        arguments = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in self.arguments.items())
        return f"{self.name}({', '.join(arguments)})"


class _ToolCall(BaseModel):
    function: StoredFunction


class StoredMessage(BaseModel):
    role: str
    content: str | list[dict[str, JsonValue]] | None = None
    name: str | None = None  # of the tool whose result this is
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None

    @property
    def text(self) -> str:
        """The content, in which a part that is not text is named, as in "(image)"."""
        if not isinstance(self.content, list):
            return self.content or ""
        return "".join(str(part.get("text", f"({part.get('type')})")) for part in self.content)


@dataclass(frozen=True)
class ShownTurn:
    role: str | None  # None for a text that is no message
    text: str
    name: str | None = None
    reasoning: str | None = None
    calls: list[str] = field(default_factory=list)


def turns_of(chat: str | Sequence[StoredMessage]) -> list[ShownTurn]:
    """Returns a text as one turn, and a long chat without its middle."""
    if isinstance(chat, str):
        return [ShownTurn(None, chat)]
    return without_middle(list(map(_turn, chat)))


def without_middle(turns: list[ShownTurn]) -> list[ShownTurn]:
    if len(turns) <= _MOST_TURNS + 1:
        return turns
    half = _MOST_TURNS // 2
    return [*turns[:half], ShownTurn(None, f"[… {len(turns) - _MOST_TURNS:,} more messages …]"), *turns[-half:]]


def shown_calls(functions: Sequence[StoredFunction]) -> list[str]:
    calls = list(map(str, functions))
    if len(calls) > _MOST_CALLS + 1:
        calls[_MOST_CALLS:] = [f"[… {len(calls) - _MOST_CALLS:,} more calls]"]
    return calls


def _turn(message: StoredMessage) -> ShownTurn:
    calls = shown_calls([call.function for call in message.tool_calls or ()])
    return ShownTurn(message.role, message.text, message.name, message.reasoning_content, calls)
