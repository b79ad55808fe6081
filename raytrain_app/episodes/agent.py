"""What the workers need to play episodes: the user's code, and how turns are written and read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from raytrain_app.data.chat.messages import Message
from raytrain_app.data.chat.reading import read_chat
from raytrain_app.data.tokenize.encoder import RowEncoder
from raytrain_app.episodes.environments.runner import AgentCode
from raytrain_app.generation import Prompt
from raytrain_app.generation.parsing import ReplyParser

_TAG_IN_A_TEMPLATE = re.compile(r"</?[\w|]{2,40}>|\[/?[A-Z_]{3,40}\]")


@dataclass(frozen=True)
class Agent:
    code: AgentCode
    title: str  # names the code in an error, with its key
    schemas: list[dict[str, Any]]  # of the tools
    has_reward: bool
    responds: bool
    encoder: RowEncoder
    response_template: dict[str, Any] | None  # by which a server parses the export's replies
    call_opener: str | None
    max_turns: int
    max_length: int  # of a turn's prompt and reply
    timeout: float  # of a call

    @cached_property
    def parser(self) -> ReplyParser:
        return ReplyParser(self.encoder.vocabulary.needed_tokenizer, self.encoder.reply_format, self.response_template)

    def prompt(self, messages: Sequence[Message], tools: list[dict[str, Any]] | None, arguments: Any) -> Prompt:
        """Returns the tokens that a server builds for the next reply. Raises `BadRow` if the template refuses."""
        context = [each | {"weight": 0} if each["role"] == "assistant" else each for each in messages]
        return self.encoder.prompt("messages", read_chat("the episode", context, tools, arguments, may_be_blank=True))

    def as_plain_text(self, text: str) -> str:
        """Breaks any token or tag of the template in a text from outside, so that the text can't forge a turn."""
        return _broken(self._markup, text)

    def without_special_tokens(self, value: Any) -> Any:
        """Breaks the special tokens in a text or a message, which would otherwise act as markup in the next prompt."""
        if isinstance(value, dict):
            return {self.without_special_tokens(key): self.without_special_tokens(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.without_special_tokens, value))
        if not isinstance(value, str):
            return value
        return _broken(self._special_tokens, value.encode(errors="replace").decode())  # JSON can spell a lone surrogate

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        renderer = self.encoder.renderer
        assert renderer
        return _start_of_any({*renderer.format.special_tokens, *renderer.markup.turn_tokens})

    @cached_property
    def _markup(self) -> re.Pattern[str]:
        renderer = self.encoder.renderer
        assert renderer
        source = renderer.template.source
        added = [token for token in self.encoder.vocabulary.needed_tokenizer.get_added_vocab() if token in source]
        tags = _TAG_IN_A_TEMPLATE.findall(source)
        return _start_of_any({*renderer.format.special_tokens, *renderer.markup.turn_tokens, *added, *tags})


def _start_of_any(tokens: set[str]) -> re.Pattern[str]:
    """Returns a pattern for the first character of any of the tokens, even where one lies inside another."""
    visible = sorted(token for token in tokens if len(token.strip()) > 1)
    return re.compile(f"(?={'|'.join(map(re.escape, visible)) or '(?!)'})(.)", re.DOTALL)


def _broken(pattern: re.Pattern[str], text: str) -> str:
    """The text itself changes, with a space, so that a server and a later `sft` run tokenise it as the episode did."""
    return pattern.sub(r"\1 ", text)
