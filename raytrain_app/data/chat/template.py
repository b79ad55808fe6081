"""Renders a chat as text, passing each part of a message in the form that the template reads."""

import inspect
import json
import re
from collections.abc import Iterator
from datetime import date
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

from jinja2 import TemplateSyntaxError

from raytrain_app.data.chat.messages import GIVEN_ROLE, IMAGES, NO_TEXT, NOTES, REASONING, Chat, Message, with_arguments
from raytrain_app.data.chat.serving import without_default_system
from raytrain_app.data.images.placeholders import content_parts, expand_placeholders, shown_images
from raytrain_app.data.rows import BadRow
from raytrain_app.errors import JobError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MARKER = "zzq7marker7qzz"  # no template trims or escapes it, and as a key it sorts last

QUESTION: Message = {"role": "user", "content": "a"}
RESULT: Message = {"role": "tool", "content": "b", "name": "f"}
_FUNCTION = {"name": "f", "description": "f", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": _FUNCTION}]
CALL = {"type": "function", "function": {"name": "f", "arguments": {MARKER: "a"}}}
CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [CALL]}

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class Refused(BadRow):
    """The template itself raised an error for these messages."""


class _CallStyle(NamedTuple):
    needs_ids: bool
    arguments_as_text: bool
    no_content: str | None


class ChatTemplate:
    def __init__(
        self, source: str, tokenizer: "PreTrainedTokenizerBase", today: date, keeps_own_roles: bool = True
    ) -> None:
        self.tokenizer = tokenizer
        # Some templates print the date. Using the run's start date keeps the tokens the same on a later day.
        self.whole_source = _TODAY.sub(lambda call: repr(today.strftime(call[2])), source)
        # An export's default system prompt is the user's text, so it says nothing of what the template can do.
        self.source = without_default_system(self.whole_source)
        self._quoted = set(re.findall(r"""(?<=["'])[\w-]+(?=["'])""", self.source))
        # Some templates have another word for a tool's role, such as `observation`.
        self._keeps_given_role = keeps_own_roles and not self.has_role("tool")

    def text(self, chat: Chat, *, as_prompt: bool = False) -> str:
        if "tool_calls" in set().union(*chat.messages):
            chat = chat.with_messages(_with_call_style(chat.messages, self._call_style))
        return self._render(chat, self.wants_parts, as_prompt)

    def has_role(self, role: str) -> bool:
        """Tells whether the template names the role. It may also print any role as it is."""
        return role in self._quoted

    def names(self, key: str) -> bool:
        """Tells whether the template could look up a field with this key."""
        return key in self._all_words or key in self._quoted or key == REASONING  # which it gets under each name

    def has_variable(self, name: str) -> bool:
        """Tells whether a row may set `name`: the template reads it, and it is no option of the rendering itself."""
        return name in self._words

    @cached_property
    def _words(self) -> set[str]:
        options = set(inspect.signature(self.tokenizer.apply_chat_template).parameters) - {"documents"}
        return self._all_words - options - {"messages", "conversations", "self"}

    @cached_property
    def _all_words(self) -> set[str]:
        return set(re.findall(r"\w+", self.source))

    @cached_property
    def wants_parts(self) -> bool:
        """Detects a template that shows content only if it is a list of parts, as some vision models' do."""
        chat = Chat([QUESTION, {"role": "assistant", "content": MARKER}])
        if MARKER in self._try_render(chat, as_parts=False):
            return False
        return MARKER in self._try_render(chat, as_parts=True)

    @cached_property
    def _call_style(self) -> _CallStyle:
        """Detects whether calls need ids, whether their arguments are JSON text, and how no content is written."""
        styles = [_CallStyle(*options) for options in product((False, True), (False, True), ("", None))]
        for style in styles:
            chat = Chat(_with_call_style([QUESTION, CALLING], style), TOOLS)
            text = self._try_render(chat, self.wants_parts)
            if MARKER in text and f"{{'{MARKER}'" not in text:  # that would be Python's spelling, not JSON
                return style
        return styles[0]

    def _try_render(self, chat: Chat, as_parts: bool) -> str:
        try:
            return self._render(chat, as_parts, as_prompt=False)
        except Refused:
            return ""

    def _render(self, chat: Chat, as_parts: bool, as_prompt: bool) -> str:
        images = shown_images(chat.messages)
        messages = [self._styled(message, as_parts) for message in chat.messages]
        options = {"tokenize": False, "add_generation_prompt": as_prompt, "chat_template": self.whole_source}
        try:
            text = self.tokenizer.apply_chat_template(messages, chat.tools, **options, **chat.arguments)
        except TemplateSyntaxError as error:
            raise JobError(f"data.chat_template: line {error.lineno} is not Jinja: {error.message}") from None
        except Exception as error:  # whatever an expression in the template raises
            keys = ", ".join(dict.fromkeys(key for message in chat.messages for key in message if key not in NOTES))
            raise Refused(
                f"the chat template refuses this row ({first_line(error)}); its messages have the keys {keys}. "
                "Mend them, or set data.chat_template."
            ) from None
        return expand_placeholders(text, images) if images else text

    def _styled(self, message: Message, as_parts: bool) -> Message:
        if not (as_parts or len(message) > 2 or message["role"] == "developer"):
            return message
        styled = {key: value for key, value in message.items() if key not in NOTES}
        if GIVEN_ROLE in message and self._keeps_given_role and self.has_role(message[GIVEN_ROLE]):
            styled["role"] = message[GIVEN_ROLE]
        if NO_TEXT in message and message["role"] == "assistant" and not message["content"]:
            styled["content"] = self._call_style.no_content
        if REASONING in message:  # each family has its own name for it
            styled["reasoning"] = styled["thinking"] = message[REASONING]
        if message["role"] == "developer" and not self.has_role("developer"):
            styled["role"] = "system"
        if styled.pop(IMAGES, None):
            styled["content"] = content_parts(message["content"])
        elif as_parts:
            styled["content"] = [{"type": "text", "text": message["content"] or ""}]
        return styled


def _with_call_style(messages: list[Message], style: _CallStyle) -> list[Message]:
    def styled(message: Message) -> Message:
        calls = message["tool_calls"]
        if style.arguments_as_text:
            texts = [json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls]
            calls = list(map(with_arguments, calls, texts))
        return {**message, "content": message["content"] or style.no_content, "tool_calls": calls}

    identified = _with_ids(messages) if style.needs_ids else messages
    return [styled(message) if "tool_calls" in message else message for message in identified]


def _with_ids(messages: list[Message]) -> Iterator[Message]:
    """Numbers the calls that have no id, and matches results to calls in order. Mistral's ids have nine characters."""
    count = 0
    unanswered = []
    for message in messages:
        if "tool_calls" in message:
            calls = [{"id": f"call{count + index:05}", **call} for index, call in enumerate(message["tool_calls"], 1)]
            count += len(calls)
            unanswered = [call["id"] for call in calls]
            yield {**message, "tool_calls": calls}
        elif message["role"] == "tool" and unanswered:
            yield {"tool_call_id": unanswered.pop(0), **message}
        else:
            yield message
