"""Reads a chat as OpenAI, TRL, Axolotl, LLaMA-Factory or ms-swift save it."""

import json
import re
from collections.abc import Iterator
from typing import Any

from raytrain_app.data.chat.messages import (
    IMAGE_MARK,
    IMAGES,
    MASKED,
    REASONING,
    Chat,
    Message,
    image_in_part,
    is_image_part,
    is_trained,
)
from raytrain_app.data.rows import BadRow, Struct, folded
from raytrain_app.errors import first_line

MAX_MESSAGES = 2000  # each reply's prompt is rendered, which takes quadratic time

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROLES |= {"function_call": "assistant", "tool_call": "assistant"}
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool")
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_KEYS = (REASONING, "reasoning", "thinking")
_WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale", "train", "training", "loss")
_CALL_TEXT = re.compile(r"\s*(?:<think>(.*?)</think>)?\s*(.*)", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def read_chat(column: str, turns: Any, tools: Any = None, arguments: Any = None, may_be_blank: bool = False) -> Chat:
    turns = unpacked(column, turns)
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise BadRow(f'{column} is not a list of objects; write [{{"role": "user", "content": "..."}}, ...].')
    if len(turns) > MAX_MESSAGES:
        raise BadRow(f"{len(turns):,} messages, and a chat may have {MAX_MESSAGES:,}; split it.")
    messages: list[Message] = []
    for what, turn in _single_turns(turns):
        message, is_bare_call = _message(what, turn)
        if is_bare_call and messages and _can_join(messages[-1], message):
            messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
        else:
            messages.append(message)
    asked = [message["content"] for message in messages if message["role"] == "user"]
    if asked and not may_be_blank and not any(map(str.strip, asked)):
        raise BadRow("every message of the user's is blank; fill one in or remove the row.")
    return Chat(messages, read_tools(tools), read_arguments(arguments))


def without_last_reply(turns: Any) -> Any:
    """Returns a row's messages up to the assistant's final turn, which is the one to generate."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return turns
    messages = [message for _, message in _single_turns(turns)]
    while len(messages) > 1 and _is_from_assistant(messages[-1]):
        messages.pop()
    return messages


def _is_from_assistant(message: Message) -> bool:
    speaker = message.get("role", message.get("from"))
    return _ROLES.get(folded(str(speaker))) == "assistant"


def read_arguments(arguments: Any) -> dict[str, Any]:
    arguments = unpacked("chat_template_kwargs", arguments) or {}
    if not isinstance(arguments, dict):
        raise BadRow('chat_template_kwargs is not an object; write one such as {"enable_thinking": false}.')
    return arguments


def unpacked(what: str, value: Any) -> Any:
    """Parses a list or object that is stored as JSON text, as in tables and some data sets."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return json.loads(value, strict=False)
        except (ValueError, RecursionError) as error:
            raise BadRow(f"{what} is not valid JSON ({first_line(error)}); mend it or remove the row.") from None
    return _without_null_fields(value)


def _without_null_fields(value: Any) -> Any:
    if isinstance(value, Struct):
        return {key: _without_null_fields(item) for key, item in value.items() if item is not None}
    return [_without_null_fields(item) for item in value] if isinstance(value, list) else value


def _single_turns(turns: list[dict[str, Any]]) -> Iterator[tuple[str, Message]]:
    """Yields each message with its name in errors. ms-swift may hold a question and its answer in one object."""
    for number, turn in enumerate(turns, 1):
        message = {folded(key): value for key, value in turn.items() if value is not None}
        if "assistant" in message and "role" not in message and "from" not in message:
            speakers = [speaker for speaker in ("system", "human", "user", "assistant") if speaker in message]
            yield from ((f"exchange {number}", {"role": each, "content": message[each]}) for each in speakers)
        else:
            yield f"message {number}", message


def _can_join(earlier: Message, call: Message) -> bool:
    """Tells whether a call that is saved as a message of its own continues the assistant's turn before it."""
    return earlier["role"] == "assistant" and is_trained(earlier) == is_trained(call) and REASONING not in call


def _message(what: str, given: Message) -> tuple[Message, bool]:
    """Returns the normalised message, and whether its role says that it is a tool call."""
    keys = ", ".join(list(given)[:12]) or "none"
    given.pop(IMAGES, None)
    speaker = given.pop("role" if "role" in given else "from", None)
    if speaker is None:
        raise BadRow(f"{what} has no role; its keys are {keys}. Name them role and content, or from and value.")
    role = _ROLES.get(folded(speaker)) if isinstance(speaker, str) else None
    if role is None:
        raise BadRow(f"{what} has the role {speaker!r}; use system, user, assistant or tool.")
    content = given.pop("content" if "content" in given else "value", None)
    calls = given.pop("tool_calls", None) or given.pop("function_call", None)
    is_bare_call = folded(speaker).endswith("_call")
    if is_bare_call:
        calls = _bare_calls(what, content, given)
        content = ""
    if calls and role != "assistant":
        raise BadRow(f"{what} has tool calls, but its role is {role}; only the assistant calls tools.")
    if content is None and not calls and (role != "assistant" or _is_weighted(what, given)):
        raise BadRow(f"{what} has no text; its keys are {keys}. Give it a content.")
    if role == "assistant":
        message = _reply(what, content, given)
    elif isinstance(content, list) and any(map(is_image_part, content)):
        images = [image_in_part(part) for part in content if is_image_part(part)]
        message = {"role": role, "content": _marked_text(what, content), **given, IMAGES: images}
    else:
        message = {"role": role, "content": _text(what, role, content), **given}
    if calls:
        calls = unpacked(f"the tool call in {what}", calls)
        if not isinstance(calls, list):
            calls = [calls]
        message["tool_calls"] = [_call(what, call) for call in calls]
    if is_trained(message) and not calls and not message["content"].strip():
        raise BadRow(f"{what} is a blank reply; fill it in or remove the row.")
    return message, is_bare_call and bool(calls)


def _marked_text(what: str, parts: list[Any]) -> str:
    """Joins a message's parts, with a mark in the place of each image."""
    texts = []
    for part in parts:
        if is_image_part(part):
            texts.append(IMAGE_MARK)
        else:
            texts.append(_text(what, "user", [part]).replace(IMAGE_MARK, ""))
    return "".join(texts)


def _bare_calls(what: str, content: Any, given: Message) -> Any:
    """Returns the calls in a `function_call` message. LLaMA-Factory allows reasoning before them, and tags."""
    if not isinstance(content, str) or not content.lstrip().startswith("<"):
        return content
    reasoning, rest = _CALL_TEXT.findall(content)[0]
    given.setdefault(REASONING, reasoning.strip())
    return [unpacked(f"the tool call in {what}", call) for call in _TAGGED_CALL.findall(rest)] or rest


def _reply(what: str, content: Any, given: Message) -> Message:
    """Returns an assistant's message, with its reasoning under one key and its weight under another."""
    if isinstance(content, str) and not given:
        return {"role": "assistant", "content": content}
    fields = [given.pop(key, None) for key in _REASONING_KEYS]
    thoughts = [thought for thought in fields if thought][:1]
    masked = _masked_ranges(what, given.pop("train_detail", None) or [])
    if isinstance(content, list):
        parts = content
        content = ""
        for part in parts:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind in _REASONING_KEYS:
                thoughts.append(part.get(kind) or part.get("text") or part.get("value") or "")
                continue
            start = len(content)
            content += _text(what, "assistant", [part])
            if isinstance(part, dict) and not _is_weighted(what, part):
                masked.append((start, len(content)))
    message = {"role": "assistant", "content": _text(what, "assistant", content), **given}
    reasoning = "".join(_text(f"the reasoning of {what}", "assistant", thought) for thought in thoughts)
    if reasoning.strip():
        message[REASONING] = reasoning
    if masked:
        message[MASKED] = masked
    if not _is_weighted(what, given):
        message["weight"] = 0
    return message


def _is_weighted(what: str, given: Message) -> bool:
    if given.keys().isdisjoint(_WEIGHT_KEYS):
        return True
    for key in _WEIGHT_KEYS:
        if key.endswith(("weight", "scale")) and given.get(key, 1) not in (0, 1):
            raise BadRow(f"{what} has the {key} {given[key]!r}; use 1 to train on it or 0 not to.")
    return all(given.get(key) != 0 for key in _WEIGHT_KEYS)


def _masked_ranges(what: str, details: Any) -> list[tuple[int, int]]:
    """Reads Axolotl's `train_detail`, whose ranges include their last character."""
    try:
        return [(int(each["begin_offset"]), int(each["end_offset"]) + 1) for each in details if not each["train"]]
    except (KeyError, TypeError, ValueError, OverflowError):
        raise BadRow(f"the train_detail of {what} needs begin_offset, end_offset and train in each item.") from None


def _text(what: str, role: str, content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list) else [content]
    texts = [_text_of_part(part) for part in parts]
    are_parts = content and isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in parts)
    if None not in texts and (role != "tool" or are_parts):
        return "".join(map(str, texts))
    if role == "tool":  # a result given as data
        return json.dumps(content, ensure_ascii=False, default=str)
    other = parts[texts.index(None)]
    if isinstance(other, dict) and other.get("type", "text") in _TEXT_PARTS:
        raise BadRow(f"{what} has a part with no text; its keys are {', '.join(list(other)[:12])}. Give it a text.")
    kind = f"a part of type {other.get('type')!r}" if isinstance(other, dict) else f"the content {other!r:.40}"
    raise BadRow(f"{what} has {kind}, and only text can be trained on; make it a string, or remove it.")


def _text_of_part(part: Any) -> str | None:
    if isinstance(part, dict) and part.get("type", "text") in _TEXT_PARTS:
        part = part.get("text", part.get("value"))
    return part if isinstance(part, str) else None


def _call(what: str, call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f'{what} has a tool call with no name; write {{"name": "...", "arguments": {{...}}}}.')
    name = function["name"]
    given = function.get("arguments", function.get("parameters"))
    arguments = unpacked(f"the argument text of {name} in {what}", given or {})
    if not isinstance(arguments, dict):
        raise BadRow(f"the arguments of {name} in {what} are not a JSON object; write {{...}}.")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def read_tools(tools: Any) -> list[dict[str, Any]] | None:
    tools = unpacked("tools", tools.strip() if isinstance(tools, str) else tools)
    if not tools:
        return None
    if not isinstance(tools, list):
        tools = [tools]
    listed = []
    for tool in tools:
        tool = unpacked("tools", tool)
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow('tools is not a list of functions; write [{"name": "...", "parameters": {...}}, ...].')
        listed.append(tool if "function" in tool else {"type": "function", "function": tool})
    return listed
