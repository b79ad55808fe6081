"""Special tokens that are typed in a message, such as `<|im_end|>`. The tokenizer would read each as the real token."""

import re
from collections.abc import Collection
from typing import Any

from raytrain_app.data.chat.messages import REASONING, Chat
from raytrain_app.data.tokenize.vocabulary import as_plain_text

_TYPED = ("content", REASONING, "tool_calls")


class TypedTokens:
    def __init__(self, tokens: Collection[str]) -> None:
        longest_first = sorted(tokens, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._first_characters = {token[0] for token in tokens}

    def found_in(self, chat: Chat) -> list[str]:
        text = "\n".join(str(message[key]) for message in chat.messages for key in _TYPED if key in message)
        may_have_one = any(character in text for character in self._first_characters)
        return sorted(set(self._pattern.findall(text))) if may_have_one else []

    def made_plain(self, chat: Chat) -> Chat:
        """Marks the typed tokens, so that they are tokenised as ordinary text."""
        messages = []
        for message in chat.messages:
            plain = {key: self._plain(message[key]) for key in _TYPED if key in message}
            messages.append(message | plain)
        return chat.with_messages(messages)

    def _plain(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._plain(item) for item in value]
        if isinstance(value, str):
            return self._pattern.sub(lambda token: as_plain_text(token[0]), value)
        return value
