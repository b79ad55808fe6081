"""Reads a generated reply as a message, and compares its tool calls with the expected ones."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from raytrain_app.data.chat.reply_format import ReplyFormat

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Call = dict[str, Any]  # a function's `name` and `arguments`


@dataclass(frozen=True)
class Parsed:
    answer: str  # all but the reasoning
    content: str  # the answer without its calls, if `transformers` can take them out
    reasoning: str
    calls: list[Call]


@dataclass(frozen=True)
class ReplyParser:
    tokenizer: "PreTrainedTokenizerBase"
    format: ReplyFormat

    def parse(self, prompt: Sequence[int], reply: Sequence[int]) -> Parsed:
        text = self.tokenizer.decode(list(reply))
        end_of_prompt = self.tokenizer.decode(list(prompt[-64:]))
        reasoning, answer = self.format.split(text, end_of_prompt)
        if not getattr(self.tokenizer, "response_template", None):
            return Parsed(answer, answer, reasoning, calls_in(answer))
        # The reply lacks its stop token, which some parsers need to close a call.
        for ending in ("", self.format.stop_string):
            with suppress(Exception):  # a model may write anything, and the parser has no one type for its errors
                parsed = self.tokenizer.parse_response(text + ending, prefix=end_of_prompt)
                calls = [_call(each.get("function", each)) for each in parsed.get("tool_calls") or ()]
                if calls and all(isinstance(call["arguments"], dict) for call in calls):
                    return Parsed(answer, (parsed.get("content") or "").strip(), reasoning, calls)
        return Parsed(answer, answer, reasoning, calls_in(answer))


def calls_in(text: str) -> list[Call]:
    """Returns the calls that are written as JSON objects, as under Qwen2.5's, Llama 3's and the built-in template."""
    calls = []
    decoder = json.JSONDecoder(strict=False)
    start = text.find("{")
    while start >= 0:
        end = start + 1
        with suppress(ValueError, RecursionError):
            value, end = decoder.raw_decode(text, start)
            if isinstance(value.get("name"), str) and ("arguments" in value or "parameters" in value):
                calls.append(_call(value))
        start = text.find("{", end)
    return calls


def are_the_right_calls(generated: Parsed, expected: list[Call], as_written: str) -> bool:
    """Tells whether the reply calls just the expected functions with the expected arguments, in any order.

    `as_written` is the template's text for those calls. It is compared if the calls can't be parsed.
    """
    if not generated.calls:
        wanted = "".join(as_written.split())
        given = "".join(generated.answer.split())
        opener = wanted.partition(expected[0]["name"])[0]  # counted, so that a further call is noticed
        return not calls_in(as_written) and wanted in given and given.count(opener) == wanted.count(opener)
    remaining = list(expected)
    for call in generated.calls:
        if call not in remaining:
            return False
        remaining.remove(call)
    return not remaining


def _call(function: dict[str, Any]) -> Call:
    arguments = function.get("arguments", function.get("parameters"))
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = json.loads(arguments)
    return {"name": function["name"], "arguments": arguments or {}}
