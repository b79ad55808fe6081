"""Finds the values of a chat that its template does not render, by changing one and rendering the chat again.

The answer is remembered for each kind of place, such as the `name` of a tool's result, so few rows are probed.
"""

import json
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from raytrain_app.data.chat.fields.reasoning import source_of
from raytrain_app.data.chat.fields.unused import REASONING_RECORDS, Unused, leftovers, unused
from raytrain_app.data.chat.messages import (
    CALL_KEYS,
    FUNCTION_KEYS,
    REASONING,
    REASONING_SOURCE,
    ROLES,
    Chat,
    Message,
    holds_nothing,
    own_fields,
)
from raytrain_app.data.chat.replies.writing import ReplyWriter, Transcript
from raytrain_app.data.chat.template import MARKER, ChatTemplate
from raytrain_app.data.rows import BadRow

_Path = tuple[str | int, ...]  # from "messages", "tools" or "arguments" down to one value


class _Field(NamedTuple):
    """A field of the row, with the values that are probed for it."""

    if_unused: Unused
    paths: list[_Path]
    place: Hashable = None  # all that a template's choice to show it is likely to depend on
    turn: int = 0


class Probed(NamedTuple):
    unused: set[Unused]
    replies_with_fields: frozenset[int]  # the turns in which the template writes a field other than the usual ones


class FieldProbe:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._is_rendered: dict[Hashable, bool] = {}

    def probe(self, writer: ReplyWriter, transcripts: list[Transcript], targets: Sequence[int]) -> Probed:
        """Accounts for the writer's chat. `targets` are the indices of the replies in its transcripts, in order."""
        chat = writer.chat
        fields = [*self._of_messages(chat, targets), *self._of_tools(chat, transcripts[-1].text)]
        for name, value in chat.arguments.items():
            fields.append(_Field(unused("chat_template_kwargs", name), list(_leaves(value, ("arguments", name)))))
        switches = tuple((name, value is True) for name, value in chat.arguments.items())
        found = set()
        replies = set()
        for field in fields:
            rendered = []
            for path in field.paths:
                case = (self._pattern(path), field.place, bool(chat.tools), switches)
                if case not in self._is_rendered:
                    self._is_rendered[case] = _changes_the_text(writer, path, field.turn, targets)
                rendered.append(self._is_rendered[case])
            if not all(rendered):  # a field that the template reads in part is as its author meant it to be
                found.add(Unused(field.if_unused.name) if any(rendered) else field.if_unused)
            if any(rendered) and field.paths[0][0] == "messages" and field.turn in targets:
                replies.add(field.turn)
        return Probed(found, frozenset(replies))

    def _pattern(self, path: _Path) -> tuple[str | int, ...]:
        """Blanks the indices, and the keys that the template never names, since it must treat all of those alike."""
        return path[0], *(key if isinstance(key, str) and self._template.names(key) else "" for key in path[1:])

    def _of_messages(self, chat: Chat, targets: Sequence[int]) -> Iterator[_Field]:
        trained = set(targets)
        # A chat whose text is missing from its replies' prompts has been refused, if all its replies are trained.
        checked_until = targets[-1] if len(targets) == len(chat.trained_turns) else -1
        is_in_exchange = False  # whether a trained reply follows before the user speaks again
        for turn in reversed(range(len(chat.messages))):
            message = chat.messages[turn]
            role = message["role"]
            is_in_exchange = turn in trained or (is_in_exchange and role != "user")
            is_checked = turn <= checked_until or turn in trained
            if is_checked and len(message) == 2 and role in ROLES:
                continue
            parts = (bool(message["content"]), REASONING in message, "tool_calls" in message)
            place = (role, parts, turn == 0, turn in trained, turn > targets[-1], is_in_exchange)
            for if_unused, paths in self._of_message(message, is_checked, turn in trained):
                yield _Field(if_unused, [("messages", turn, *path) for path in paths], place, turn)

    def _of_message(self, message: Message, is_checked: bool, is_target: bool) -> Iterator[tuple[Unused, list[_Path]]]:
        if message["role"] not in ROLES:
            yield Unused("message.role"), [("role",)]
        if message["content"].strip() and not is_checked:
            yield Unused("message.content"), [("content",)]
        if REASONING in message and message["role"] != "assistant":
            yield unused("message", REASONING), [(REASONING,)]
        elif REASONING in message and not is_target:  # a server would leave it out of the history too
            yield Unused(source_of(message)), [(REASONING,)]
        for key, value in own_fields(message).items():
            if_unused = unused("message", key)
            if key in REASONING_RECORDS and REASONING_SOURCE not in message:
                if_unused = Unused(if_unused.name, REASONING_RECORDS[key])
            yield if_unused, list(_leaves(value, (key,))) if self._template.names(key) else [(key,)]
        for index, call in enumerate(message.get("tool_calls", ())):
            for key in call.keys() - {"type", "function"}:
                yield unused("call", key), list(_leaves(call[key], ("tool_calls", index, key)))
            for key in call["function"]:
                if not (is_checked and key in FUNCTION_KEYS):
                    yield unused("call", key), [("tool_calls", index, "function", key)]

    def _of_tools(self, chat: Chat, text: str) -> Iterator[_Field]:
        for index, tool in enumerate(chat.tools or ()):
            if json.dumps(tool, ensure_ascii=False, default=str) in text:
                continue
            fields = {key: value for key, value in tool.items() if (key, value) != ("type", "function")}
            for path in _leaves(fields, ("tools", index)):
                key = next(key for key in reversed(path) if isinstance(key, str))
                yield _Field(Unused(f"tool.{key:.60}"), [path])


