"""How a template writes a reply: what opens it, what encloses its reasoning, and what ends it.

All of this is learned by rendering a few short chats with markers in them, so there is no table of model families.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from raytrain_app.data.chat.messages import REASONING, Chat, Message
from raytrain_app.data.chat.template import CALL, CALLING, MARKER, QUESTION, RESULT, TOOLS, ChatTemplate, Refused

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Data sets write reasoning between these tags, inside a reply's text.
THINK = "<think>"
END_THINK = "</think>"

_THOUGHT = "zzq7thought7qzz"
_ANSWER: Message = {"role": "assistant", "content": MARKER}
_INLINE = f"{THINK}{_THOUGHT}{END_THINK}{MARKER}"


class Tags:
    """Finds the tokenizer's added tokens in a template's text, and the markup that looks like one."""

    def __init__(self, added_tokens: Collection[str]) -> None:
        longest_first = sorted(filter(str.strip, added_tokens), key=len, reverse=True)
        tokens = "|".join(map(re.escape, longest_first)) or "(?!)"
        self.token = re.compile(tokens)
        self.tag = re.compile(rf"{tokens}|<[^<>\s]{{1,40}}>|\[/?[A-Z_]{{1,40}}\]")

    def leading_token(self, text: str) -> str:
        """Returns the added token that `text` begins with, including the spaces before it, or ""."""
        token = self.token.match(text, len(text) - len(text.lstrip()))
        return text[: token.end()] if token else ""

    def last_token(self, text: str) -> str:
        """Returns the added token that `text` ends with, or ""."""
        end = text[-100:]
        return next((token[0] for token in self.token.finditer(end) if token.end() == len(end)), "")

    def shared_length(self, text: str, other: str) -> int:
        """Returns the length of the texts' common beginning, which never ends inside a tag."""
        length = common_length(text, other)
        nearby = (tag for each in (text, other) for tag in self.tag.finditer(each, max(length - 100, 0), length + 100))
        return min((tag.start() for tag in nearby if tag.start() < length < tag.end()), default=length)


