"""A chat as text."""

import json
import re
from datetime import date
from functools import cached_property
from itertools import product
from typing import Any

from jinja2 import TemplateSyntaxError

from raytrain_app.data.chat.messages import Chat, Message, with_arguments
from raytrain_app.data.rows import BadRow
from raytrain_app.job.errors import JobError, first_line

MARKER = "zzq7marker7qzz"  # no template trims or escapes it, and as a key it sorts last

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FUNCTION = {"name": "f", "description": "f", "parameters": {"type": "object", "properties": {}}}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {MARKER: "a"}}}
_CALLING = Chat(
    [{"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls": [_CALL]}],
    [{"type": "function", "function": _FUNCTION}],
)


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Any, today: date) -> None:
        self.tokenizer = tokenizer
        # Some templates print the date. The run's own keeps its tokens the same on any later day.
        self.source = _TODAY.sub(lambda call: repr(today.strftime(call[2])), source)
        self.added_tokens = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._leading_token = re.compile(rf"\s*(?:{'|'.join(map(re.escape, self.added_tokens)) or '(?!)'})")

    def text(self, chat: Chat, *, as_prompt: bool = False) -> str:
        messages = [_styled(m, *self._call_style) if "tool_calls" in m else m for m in chat.messages]
        return self._render(messages, chat.tools, as_prompt)

    def leading_token(self, text: str) -> str:
        """The added token that `text` begins with, and the spaces before it, or nothing."""
        return token[0] if (token := self._leading_token.match(text)) else ""

    @cached_property
    def _call_style(self) -> tuple[bool, str | None]:
        """Templates want a call's arguments as an object or as JSON text, and no content as "" or absent."""
        for style in product((False, True), ("", None)):
            try:
                text = self._render([_CALLING.messages[0], _styled(_CALLING.messages[1], *style)], _CALLING.tools)
            except BadRow:
                continue
            if MARKER in text and f"{{'{MARKER}'" not in text:  # that would be Python's spelling, not JSON
                return style
        return False, ""

    def _render(self, messages: list[Message], tools: Any, as_prompt: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools, tokenize=False, add_generation_prompt=as_prompt, chat_template=self.source
            )
        except TemplateSyntaxError as error:
            raise JobError(f"data.chat_template: line {error.lineno} is not Jinja: {error.message}") from None
        except Exception as error:  # whatever an expression in the template raises
            advice = "mend its messages, or set data.chat_template"
            raise BadRow(f"the chat template refuses this row ({first_line(error)}); {advice}.") from None


def _styled(message: Message, arguments_as_text: bool, no_content: str | None) -> Message:
    calls = message["tool_calls"]
    if arguments_as_text:
        calls = [with_arguments(call, json.dumps(call["function"]["arguments"], ensure_ascii=False)) for call in calls]
    return {**message, "content": message["content"] or no_content, "tool_calls": calls}
