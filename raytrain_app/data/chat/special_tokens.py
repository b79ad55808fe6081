"""Special tokens that are typed in a row, such as `<|im_end|>`. The tokenizer would read each as the real token."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from raytrain_app.data.chat.messages import GENERATED, MASKED, REASONING, ROLES, Chat, Message, own_fields
from raytrain_app.data.chat.template import ChatTemplate
from raytrain_app.data.rows import BadRow
from raytrain_app.data.tokenize.vocabulary import as_plain_text

_TYPED = ("content", REASONING, "tool_calls")


def typed_token_error(place: str, token: str, can_be_text: bool) -> BadRow:
    as_text = "text to tokenise it as ordinary text, or to " if can_be_text else ""
    return BadRow(
        f"{place} has {token} typed in it, which the model would read as the end or the start of a turn. Take it out, "
        f"or set data.special_tokens to {as_text}keep to use the real token."
    )


@dataclass(frozen=True)
class TypedTokens:
    """Finds some tokens in a row's values, and marks them to be tokenised as ordinary text."""

    tokens: Collection[str]
    unsplit: Collection[str] = ()  # those that the tokenizer finds even when it is told to split special tokens

    def found_in(self, value: Any) -> list[str]:
        text = str(value)
        may_have_one = any(character in text for character in self._first_characters)
        return self._pattern.findall(text) if may_have_one else []

    def made_plain(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.made_plain(key): self.made_plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.made_plain(item) for item in value]
        return self._pattern.sub(self._marked, value) if isinstance(value, str) else value

    def _marked(self, match: re.Match[str]) -> str:
        token = match[0]
        if token in self.unsplit and len(token) > 1:
            return as_plain_text(token[0]) + as_plain_text(token[1:])
        return as_plain_text(token)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.tokens, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @cached_property
    def _first_characters(self) -> set[str]:
        return {token[0] for token in self.tokens}


@dataclass(frozen=True)
class TypedInChats:
    """Looks for typed tokens in every part of a chat that the template may write."""

    typed: TypedTokens
    template: ChatTemplate
    is_everywhere: bool  # or else only in the messages' content, reasoning and calls

    def found_in(self, chat: Chat) -> list[tuple[str, str]]:
        """Returns each typed token, after the place that has it."""
        values = list(self._values(chat))
        if not self.typed.found_in("\n".join([str(value) for _, value in values])):
            return []
        return [(_described(chat, place), token) for place, value in values for token in self.typed.found_in(value)]

    def made_plain(self, chat: Chat) -> Chat:
        plain = self.typed.made_plain
        messages = [message | {key: plain(message[key]) for key in self._keys(message)} for message in chat.messages]
        if not self.is_everywhere:
            return chat.with_messages(messages)
        for given, message in zip(chat.messages, messages, strict=True):
            if MASKED in given:  # the marks move the characters after them
                text = given["content"]
                message[MASKED] = [tuple(len(plain(text[:end])) for end in ends) for ends in given[MASKED]]
        arguments = chat.arguments | {name: plain(chat.arguments[name]) for name in _with_text(chat.arguments)}
        return replace(chat, messages=messages, tools=plain(chat.tools), arguments=arguments)

    def _values(self, chat: Chat) -> Iterator[tuple[int | str, Any]]:
        for turn, message in enumerate(chat.messages):
            for key in self._keys(message):
                yield turn, message[key]
        if self.is_everywhere:
            if chat.tools:
                yield "a tool's definition", chat.tools
            for name in _with_text(chat.arguments):
                yield f"{name} in chat_template_kwargs", chat.arguments[name]

    def _keys(self, message: Message) -> list[str]:
        if GENERATED in message:
            return []
        keys = [key for key in _TYPED if key in message]
        if self.is_everywhere and len(message) > 2:
            keys += filter(self.template.names, own_fields(message))
        if message["role"] not in ROLES:
            keys.append("role")
        return keys


def _with_text(arguments: dict[str, Any]) -> list[str]:
    """Returns the template's variables other than those, such as `eos_token`, that are meant to hold a token."""
    return [name for name in arguments if not name.endswith("_token")]


def _described(chat: Chat, place: int | str) -> str:
    if isinstance(place, str):
        return place
    role = chat.messages[place]["role"]
    return "the system prompt" if role == "system" else f"message {place + 1} ({role})"
