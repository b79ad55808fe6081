"""A chat as text, and where in that text the assistant speaks.

Templates rarely mark the replies, so they are found by rendering the chat again with a marker in
place of each. What lies between the markers is the template's own text.
"""

import re
from dataclasses import dataclass
from datetime import date
from typing import Any

from jinja2 import TemplateError

from raytrain_app.data.rows import BadRow
from raytrain_app.job.errors import first_line

Message = dict[str, Any]

_MARKER = "\ue000reply\ue001"  # private-use characters, which no template trims or rewrites
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class RenderedChat:
    text: str
    replies: list[range]  # characters of each trained reply, through its end-of-turn token
    stop: str  # what ends the last reply


def checked_messages(messages: Any, system: str | None) -> list[Message]:
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise BadRow('messages is not a list of objects; write [{"role": "user", "content": "..."}, ...].')
    for number, message in enumerate(messages, 1):
        if message.get("role") not in _ROLES:
            raise BadRow(f"message {number} has the role {message.get('role')!r}; use {', '.join(_ROLES)}.")
        if message.get("tool_calls"):
            raise BadRow(f"message {number} has tool_calls, which are not supported; write them as content.")
        if not isinstance(message.get("content"), str):
            raise BadRow(f"message {number} has no text; give it a content that is a string.")
        if is_trained(message) and not message["content"].strip():
            raise BadRow(f"message {number} is a blank reply; fill it in or remove the row.")
    if not any(map(is_trained, messages)):
        raise BadRow("there is no assistant message to train on; add one or remove the row.")
    return with_system(messages, system)


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """A row's own system message wins over the job's."""
    if system is None or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system}, *messages]


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


class ChatTemplate:
    def __init__(self, tokenizer: Any, today: date) -> None:
        self._tokenizer = tokenizer
        # Some templates print the date. The run's own keeps its tokens the same on any later day.
        self._template = _TODAY.sub(lambda call: repr(today.strftime(call[2])), tokenizer.get_chat_template())
        added = sorted((token for token in tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)
        self._leading_token = re.compile(rf"\s*(?:{'|'.join(map(re.escape, added)) or '(?!)'})")

    def text(self, messages: list[Message], *, as_prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=as_prompt, chat_template=self._template
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise BadRow(f"the chat template refuses this row ({first_line(error)}); mend its messages.") from None

    def render(self, messages: list[Message]) -> RenderedChat:
        turns = [index for index, message in enumerate(messages) if is_trained(message)]
        text = self.text(messages)
        marked = [{**m, "content": _MARKER} if is_trained(m) else m for m in messages]
        before, *afters = self.text(marked).split(_MARKER)
        if len(afters) != len(turns):
            raise BadRow("the chat template leaves out or repeats a reply; use a model whose template doesn't.")

        ending = afters[-1] if turns[-1] == len(messages) - 1 else self._ending(marked[: turns[-1] + 1])
        closer = token[0] if (token := self._leading_token.match(ending)) else ending.rstrip()
        if not closer and self._tokenizer.eos_token and turns[-1] == len(messages) - 1:
            closer = afters[-1] + self._tokenizer.eos_token  # or the model would never learn to stop
            text, afters[-1] = text + self._tokenizer.eos_token, closer

        replies: list[range] = []
        position = 0
        for turn, after in zip(turns, afters, strict=True):
            start = position + _shared_length(text[position:], before)
            position = _end_of_reply(text, start, messages[turn]["content"], after)
            # What the template adds past its generation prompt (an empty thinking block) is the model's to say.
            prompt = self.text(messages[:turn], as_prompt=True) if turn else None
            if prompt and text.startswith(prompt) and prompt != self.text(messages[:turn]):
                start = min(start, len(prompt))
            token = self._leading_token.match(after)
            closing = closer if after.startswith(closer) else token[0] if token else ""
            replies.append(range(start, position + len(closing)))
            before = after
        return RenderedChat(text, replies, closer.strip())

    def _ending(self, marked: list[Message]) -> str:
        return self.text(marked).rpartition(_MARKER)[2]


def _shared_length(text: str, other: str) -> int:
    if text.startswith(other):
        return len(other)
    return next((i for i, (a, b) in enumerate(zip(text, other, strict=False)) if a != b), len(text))


def _end_of_reply(text: str, start: int, content: str, after: str) -> int:
    for form in (content, content.strip()):
        if text.startswith(form + after, start):
            return start + len(form)
    # The template rewrote the reply, or the next one's opening; its closing text still follows.
    for following in (after, after.partition("\n")[0]):
        if following and (end := text.find(following, start)) >= 0:
            return end
    raise BadRow("the chat template rewrites a reply beyond recognition; give this row as input_ids and labels.")
