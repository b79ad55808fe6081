"""Reads a chat as OpenAI, TRL, Axolotl, LLaMA-Factory or ms-swift save it."""

import json
import re
from collections.abc import Iterator
from typing import Any

from raytrain_app.data.chat.fields.parts import TEXT_TYPES, media_in_data, text_key, unused_in_parts
from raytrain_app.data.chat.fields.unused import MEDIA_TYPES, Unused, leftovers, unused
from raytrain_app.data.chat.fields.weights import given_weights, unread_masks
from raytrain_app.data.chat.messages import (
    CALL_KEYS,
    GIVEN_ROLE,
    IMAGE_MARK,
    IMAGES,
    IN_PROMPT,
    MASKED,
    NO_TEXT,
    NOTES,
    REASONING,
    REASONING_KEYS,
    REASONING_SOURCE,
    REFUSAL,
    ROLES,
    WEIGHT_KEYS,
    WEIGHTS,
    Chat,
    Message,
    holds_nothing,
    image_in_part,
    is_image_part,
    is_trained,
    other_fields,
    own_fields,
)
from raytrain_app.data.rows import BadRow, Struct, folded
from raytrain_app.errors import first_line

MAX_MESSAGES = 2000  # each reply's prompt is rendered, which takes quadratic time

_ROLES = {role: role for role in ROLES}
_ROLES |= {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROLES |= {"function_call": "assistant", "tool_call": "assistant"}
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool")
_SPEAKERS = ("system", "human", "user", "assistant")  # the keys of an exchange
_RESERVED = NOTES | {IMAGES, MASKED}
_LABELS = {"name", "id", "tool_call_id"}  # a template may write these, but they can't stand in for a message's text
_NO_WEIGHTS = "is not read in an exchange; write the exchange as two messages, each with its role"
_CALL_TYPES = ("function", "tool_call", "tool_use")
_CALL_TEXT = re.compile(r"\s*(?:<think>(.*?)</think>)?\s*(.*)", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def read_chat(column: str, turns: Any, tools: Any = None, arguments: Any = None, may_be_blank: bool = False) -> Chat:
    turns = unpacked(column, turns)
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise BadRow(f'{column} is not a list of objects; write [{{"role": "user", "content": "..."}}, ...].')
    if len(turns) > MAX_MESSAGES:
        raise BadRow(f"{len(turns):,} messages, and a chat may have {MAX_MESSAGES:,}; split it.")
    messages: list[Message] = []
    left_out: set[Unused] = set()
    for what, turn in _single_turns(turns, left_out):
        message, is_bare_call = _message(what, turn, left_out)
        if is_bare_call and messages and _can_join(messages[-1], message):
            messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
            left_out.update(leftovers("message", own_fields(message), ()))
        else:
            messages.append(message)
    asked = [message["content"] for message in messages if message["role"] == "user" and NO_TEXT not in message]
    if asked and not may_be_blank and not any(map(str.strip, asked)):
        raise BadRow("every message of the user's is blank; fill one in or remove the row.")
    return Chat(messages, read_tools(tools), read_arguments(arguments), frozenset(left_out))


def without_last_reply(turns: Any) -> Any:
    """Returns a row's messages up to the assistant's final turn, which is the one to generate."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return turns
    messages = [message for _, message in _single_turns(turns, set())]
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


def unread_arguments(arguments: Any) -> set[Unused]:
    """Returns the entries of `chat_template_kwargs`, for a row that no chat template renders."""
    if arguments is None:
        return set()
    try:
        return set(leftovers("chat_template_kwargs", read_arguments(arguments), ()))
    except BadRow:
        return {Unused("chat_template_kwargs")}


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


def _single_turns(turns: list[dict[str, Any]], left_out: set[Unused]) -> Iterator[tuple[str, Message]]:
    """Yields each message with its name in errors. ms-swift may hold a question and its answer in one object."""
    for number, turn in enumerate(turns, 1):
        message = {folded(key): value for key, value in turn.items() if value is not None}
        if "assistant" in message and "role" not in message and "from" not in message:
            speakers = [speaker for speaker in _SPEAKERS if speaker in message]
            left_out.update(leftovers("message", message, (*_SPEAKERS, IN_PROMPT, *WEIGHT_KEYS)))
            left_out.update(Unused(name, _NO_WEIGHTS) for name, _ in given_weights(message, []))
            yield from ((f"exchange {number}", {"role": each, "content": message[each]}) for each in speakers)
        else:
            yield f"message {number}", message


def _can_join(earlier: Message, call: Message) -> bool:
    """Tells whether a call that is saved as a message of its own continues the assistant's turn before it."""
    return earlier["role"] == "assistant" and is_trained(earlier) == is_trained(call) and REASONING not in call


def _message(what: str, given: Message, left_out: set[Unused]) -> tuple[Message, bool]:
    """Returns the normalised message, and whether its role says that it is a tool call. Adds to `left_out`."""
    is_in_prompt = given.pop(IN_PROMPT, False)
    keys = ", ".join(list(given)[:12]) or "none"
    for key in _RESERVED.intersection(given):
        del given[key]
        left_out.add(unused("message", key))
    speaker = given.pop("role" if "role" in given else "from", None)
    if speaker is None:
        raise BadRow(f"{what} has no role; its keys are {keys}. Name them role and content, or from and value.")
    if not isinstance(speaker, str) or not speaker.strip():
        raise BadRow(f"{what} has the role {speaker!r}; use system, user, assistant or tool.")
    spelled = folded(speaker)
    role = _ROLES.get(spelled, speaker)
    content = given.pop("content" if "content" in given else "value", None)
    calls = given.pop("tool_calls", None) or given.pop("function_call", None)
    is_bare_call = role == "assistant" and spelled.endswith("_call")
    if is_bare_call:
        if calls:
            left_out.add(unused("message", "tool_calls"))
        calls = _bare_calls(what, content, given, left_out)
        content = ""
    if calls and role != "assistant":
        raise BadRow(f"{what} has tool calls, but its role is {role}; only the assistant calls tools.")
    parts = _parts(role, content, left_out)
    weights = given_weights(given, parts) if given or parts else []
    if is_in_prompt and role == "assistant":
        given["weight"] = 0
        left_out.update(Unused(name) for name, _ in weights)
    message = _reply(what, content, given, left_out) if role == "assistant" else _context(what, role, content, given)
    left_out.update(unused_in_parts(parts))
    if weights:
        message[WEIGHTS] = weights
    if role == "tool" and spelled != role:
        message[GIVEN_ROLE] = spelled
    if calls:
        calls = unpacked(f"the tool call in {what}", calls)
        if not isinstance(calls, list):
            calls = [calls]
        message["tool_calls"] = [_call(what, call, left_out) for call in calls]
    elif not message["content"].strip():
        _check_blank(what, keys, message, is_null=content is None)
    return message, is_bare_call and bool(calls)


def _check_blank(what: str, keys: str, message: Message, is_null: bool) -> None:
    """Raises if a message needs text, unless it has a field that the template may write in the text's place."""
    if not (is_trained(message) or (is_null and message["role"] != "assistant")):
        return
    problem = f"{what} has no text; its keys are {keys}" if is_null else f"{what} is a blank reply"
    if not own_fields(message).keys() - _LABELS:
        raise BadRow(problem + (". Give it a content." if is_null else "; fill it in or remove the row."))
    message[NO_TEXT] = problem


def _parts(role: str, content: Any, left_out: set[Unused]) -> list[dict[str, Any]]:
    """Returns the content's parts. A result that is given as data has none, since all of it is written as JSON."""
    if not isinstance(content, list | dict):
        return []
    items = [item for item in (content if isinstance(content, list) else [content]) if isinstance(item, dict)]
    has_images = isinstance(content, list) and any(map(is_image_part, content))
    if _is_a_result(role) and not (has_images or _are_text_parts(content)):
        left_out.update(media_in_data(items))
        return []
    return items


def _context(what: str, role: str, content: Any, given: Message) -> Message:
    """Returns a message that is not the assistant's."""
    fields = _without_weights(given)
    if isinstance(content, list) and any(map(is_image_part, content)):
        images = [image_in_part(part) for part in content if is_image_part(part)]
        return {"role": role, "content": _marked_text(what, content), **fields, IMAGES: images}
    return {"role": role, "content": _text(what, role, content), **fields}


def _without_weights(given: Message) -> Message:
    return {key: value for key, value in given.items() if key not in WEIGHT_KEYS and key != "train_detail"}


def _marked_text(what: str, parts: list[Any]) -> str:
    """Joins a message's parts, with a mark in the place of each image."""
    texts = []
    for part in parts:
        if is_image_part(part):
            texts.append(IMAGE_MARK)
        else:
            texts.append(_text(what, "user", [part]).replace(IMAGE_MARK, ""))
    return "".join(texts)


def _bare_calls(what: str, content: Any, given: Message, left_out: set[Unused]) -> Any:
    """Returns the calls in a `function_call` message. LLaMA-Factory allows reasoning before them, and tags."""
    if not isinstance(content, str) or not content.lstrip().startswith("<"):
        return content
    reasoning, rest = _CALL_TEXT.findall(content)[0]
    reasoning = reasoning.strip()
    tagged = _TAGGED_CALL.findall(rest)
    has_other_reasoning = given.setdefault(REASONING, reasoning) != reasoning and reasoning
    if has_other_reasoning or (tagged and _TAGGED_CALL.sub("", rest).strip()):
        objection = "has text beside the calls of a function_call message; move it to an assistant's message before it"
        left_out.add(Unused("message.content", objection))
    return [unpacked(f"the tool call in {what}", call) for call in tagged] or rest


def _reply(what: str, content: Any, given: Message, left_out: set[Unused]) -> Message:
    """Returns an assistant's message, with its reasoning under one key and its weight under another."""
    if isinstance(content, str) and not given:
        return {"role": "assistant", "content": content}
    thoughts = _reasoning_field(given, left_out)
    masked = _masked_ranges(what, given.get("train_detail") or [])
    is_a_refusal = holds_nothing(content) and isinstance(given.get("refusal"), str) and bool(given["refusal"].strip())
    if is_a_refusal:
        content = given.pop("refusal")
    if isinstance(content, list):
        parts = content
        content = ""
        for part in parts:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind in REASONING_KEYS:
                key = text_key(part)
                thoughts.append((f"part.{key}", part.get(key) or ""))
                objection = "leaves reasoning out of the loss; take it out, or set data.reasoning: drop"
                left_out.update(Unused(f"part.{name}", objection) for name in WEIGHT_KEYS if part.get(name) == 0)
                continue
            start = len(content)
            is_a_refusal |= kind == "refusal"
            content += _text(what, "assistant", part.get(text_key(part)) if kind == "refusal" else [part])
            if isinstance(part, dict) and not _is_weighted(what, part):
                masked.append((start, len(content)))
    message = {"role": "assistant", "content": _text(what, "assistant", content), **_without_weights(given)}
    reasoning = "".join(_text(f"the reasoning of {what}", "assistant", thought) for _, thought in thoughts)
    if reasoning.strip():
        message[REASONING] = reasoning
        message[REASONING_SOURCE] = thoughts[0][0]
    if masked:
        message[MASKED] = masked
    if is_a_refusal:
        message[REFUSAL] = True
    if _is_weighted(what, given):
        left_out.update(unread_masks(given))
    else:
        message["weight"] = 0
    return message


def _reasoning_field(given: Message, left_out: set[Unused]) -> list[tuple[str, Any]]:
    """Takes out the reasoning, and returns it with its field's name. Servers may repeat it under a second key."""
    fields = {key: given.pop(key, None) for key in REASONING_KEYS}
    filled = [(key, thought) for key, thought in fields.items() if thought]
    for key, thought in filled[1:]:
        if thought != filled[0][1] and not holds_nothing(thought):
            left_out.add(unused("message", key))
    return [(f"message.{key}", thought) for key, thought in filled[:1]]


def _is_weighted(what: str, given: Message) -> bool:
    if given.keys().isdisjoint(WEIGHT_KEYS):
        return True
    for key in WEIGHT_KEYS:
        if key.endswith(("weight", "scale")) and given.get(key, 1) not in (0, 1):
            raise BadRow(f"{what} has the {key} {given[key]!r}; use 1 to train on it or 0 not to.")
    return all(given.get(key) != 0 for key in WEIGHT_KEYS)


def _masked_ranges(what: str, details: Any) -> list[tuple[int, int]]:
    """Reads Axolotl's `train_detail`, whose ranges include their last character."""
    try:
        return [(int(each["begin_offset"]), int(each["end_offset"]) + 1) for each in details if not each["train"]]
    except (KeyError, TypeError, ValueError, OverflowError):
        raise BadRow(f"the train_detail of {what} needs begin_offset, end_offset and train in each item.") from None


def _text(what: str, role: str, content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if _is_a_result(role) and not _are_text_parts(content):  # a result given as data
        return json.dumps(content, ensure_ascii=False, default=str)
    parts = content if isinstance(content, list) else [content]
    texts = [_text_of_part(part) for part in parts]
    if None not in texts:
        return "".join(map(str, texts))
    other = parts[texts.index(None)]
    if isinstance(other, dict) and other.get("type", "text") in TEXT_TYPES:
        raise BadRow(f"{what} has a part with no text; its keys are {', '.join(list(other)[:12])}. Give it a text.")
    kind = f"a part of type {other.get('type')!r}" if isinstance(other, dict) else f"the content {other!r:.40}"
    if isinstance(other, dict) and other["type"] in MEDIA_TYPES:
        raise BadRow(f"{what} has {kind}, and raytrain reads only text and images; remove the part or the row.")
    raise BadRow(f"{what} has {kind}, and only text can be trained on; make it a string, or remove it.")


def _is_a_result(role: str) -> bool:
    """Tells whether a message may hold a tool's data. A template's own roles, such as `environment`, may."""
    return role == "tool" or role not in ROLES


def _are_text_parts(content: Any) -> bool:
    if not content or not isinstance(content, list):
        return False
    return all(isinstance(part, dict) and "type" in part and _text_of_part(part) is not None for part in content)


def _text_of_part(part: Any) -> str | None:
    if isinstance(part, dict) and part.get("type", "text") in TEXT_TYPES:
        part = part.get(text_key(part))
    return part if isinstance(part, str) else None


def _call(what: str, call: Any, left_out: set[Unused]) -> dict[str, Any]:
    """Returns a call in OpenAI's form. Its other fields stay, in case the template reads them."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f'{what} has a tool call with no name; write {{"name": "...", "arguments": {{...}}}}.')
    name = function["name"]
    key = "arguments" if "arguments" in function else "parameters"
    arguments = unpacked(f"the argument text of {name} in {what}", function.get(key) or {})
    if not isinstance(arguments, dict):
        raise BadRow(f"the arguments of {name} in {what} are not a JSON object; write {{...}}.")
    for other in ("args", "input", "parameters"):
        if other != key and not holds_nothing(function.get(other)) and function[other] != arguments:
            left_out.add(Unused(f"call.{other}", "holds arguments that would not be trained on; name it arguments"))
    if (call.get("type") or "function") not in _CALL_TYPES:
        left_out.add(Unused("call.type", "is not function, and every call is written as a function's; change it"))
    identity = {"id": call["id"]} if call.get("id") else {}
    read = {"name": name, "arguments": arguments}
    if function is call:
        return {**identity, "type": "function", "function": read, **other_fields(call, (*CALL_KEYS, "name", key))}
    read |= other_fields(function, ("name", key))
    return {**identity, "type": "function", "function": read, **other_fields(call, CALL_KEYS)}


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