def common_length(text: str, other: str) -> int:
    """Returns the length of the texts' common beginning. It bisects, since comparing in Python is slow."""
    low = 0
    high = min(len(text), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        if text.startswith(other[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


@dataclass(frozen=True)
class Thinking:
    """What encloses a reply's reasoning."""

    opener: str = f"{THINK}\n"
    closer: str = f"\n{END_THINK}\n\n"
    opening_tag: str = THINK
    closing_tag: str = END_THINK
    header: str = THINK  # all that the model generates before the reasoning, unless the prompt has opened the block
    before_answer: str = END_THINK  # all that lies between the reasoning and the answer, which may be a new header

    def is_opened_by(self, prompt: str) -> bool:
        return prompt[-100:].rstrip().endswith(self.opener.rstrip())

    def is_closed_by(self, prompt: str) -> bool:
        return prompt[-100:].rstrip().endswith(self.closing_tag)


@dataclass(frozen=True)
class ReplyFormat:
    """The defaults describe a model with no chat template."""

    prompt_only: str = ""  # the end of a generation prompt that a finished reply lacks, such as "<think>\n"
    opening: str = ""  # what the model generates before a plain answer
    stop_string: str = ""  # what follows an answer, through the token at which a server stops
    trailer: str = ""  # what the template writes after that
    # Without a stop string, a reply ends at the token that opens the next turn.
    token_after_answer: str = ""
    token_after_call: str = ""
    between_calls: frozenset[str] = frozenset()  # tokens that end a call, but not the turn
    thinking: Thinking | None = None  # None if the template knows nothing of reasoning
    # Whether the template shows a message's reasoning field.
    shows_reasoning_with_answer: bool = False
    shows_reasoning_with_call: bool = False
    # Whether the template keeps <think> text in a message's content.
    keeps_inline_in_last_turn: bool = True
    keeps_inline_in_history: bool = True
    special_tokens: tuple[str, ...] = field(default=(), repr=False)

    def token_after(self, message: Message) -> str:
        return self.token_after_call if "tool_calls" in message else self.token_after_answer

    def shows_reasoning_of(self, message: Message) -> bool:
        return self.shows_reasoning_with_call if "tool_calls" in message else self.shows_reasoning_with_answer

    def split(self, reply: str, prompt: str = "") -> tuple[str, str]:
        """Returns a generated reply's reasoning and its answer, without the template's markup."""
        thinking = self.thinking or Thinking()
        reasoning = ""
        reply = reply.removesuffix(self.stop_string.strip())
        opener = thinking.header.strip()
        is_plain = bool(self.opening.strip()) and reply.lstrip().startswith(self.opening.strip())
        ends = [end for end in (thinking.before_answer.strip(), thinking.closing_tag) if end in reply]
        if is_plain:
            reply = reply.lstrip().removeprefix(self.opening.strip())
        elif ends:
            before, _, reply = reply.partition(ends[0])
            reasoning = before.partition(opener)[2] if opener in before else before
        elif thinking.is_opened_by(prompt) or reply.lstrip().startswith(opener):  # the reasoning was cut short
            reasoning = reply.lstrip().removeprefix(opener)
            reply = ""
        return self._plain(reasoning), self._plain(reply)

    def _plain(self, text: str) -> str:
        for token in self.special_tokens:
            text = text.replace(token, "")
        return text.strip()


def learn_format(template: ChatTemplate, tags: Tags, stops: Collection[str], context: Chat) -> ReplyFormat:
    """Learns the format of a reply to `context`. Raises `Refused` if the template takes no plain answer there."""

    def render(*messages: Message, with_tools: bool = False) -> str:
        tools = context.tools or (TOOLS if with_tools else None)
        with suppress(Refused):
            return template.text(Chat([*context.messages, *messages], tools, context.arguments))
        return ""

    def opener_after(reply: Message, following: Message) -> str:
        alone = render(reply, with_tools=reply is CALLING)
        followed = render(reply, following, with_tools=reply is CALLING)
        return tags.leading_token(followed.rpartition(MARKER)[2].removeprefix(alone.rpartition(MARKER)[2]))

    prompt = template.text(context, as_prompt=True)
    answered = template.text(context.until(len(context.messages), _ANSWER))
    before, found, ending = answered.rpartition(MARKER)
    shared = tags.shared_length(prompt, before)
    stop_string = _stop_string(tags, ending, stops) if found else ""
    thoughtful = [render(_ANSWER | {REASONING: _THOUGHT}), render(CALLING | {REASONING: _THOUGHT}, with_tools=True)]
    inline = _ANSWER | {"content": _INLINE}
    two_calls = render(CALLING | {"tool_calls": [CALL, CALL]}, with_tools=True)
    return ReplyFormat(
        prompt_only=prompt[shared:],
        opening=before[shared:],
        stop_string=stop_string,
        trailer=ending[len(stop_string) :] if stop_string else "",
        token_after_answer="" if stop_string else opener_after(_ANSWER, QUESTION),
        token_after_call="" if stop_string else opener_after(CALLING, RESULT),
        between_calls=frozenset(tags.token.findall(two_calls.partition(MARKER)[2].rpartition(MARKER)[0])),
        thinking=_thinking(tags, thoughtful, prompt, template.source),
        shows_reasoning_with_answer=_THOUGHT in thoughtful[0],
        shows_reasoning_with_call=_THOUGHT in thoughtful[1],
        keeps_inline_in_last_turn=_INLINE in render(inline),
        keeps_inline_in_history=_INLINE in render(inline, QUESTION, _ANSWER),
        special_tokens=special_tokens_of(template.tokenizer),
    )


def special_tokens_of(tokenizer: "PreTrainedTokenizerBase | None") -> tuple[str, ...]:
    added = getattr(tokenizer, "added_tokens_decoder", {}).values()
    return tuple(token.content for token in added if token.special and token.content.strip())


def _stop_string(tags: Tags, ending: str, stops: Collection[str]) -> str:
    """Returns the part of the text after an answer that the model generates: up to the token at which it stops."""
    run = [tags.leading_token(ending)]
    if not run[0]:  # the turn is closed in plain text, if at all
        stop = next((token for token in tags.token.finditer(ending) if token[0] in stops), None)
        return ending[: stop.end()] if stop else ending.rstrip()
    # One token may close the answer, and the next the turn.
    while run[-1].strip() not in stops:
        token = tags.token.match(ending, len("".join(run)))
        if not token:
            break
        run.append(token[0])
    opens_a_header = len(run) > 1 and run[-1] not in stops and ending[len("".join(run)) :].strip()
    return "".join(run[:-1] if opens_a_header else run)


def _thinking(tags: Tags, thoughtful: list[str], prompt: str, source: str) -> Thinking | None:
    """Finds the tags around the reasoning in the first rendering that shows it."""
    for text in thoughtful:
        before, found, after = text.partition(_THOUGHT)
        between = after.partition(MARKER)[0]
        tags_before = list(tags.tag.finditer(before))
        closing = tags.tag.search(between)
        if found and tags_before and closing:
            opening = tags_before[-1]
            closer = between[: len(between) - len(between[closing.end() :].lstrip())]
            start = min(opening.start(), len(prompt)) if before.startswith(prompt) else opening.start()
            return Thinking(
                opener=before[opening.start() :],
                closer=closer,
                opening_tag=opening[0],
                closing_tag=closing[0],
                header=before[start:],
                before_answer=between if text is thoughtful[0] else closer,
            )
    if prompt.rstrip().endswith(THINK):
        return Thinking(opener=prompt[prompt.rindex(THINK) :])
    return Thinking() if THINK in source or END_THINK in source else None
