"""Derives the `response_template` by which `transformers` reads a generated reply as text, reasoning and tool calls.

It is learned from the replies that training would write for a few short chats, and is used only if it reads them all
back. It covers templates that write a call's arguments as a JSON object.
"""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from raytrain_app.data.chat.messages import REASONING, Chat, Message
from raytrain_app.data.chat.renderer import ChatSettings, Renderer
from raytrain_app.data.chat.replies.reply_format import Tags, common_length
from raytrain_app.data.chat.template import ChatTemplate
from raytrain_app.data.rows import BadRow, UnfitJob
from raytrain_app.data.tokenize.vocabulary import Vocabulary

ResponseTemplate = dict[str, Any]

_NAME = "zzq7name7qzz"
_ARGUMENTS = {"text": 'a "b" }', "values": {"numbers": [1, 2.5]}}
_PROPERTIES = {"text": {"type": "string", "description": "a"}, "values": {"type": "object", "description": "b"}}
_FUNCTION = {"name": _NAME, "description": "c", "parameters": {"type": "object", "properties": _PROPERTIES}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL = {"type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}

_QUESTION: Message = {"role": "user", "content": "Why?"}
_RESULT: Message = {"role": "tool", "content": "7", "name": _NAME}
_ANSWER: Message = {"role": "assistant", "content": "It is so."}
_THOUGHTFUL: Message = _ANSWER | {REASONING: "Let me see."}
_ONE_CALL: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_TWO_CALLS: Message = _ONE_CALL | {"tool_calls": [_CALL, _CALL]}
_JSON_CALLS = {
    "repeats": True,
    "content": "json",
    "content_args": {"allow_non_json": True},  # or the server fails on a call that is cut short
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
}


class _Turn(NamedTuple):
    prompt: str
    generated: str  # through the token at which a server stops
    message: Message  # what a client should get


class SampleReplies:
    """Replies of each kind that a template can write."""

    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary) -> None:
        # Reasoning that training writes inline stays in the content, so that the next prompt has it, as in training.
        self._renderer = Renderer(template, vocabulary, ChatSettings(targets="last"))
        self._tokenizer = template.tokenizer
        self._tags = Tags(self._tokenizer.get_added_vocab())
        self._answer = self._turn(_ANSWER)
        self._thoughtful = self._turn(_THOUGHTFUL)
        self._one_call = self._turn(_ONE_CALL)
        self._two_calls = self._turn(_TWO_CALLS)
        turns = [
            self._answer,
            self._thoughtful,
            self._one_call,
            self._two_calls,
            self._turn(_ONE_CALL | {"content": "I will ask."}),
            self._turn(_ONE_CALL | {REASONING: "Ask."}),
            self._turn(_THOUGHTFUL, _QUESTION, _ANSWER),
            self._turn(_ANSWER, _QUESTION, _ONE_CALL, _RESULT),
        ]
        self._turns = [turn for turn in turns if turn]

    def are_read_by(self, response_template: ResponseTemplate) -> bool:
        """Tells whether `transformers` gets each reply's message back from its tokens."""
        return self._are_read(self._turns, response_template)

    def _are_read(self, turns: list[_Turn], response_template: ResponseTemplate) -> bool:
        try:
            return all(self._is_read(turn, response_template) for turn in turns)
        except Exception:  # the parser has no one type for its errors
            return False

    def served_template(self, own: ResponseTemplate | None, has_other_template: bool) -> ResponseTemplate | None:
        """Returns the tokenizer's `own` settings if they fit the chat template, and otherwise derives new ones."""
        if own and (not has_other_template or self.are_read_by(own)):
            return own
        return self.response_template()

    def response_template(self) -> ResponseTemplate | None:
        """Returns settings that read every reply. Returns None if there are none, or if replies are only text."""
        if not (self._answer and (self._thoughtful or self._one_call)):
            return None
        ends = sorted(self._renderer.end_tokens)
        fields: dict[str, Any] = {"content": {"close_pattern": rf"\s*{_any_of(ends)}", "content": "text"}}
        thinking = self._renderer.format.thinking
        if thinking:
            fields[REASONING] = {
                "open_pattern": rf"\s*{self._pattern(thinking.opener)}\s*",
                "close_pattern": rf"\s*{self._pattern(thinking.closer)}\s*",
                "content": "text",
            }
        if self._one_call:
            fields["tool_calls"] = self._calls_field(self._one_call, ends)
        derived = {"defaults": {"role": "assistant"}, "start_anchor": self._header(self._answer), "fields": fields}
        return derived if all(fields.values()) and self.are_read_by(derived) else None

    def channel_template(self) -> ResponseTemplate | None:
        """Returns settings for a template that gives each part of a reply a header, as gpt-oss's does.

        Text outside the known headers would be dropped, so these are for episodes, and not for an export.
        """
        reply_format = self._renderer.format
        thinking = reply_format.thinking
        if not (self._answer and self._one_call and thinking and reply_format.opening.strip()):
            return None
        ends = _any_of(sorted(self._renderer.end_tokens))
        # A trained model may put other words between a call's name and its arguments than the template does.
        call = rf"{re.escape(self.call_opener or '')}(?P<name>[^\s<>]+)[^{{]*?{self._pattern(thinking.opener)}"
        fields = {
            REASONING: {"open": thinking.header, "close": thinking.closer, "content": "text"},
            "content": {"open": reply_format.opening, "close_pattern": ends, "content": "text"},
            "tool_calls": {"open_pattern": call, "close_pattern": ends, **_JSON_CALLS},
        }
        derived = {"defaults": {"role": "assistant"}, "start_anchor": self._header(self._answer), "fields": fields}
        # Such a template writes the text before a call as reasoning.
        readable = [turn for turn in self._turns if not (turn.message["content"] and "tool_calls" in turn.message)]
        return derived if self._are_read(readable, derived) else None

    @property
    def call_opener(self) -> str | None:
        """What a reply has at the start of each tool call, or None if the template writes no calls."""
        if not self._one_call:
            return None
        before = self._before_the_name(self._one_call).strip()
        tag = self._tags.tag.match(before)
        is_only_in_calls = tag and not (self._answer and tag[0] in self._answer.generated)
        return tag[0] if tag and is_only_in_calls else before

    def _before_the_name(self, one_call: _Turn) -> str:
        before = one_call.generated.partition(_NAME)[0]
        thinking = self._renderer.format.thinking
        return before.rpartition(thinking.closing_tag)[2] if thinking else before

    def _turn(self, message: Message, *earlier: Message) -> _Turn | None:
        """Returns the reply as training writes it, or None if the template has no place for some part of it."""
        messages = [*earlier, message] if earlier and earlier[-1] is _RESULT else [*earlier, _QUESTION, message]
        tools = _TOOLS if any("tool_calls" in each for each in messages) else None
        try:
            transcript = self._renderer.render(Chat(messages, tools)).transcripts[-1]
        except (BadRow, UnfitJob):
            return None
        reply = transcript.replies[-1]
        return _Turn(transcript.text[: reply.start], transcript.text[reply.start : reply.stop], message)

    def _is_read(self, turn: _Turn, response_template: ResponseTemplate) -> bool:
        prompt = self._tokenizer.encode(turn.prompt, add_special_tokens=False)
        generated = self._tokenizer.encode(turn.generated, add_special_tokens=False)
        parsed = self._tokenizer.parse_response(generated, response_template, prefix=prompt)
        return (
            parsed.get("content", "") == turn.message["content"]
            and (parsed.get(REASONING) or parsed.get("thinking")) == turn.message.get(REASONING)
            and parsed.get("tool_calls") == turn.message.get("tool_calls")
        )

    def _header(self, turn: _Turn) -> str:
        """Returns what opens the assistant's turn in a prompt, without any thinking block that the prompt begins."""
        question = self._renderer.template.text(Chat([_QUESTION]))
        header = turn.prompt[common_length(turn.prompt, question) :]
        thinking = self._renderer.format.thinking
        if thinking:
            header = header.partition(thinking.opening_tag)[0].partition(thinking.closing_tag)[0]
        return header

    def _calls_field(self, one_call: _Turn, ends: Collection[str]) -> dict[str, Any] | None:
        """Returns the field that reads calls, or None if their arguments are not JSON that follows their name."""
        arguments = json.dumps(_ARGUMENTS)
        rest = one_call.generated.partition(_NAME)[2]
        middle, found, after = rest.partition(arguments)
        if not found:
            return None
        opening = self._pieces(self._before_the_name(one_call))
        closing = self._pieces(after)
        if self._two_calls:
            # What lies between two calls belongs to each call. The rest encloses the whole list.
            between = self._pieces(self._two_calls.generated.partition(arguments)[2].partition(_NAME)[0])
            list_start = len(opening) - _shared(opening[::-1], between[::-1])
            call_end = _shared(closing, between)
            list_end = [piece for piece in closing[call_end:] if piece not in ends]
            opener = _optional(opening[:list_start]) + _spaced(opening[list_start:])
            closer = _spaced(closing[:call_end]) + _optional(list_end)
        else:
            opener = _spaced(opening)
            closer = _spaced([piece for piece in closing if piece not in ends]) + rf"\s*{_any_of(ends)}"
        return {
            "open_pattern": rf"{opener}\s*(?P<name>[^\s\"<>]+){_spaced(self._pieces(middle))}\s*",
            "close_pattern": closer,
            **_JSON_CALLS,
        }

    def _pattern(self, text: str) -> str:
        return r"\s*".join(map(re.escape, self._pieces(text)))

    def _pieces(self, text: str) -> list[str]:
        """Splits markup into tags, quoted or bare words, and single signs. Spaces are left out."""
        return re.findall(rf'{self._tags.tag.pattern}|"\w+"|\w+|\S', text)


def _shared(pieces: list[str], others: list[str]) -> int:
    """Returns the length of the lists' common beginning."""
    for index, (piece, other) in enumerate(zip(pieces, others, strict=False)):
        if piece != other:
            return index
    return min(len(pieces), len(others))


def _spaced(pieces: list[str]) -> str:
    """Returns a pattern for the pieces in order, with any spaces before each."""
    return "".join(rf"\s*{re.escape(piece)}" for piece in pieces)


def _optional(pieces: list[str]) -> str:
    return f"(?:{_spaced(pieces)})?" if pieces else ""


def _any_of(tokens: Collection[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, tokens))})"
