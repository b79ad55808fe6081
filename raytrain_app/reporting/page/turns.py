"""Splits a prompt or a reply, as the chat template wrote it, into turns to show.

A run stores the text that the model saw. The markers of the common templates are recognised here, and any other text
is shown as it is.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from pydantic import AliasChoices, ConfigDict, Field, JsonValue, ValidationError

from raytrain_app.reporting.online.chats import (
    ShownTurn,
    StoredFunction,
    StoredMessage,
    shown_calls,
    turns_of,
    without_middle,
)

_ROLES = {"model": "assistant", "chatbot": "assistant", "inst": "user", "/inst": "assistant", "ipython": "tool"}
_ROLE = "system|developer|user|assistant|model|chatbot|tool|ipython|observation"
_TURN_START = re.compile(
    rf"(?:<\|im_start\|>|<start_of_turn>|<\|turn>)({_ROLE})(?:\n|: ?|<\|im_sep\|>|$)"  # ChatML, Gemma
    rf"|<\|start_header_id\|>({_ROLE})<\|end_header_id\|>"  # Llama 3
    rf"|<\|start_of_role\|>({_ROLE})<\|end_of_role\|>"  # Granite
    rf"|<\|start\|>({_ROLE})(?:<\|message\|>)?"  # gpt-oss
    rf"|<[|\uff5c]({_ROLE})(?:_token)?[|\uff5c]>"  # Phi, GLM, DeepSeek, Command
    r"|\[(/?INST)\]",  # Mistral
    re.IGNORECASE,
)
_AROUND_TURNS = re.compile(
    r"</?s>|<bos>|<BOS_TOKEN>|\[gMASK\]<sop>|<end_of_(?:turn|utterance)>|<turn\|>|<\uff5c(?:begin|end)▁of▁sentence\uff5c>"
    r"|<\|(?:im_start|im_end|begin_of_text|startoftext|end_of_text|endoftext|eot_id|eom_id|end|(?:START|END)_OF_TURN_TOKEN)\|>"
)
_REASONING = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_CALL = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)
_RESULT_TAGS = ("<tool_response>", "</tool_response>")


class _WrittenCall(StoredFunction):
    """A call as a JSON object. With any other key, the object is an answer that only looks like a call."""

    model_config = ConfigDict(extra="forbid")

    arguments: dict[str, JsonValue] = Field(validation_alias=AliasChoices("arguments", "parameters"))


def prompt_turns(prompt: str | Sequence[StoredMessage]) -> list[ShownTurn]:
    """Returns a prompt's turns, without the empty turn that asks for the reply."""
    if not isinstance(prompt, str):
        return turns_of(prompt)
    starts = list(_TURN_START.finditer(prompt))
    if not starts:
        return [ShownTurn("prompt", prompt)]
    turns = [ShownTurn("system", _without_markers(prompt[: starts[0].start()]))]
    ends = [*(start.start() for start in starts[1:]), len(prompt)]
    for start, end in zip(starts, ends, strict=True):
        role = next(filter(None, start.groups())).lower()
        turns += _turns(_ROLES.get(role, role), _without_markers(prompt[start.end() : end]))
    if turns[-1].role == "assistant" and turns[-1].text == "<think>":
        turns.pop()
    return without_middle([turn for turn in turns if turn.text or turn.calls or turn.reasoning])


def reply_turns(reply: str | Sequence[StoredMessage]) -> list[ShownTurn]:
    """Returns a reply as one turn with no role, or an episode as its turns."""
    if isinstance(reply, str):
        return [_with_calls(ShownTurn(None, reply))]
    return [_with_calls(turn) if turn.role == "assistant" and not turn.calls else turn for turn in turns_of(reply)]


def _without_markers(text: str) -> str:
    """Takes the markers off the ends of a turn. One inside the turn is the user's text."""
    text = text.strip()
    while True:
        markers = (found for found in _AROUND_TURNS.finditer(text) if found.start() == 0 or found.end() == len(text))
        marker = next(markers, None)
        if marker is None:
            return text
        text = (text[: marker.start()] + text[marker.end() :]).strip()


def _turns(role: str, text: str) -> list[ShownTurn]:
    opener, closer = _RESULT_TAGS
    if role == "assistant":
        return [_with_calls(ShownTurn(role, text))]
    if text.startswith(opener) and text.endswith(closer):  # many templates send results in a user's turn
        return [ShownTurn("tool", result.strip().removesuffix(closer).strip()) for result in text.split(opener)[1:]]
    return [ShownTurn(role, text)]


def _with_calls(turn: ShownTurn) -> ShownTurn:
    """Takes the reasoning and the calls out of an assistant's text. A call that can't be parsed stays text."""
    reasoning = _REASONING.match(turn.text)
    if reasoning:
        turn = replace(turn, text=turn.text[reasoning.end() :].strip(), reasoning=reasoning[1].strip())
    whole = _parsed_call(turn.text)
    if whole:
        return replace(turn, text="", calls=shown_calls([whole]))
    calls = []

    def taken(found: re.Match[str]) -> str:
        call = _parsed_call(found[1])
        if call is None:
            return found[0]
        calls.append(call)
        return ""

    text = _CALL.sub(taken, turn.text)
    return replace(turn, text=text.strip(), calls=shown_calls(calls)) if calls else turn


def _parsed_call(text: str) -> StoredFunction | None:
    try:
        return _WrittenCall.model_validate_json(text)
    except ValidationError:
        return None
