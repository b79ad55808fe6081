"""Whether a template shows all of a chat. Many pass over tools, tool calls or a role without a word."""

from collections.abc import Hashable

from raytrain_app.data.chat.messages import Chat, Message, with_arguments
from raytrain_app.data.chat.template import MARKER, ChatTemplate
from raytrain_app.data.rows import UnfitJob

_TEXTS = {"content": "content", "reasoning_content": "reasoning", "reasoning": "reasoning", "thinking": "reasoning"}


def omission(what: str) -> UnfitJob:
    return UnfitJob(
        f"the chat template leaves out {what}, so the model would never see it; set data.chat_template to one "
        "that shows it, such as the built-in chatml, or take it out of the data."
    )


def shape_of(chat: Chat) -> Hashable:
    """Chats of one shape pass or fail `refuse_omissions` together."""
    turns = tuple((m["role"], len(m.get("tool_calls", ())), *(bool(m.get(k)) for k in _TEXTS)) for m in chat.messages)
    return turns, len(chat.tools or ())


def refuse_omissions(template: ChatTemplate, chat: Chat) -> None:
    """Renders the chat with a marker of its own in every part."""
    parts: dict[str, str] = {}

    def marker(what: str) -> str:
        return parts.setdefault(what, f"{MARKER}{len(parts)}z")

    def marked(number: int, message: Message) -> Message:
        whose = f"message {number} ({message['role']})"
        changed: Message = {key: marker(f"the {_TEXTS[key]} of {whose}") for key in _TEXTS if message.get(key)}
        if calls := message.get("tool_calls"):
            changed["tool_calls"] = [
                with_arguments(call, {"a": marker(f"tool call {index} in the tool_calls of {whose}")})
                for index, call in enumerate(calls, 1)
            ]
        return message | changed

    functions = [tool["function"] for tool in chat.tools or ()]
    described = [each | {"description": marker(f"the function {each['name']} in tools")} for each in functions]
    tools = [{"type": "function", "function": function} for function in described]
    text = template.text(Chat([marked(*each) for each in enumerate(chat.messages, 1)], tools or None))
    if missing := [what for what, mark in parts.items() if mark not in text]:
        raise omission(missing[0] if len(missing) == 1 else f"{missing[0]} and {missing[-1]}")