def without_unnamed_fields(chat: Chat, template: ChatTemplate, keeps_fields_of_calls: bool) -> Chat:
    """Drops the template arguments and the calls' fields that the template never names, as a server would."""
    if not chat.arguments and not any("tool_calls" in message for message in chat.messages):
        return chat
    arguments = {name: value for name, value in chat.arguments.items() if template.has_variable(name)}
    dropped = set(leftovers("chat_template_kwargs", chat.arguments, arguments))

    def named(fields: dict[str, Any], usual: Collection[str]) -> dict[str, Any]:
        kept = {
            key: value
            for key, value in fields.items()
            if key in usual or (keeps_fields_of_calls and template.names(key))
        }
        dropped.update(leftovers("call", fields, kept))
        return kept

    def with_named(message: Message) -> Message:
        calls = [
            named(call, CALL_KEYS) | {"function": named(call["function"], FUNCTION_KEYS)}
            for call in message["tool_calls"]
        ]
        return message | {"tool_calls": calls}

    messages = [with_named(message) if "tool_calls" in message else message for message in chat.messages]
    return Chat(messages, chat.tools, arguments, chat.unused | dropped)


def _leaves(value: Any, path: _Path) -> Iterator[_Path]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _leaves(item, (*path, index))
    elif not holds_nothing(value):
        yield path


def _changes_the_text(writer: ReplyWriter, path: _Path, turn: int, targets: Sequence[int]) -> bool:
    """Tells whether another value at `path` changes the next reply's transcript or the last one's, or is refused."""
    following = next((target for target in targets if target >= turn), targets[-1])

    def texts(chat: Chat) -> tuple[object, str]:
        other = replace(writer, chat=chat, warnings=set())
        return other.served(following), other.transcripts(last_only=True)[-1].text

    chat = writer.chat
    holder = str(path[0])
    changed = replace(chat, **{holder: _changed(getattr(chat, holder), path[1:])})
    try:
        return texts(changed) != texts(chat)
    except BadRow:
        return True


def _changed(value: Any, path: _Path) -> Any:
    """Returns a copy with another value of the same type at `path`. A text keeps its length, as an id may have to."""
    if path:
        copy = value.copy()
        copy[path[0]] = _changed(value[path[0]], path[1:])
        return copy
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value + 1
    if isinstance(value, str):
        return ("y" if value.endswith("z") else "z") * len(value)
    if isinstance(value, dict):
        return {MARKER: "a"}
    return [MARKER] if isinstance(value, list) else MARKER
