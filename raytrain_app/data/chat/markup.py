"""What a template writes around the turns of a chat, by which typed turns and templated prompts are recognised."""

import re
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property

from raytrain_app.data.chat.messages import Chat, Message
from raytrain_app.data.chat.replies.reply_format import END_THINK, THINK, ReplyFormat, Tags
from raytrain_app.data.chat.template import CALLING, MARKER, RESULT, TOOLS, ChatTemplate, Refused

_SYSTEM: Message = {"role": "system", "content": "zzq7system7qzz"}
_QUESTION: Message = {"role": "user", "content": "zzq7question7qzz"}
_ANSWER: Message = {"role": "assistant", "content": "zzq7answer7qzz"}
_NEXT_QUESTION: Message = {"role": "user", "content": "zzq7next7qzz"}
_RESULT: Message = RESULT | {"content": "zzq7result7qzz"}


class Markup:
    def __init__(self, template: ChatTemplate, tags: Tags, format: ReplyFormat, end_tokens: Collection[str]) -> None:
        self._template = template
        self._tags = tags
        self._format = format
        self._end_tokens = tuple(sorted(end_tokens))
        self._bos: str = template.tokenizer.bos_token or ""

    @cached_property
    def turn_tokens(self) -> frozenset[str]:
        """The tokens that open or close a chat or a turn. Those around reasoning and tool calls are not among them."""
        find = self._tags.token.findall
        history = self._text(_QUESTION, _ANSWER, _NEXT_QUESTION)
        tokens = {*find(self._header), *find(_between(history, _ANSWER, _NEXT_QUESTION)), *self._end_tokens}
        tokens.update(token for opening in self._openings for token in find(opening)[:1])
        with suppress(Refused):
            called = self._template.text(Chat([_QUESTION, CALLING], TOOLS))
            answered = self._template.text(Chat([_QUESTION, CALLING, _RESULT], TOOLS))
            around_result = set(find(answered.rpartition(MARKER)[2])) - set(find(called))
            tokens |= around_result.intersection(self._format.special_tokens)
        return frozenset(tokens - {THINK, END_THINK})

    def has_written(self, prompt: str, completion: str) -> bool:
        """Tells whether the template has been applied to the texts: they open as a chat does, and close a question."""
        if not self._header or not prompt.lstrip().startswith(self._openings):
            return False
        closing = self._tags.tag.match(self._header)
        if closing and prompt.rstrip().endswith(closing[0]):
            return True
        return bool(re.search(r"\s*".join(map(re.escape, self._header.split())), prompt + completion))

    def completed(self, prompt: str, completion: str) -> tuple[str, str]:
        """Gives templated texts the template's one BOS token and its stop token, if they lack them."""
        bos = self._bos
        if bos and bos not in self._header:  # some tokenizers call the token that opens each turn their BOS
            completion = completion.removeprefix(bos) if bos not in self._end_tokens else completion
            if self._first_prompt.startswith(bos) and not prompt.lstrip().startswith(bos):
                prompt = bos + prompt
        if completion and not self._last_stop(self._without_trailer(completion)):
            completion += self._format.stop_string + self._format.trailer
        return prompt, completion

    def through_stop(self, completion: str) -> tuple[str, str]:
        """Returns a completed reply through the token at which a server stops, and that token."""
        reply = self._without_trailer(completion)
        stop = self._last_stop(reply)
        if not stop:
            end = self._template.tokenizer.eos_token or ""
            return reply + end, end
        while self._last_stop(reply.removesuffix(stop).rstrip()) in self._end_tokens:
            reply = reply.removesuffix(stop).rstrip()
            stop = self._last_stop(reply)
        return reply, stop

    def _without_trailer(self, completion: str) -> str:
        reply = completion.rstrip()
        shorter = reply.removesuffix(self._format.trailer.strip()).rstrip()
        return shorter if self._last_stop(shorter) else reply

    def _last_stop(self, reply: str) -> str:
        """Returns the stop token that a reply ends with, or the plain text that stands in for one, or ""."""
        stops = (*self._end_tokens, self._format.stop_string.strip())
        return next((stop for stop in stops if stop and reply.endswith(stop)), "")

    @cached_property
    def _first_prompt(self) -> str:
        return self._text(_QUESTION, as_prompt=True)

    @cached_property
    def _header(self) -> str:
        """What lies between a question and its answer in every chat, up to any thinking block."""
        in_prompt = self._first_prompt.partition(_QUESTION["content"])[2]
        in_chat = _between(self._text(_QUESTION, _ANSWER), _QUESTION, _ANSWER)
        header = in_prompt[: self._tags.shared_length(in_prompt, in_chat)]
        thinking = self._format.thinking
        for tag in (THINK, END_THINK, *([thinking.opening_tag] if thinking else [])):
            header = header.partition(tag)[0]
        return header.strip()

    @cached_property
    def _openings(self) -> tuple[str, ...]:
        """The ways in which a chat's text begins: a tag, or else the plain text before the first message."""
        with_system = self._text(_SYSTEM, _QUESTION, as_prompt=True)
        history = self._text(_QUESTION, _ANSWER, _NEXT_QUESTION)
        starts = [
            self._first_prompt.partition(_QUESTION["content"])[0],
            with_system.partition(_SYSTEM["content"])[0].partition(_QUESTION["content"])[0],
        ]
        starts += [start.removeprefix(self._bos) for start in starts]
        later_turn = _between(history, _ANSWER, _NEXT_QUESTION).partition(self._format.stop_string or MARKER)[2]
        openings = []
        for start in filter(None, map(str.strip, [*starts, later_turn])):
            tag = self._tags.tag.match(start)
            openings.append(tag[0] if tag else start)
        return tuple(dict.fromkeys(openings))

    def _text(self, *messages: Message, as_prompt: bool = False) -> str:
        """Renders the messages, after a system message if the template insists on one. Returns "" if it refuses."""
        for given in (list(messages), [_SYSTEM, *messages]):
            with suppress(Refused):
                return self._template.text(Chat(given), as_prompt=as_prompt)
        return ""


def _between(text: str, first: Message, second: Message) -> str:
    between, found, _ = text.partition(first["content"])[2].partition(second["content"])
    return between if found else ""
