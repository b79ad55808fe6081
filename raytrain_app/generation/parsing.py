"""Reads a generated reply as a message, and compares its tool calls with the expected ones."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from raytrain_app.data.chat.messages import REASONING
from raytrain_app.data.chat.replies.reply_format import ReplyFormat, Thinking
from raytrain_app.generation import Completion
from raytrain_app.rewards import Message, SampledReply

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Call = dict[str, Any]  # a function's `name` and `arguments`


@dataclass(frozen=True)
class Parsed:
    answer: str  # all but the reasoning
    content: str  # the answer without its calls, if `transformers` can take them out
    reasoning: str
    calls: list[Call]
    finish: str = "stop"  # or "length"; only `ReplyParser.read` knows

    def as_turn(self) -> Message:
        """Returns the reply as a server would hand it to its client."""
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message[REASONING] = self.reasoning
        if self.content != self.answer:  # otherwise any calls are still in the text
            message["tool_calls"] = [{"type": "function", "function": call} for call in self.calls]
        return message


@dataclass(frozen=True)
class ReplyParser:
    tokenizer: "PreTrainedTokenizerBase"
    format: ReplyFormat
    response_template: dict[str, Any] | None = None  # in place of the tokenizer's own

    @property
    def _template(self) -> dict[str, Any] | None:
        return self.response_template or getattr(self.tokenizer, "response_template", None)

    def parse(self, prompt: Sequence[int], reply: Sequence[int]) -> Parsed:
        text = self.tokenizer.decode(list(reply))
        end_of_prompt = self.tokenizer.decode(list(prompt[-64:]))
        reasoning, answer = self.format.split(text, end_of_prompt)
        if not self._template:
            return Parsed(answer, answer, reasoning, calls_in(answer))
        # The reply lacks its stop token, which some parsers need to close a call.
        for ending in ("", self.format.stop_string):
            with suppress(Exception):  # a model may write anything, and the parser has no one type for its errors
                parsed = self.tokenizer.parse_response(text + ending, self._template, prefix=end_of_prompt)
                calls = [_call(each.get("function", each)) for each in parsed.get("tool_calls") or ()]
                if calls and all(isinstance(call["arguments"], dict) for call in calls):
                    return Parsed(answer, (parsed.get("content") or "").strip(), reasoning, calls)
        return Parsed(answer, answer, reasoning, calls_in(answer))

    def read(self, prompt: Sequence[int], reply: Completion) -> Parsed:
        return replace(self.parse(prompt, reply.tokens), finish=reply.finish)

    def sampled_reply(self, prompt: Sequence[int], reply: Completion) -> SampledReply:
        """Returns the reply as rewards take it."""
        parsed = self.read(prompt, reply)
        text = self._text(reply.tokens)
        return SampledReply(
            ids=reply.sampled,
            finish=reply.finish,
            text=text,
            message=parsed.as_turn() if self._template else {"role": "assistant", "content": text},
            answer=parsed.answer,
            as_completion=self._as_completion(prompt, reply.tokens, parsed),
            as_turn=parsed.as_turn(),
            reasoning=parsed.reasoning,
            calls=parsed.calls,
        )

    def after_reasoning(self, reply: Sequence[int]) -> str:
        """Returns what follows a reply's reasoning, with the template's markup."""
        closing_tag = (self.format.thinking or Thinking()).closing_tag
        return self.tokenizer.decode(list(reply)).rpartition(closing_tag)[2]

    def _as_completion(self, prompt: Sequence[int], tokens: list[int], parsed: Parsed) -> str:
        if parsed.reasoning:
            return Thinking.opener + parsed.reasoning + Thinking.closer + parsed.answer
        # Decoded alone, a first token may lose its space.
        end_of_prompt = list(prompt[-8:])
        continuation = self._text(end_of_prompt + tokens).removeprefix(self._text(end_of_prompt))
        return continuation if continuation.strip() == parsed.answer else parsed.answer

    def _text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)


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
