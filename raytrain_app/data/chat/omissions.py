"""Checks that a template shows all of a chat. Many silently drop tools, reasoning or a whole role."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from raytrain_app.data.chat.messages import (
    INLINED,
    MASKED,
    NO_TEXT,
    REASONING,
    ROLES,
    Chat,
    Message,
    is_trained,
    own_fields,
    shape_of,
    with_arguments,
)
from raytrain_app.data.chat.replies.reply_format import END_THINK, THINK
from raytrain_app.data.chat.replies.writing import ReplyWriter, Transcript
from raytrain_app.data.chat.template import MARKER, QUESTION, ChatTemplate, Refused
from raytrain_app.data.rows import BadRow, UnfitJob

_LEFT_OUT = (
    "the chat template leaves out {}, so the model would never see it; set data.chat_template to one that shows it, "
    "such as the built-in chatml, or "
)
_INLINE_REASONING = "the reasoning, even as content,"


class _Part(NamedTuple):
    turn: int  # the index of its message; the tools come before the first
    kind: str
    marker: str


def refuse_omissions(writer: ReplyWriter) -> None:
    """Raises if no prompt or reply would hold some part of the chat, found by putting a marker in every part.

    A template may drop a part from the history, as it does earlier reasoning, provided that it was there at first.
    """
    chat = writer.chat
    marked, parts = _marked(chat.until(chat.trained_turns[-1] + 1))
    try:
        missing = list(_missing(replace(writer, chat=marked, warnings=set()), parts))
    except Refused:  # the template objects to the markers, which is no fault of the row
        return
    if missing:
        first_and_last = [_described(chat, part) for part in (missing[0], missing[-1])]
        what = " and ".join(dict.fromkeys(first_and_last))
        if all(part.kind.startswith("the reasoning") for part in missing):
            raise UnfitJob(_LEFT_OUT.format(what) + "set data.reasoning: drop.")
        raise omission(what)


def refuse_unwritten_message(template: ChatTemplate, chat: Chat, turn: int) -> None:
    """Raises if the template writes nothing for a message that has a role of its own, or fields in place of text."""
    message = chat.messages[turn]

    def text_with(other: Message) -> str:
        return template.text(chat.with_messages([*chat.messages[:turn], other, *chat.messages[turn + 1 :]]))

    with suppress(Refused):  # a template that objects to the change reads what was changed
        if NO_TEXT in message:
            bare = {key: value for key, value in message.items() if key not in own_fields(message) or key == "name"}
            if text_with(bare) == text_with(message):
                raise BadRow(
                    f"{message[NO_TEXT]}, and the chat template writes none of its fields "
                    f"({', '.join(own_fields(message)):.200}). Give it a content or tool_calls, or set "
                    "data.chat_template to a template that reads them."
                )
        elif message["role"] not in ROLES and MARKER not in text_with(message | {"content": MARKER}):
            raise BadRow(
                f"message {turn + 1} has the role {message['role']!r:.60}, which the chat template leaves out; use "
                "system, user, assistant or tool, or set data.chat_template to a template that has this role."
            )


def refuse_omitted_tools(template: ChatTemplate, tools: list[dict[str, Any]]) -> None:
    """Raises if the prompt for a question would not show each of the tools."""
    marked, parts = _marked(Chat([QUESTION], tools))
    try:
        prompt = template.text(marked, as_prompt=True).lower()
    except Refused:  # the template objects to the markers, or wants more than a question
        return
    for part in parts[: len(tools)]:
        if part.marker not in prompt:
            raise UnfitJob(_LEFT_OUT.format(part.kind) + "leave out the tools.")


def refuse_shortened(chat: Chat, transcripts: list[Transcript]) -> None:
    """Raises if the template cut something out of a reply's text, which no marker would reveal."""
    for transcript in transcripts:
        for reply in transcript.replies:
            content = chat.messages[reply.turn]["content"].replace(THINK, "").replace(END_THINK, "")
            text = transcript.text[reply.start : reply.stop].removesuffix(reply.stop_string)
            if content not in text and _visible_length(text.replace(END_THINK, "")) < _visible_length(content):
                raise omission(f"part of the content of message {reply.turn + 1} (assistant)")


def omission(what: str) -> UnfitJob:
    return UnfitJob(_LEFT_OUT.format(what) + "take it out of the data.")


def _missing(writer: ReplyWriter, parts: list[_Part]) -> Iterator[_Part]:
    messages = writer.chat.messages
    turns = writer.chat.trained_turns
    whole = writer.template.text(writer.chat).lower()
    checked = set()
    for part in parts:
        case = (part.kind, shape_of(messages[part.turn]))
        if case in checked or part.marker in whole:
            continue
        checked.add(case)
        served = (writer.served(turn) for turn in turns if turn >= part.turn)
        first = next(filter(None, served), None)
        if first and part.marker not in first[0].lower():
            yield part


def _marked(chat: Chat) -> tuple[Chat, list[_Part]]:
    parts: list[_Part] = []

    def marker(turn: int, kind: str) -> str:
        parts.append(_Part(turn, kind, f"{MARKER[:-1]}{len(parts)}z"))
        return parts[-1].marker

    def marked(turn: int, message: Message) -> Message:
        changed = {key: value for key, value in message.items() if key != MASKED}
        if message["content"].strip():
            is_reasoning = INLINED in message and message["content"].endswith(END_THINK)
            changed["content"] = marker(turn, _INLINE_REASONING if is_reasoning else "the content")
        if REASONING in message and is_trained(message) and turn:
            changed[REASONING] = marker(turn, "the reasoning (reasoning_content, reasoning or thinking)")
        calls = message.get("tool_calls")
        if calls:
            changed["tool_calls"] = [
                with_arguments(call, {"a": marker(turn, f"tool call {index} in the tool_calls")})
                for index, call in enumerate(calls, 1)
            ]
        return changed

    tools = []
    for tool in chat.tools or ():  # a template may show only a function's name, or only its description
        name = marker(0, f"the function {tool['function']['name']} in tools")
        tools.append(tool | {"function": tool["function"] | {"name": name, "description": name}})
    messages = [marked(turn, message) for turn, message in enumerate(chat.messages)]
    return Chat(messages, tools or None, chat.arguments), parts


def _described(chat: Chat, part: _Part) -> str:
    whose = f" of message {part.turn + 1} ({chat.messages[part.turn]['role']})"
    return part.kind if part.kind.endswith(" in tools") else part.kind + whose


def _visible_length(text: str) -> int:
    return len("".join(text.split()))
