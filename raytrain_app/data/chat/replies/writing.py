"""Writes each reply of a chat as a served model would generate it, after the prompt that a server would build.

Many templates render a turn differently once another follows it. So each reply is rendered as the last message, and
replies share a transcript only where the later prompt repeats the earlier prompt and reply exactly.
"""

import re
from collections.abc import Collection, Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from raytrain_app.data.chat.messages import MASKED, REASONING, Chat, Message, shape_of, without_reasoning
from raytrain_app.data.chat.replies.reply_format import END_THINK, THINK, ReplyFormat, Tags, Thinking
from raytrain_app.data.chat.template import MARKER, ChatTemplate, Refused
from raytrain_app.data.rows import BadRow

MAX_SPLIT_CHARACTERS = 256 << 20  # of all of a chat's transcripts
_LONG_HISTORY = 16  # messages
_INLINE = re.compile(rf"\s*({THINK})?(.*?){END_THINK}\s*(.*)", re.DOTALL)

UNASKED = "an assistant turn that no server would ask for, since no prompt can precede it; it is context only"
THINKS_ANYWAY = (
    "reasoning after a prompt that turns thinking off; it is trained as it is, but if you will serve with thinking on, "
    "set the template's variable in data.chat_template_args, as in {enable_thinking: true}"
)


@dataclass(frozen=True)
class Reply:
    turn: int
    start: int
    stop: int
    stop_string: str  # the token at which a server stops, or the plain text that stands in for one
    masked: tuple[tuple[int, int], ...] = ()  # ranges of the transcript that the row leaves out of the loss


@dataclass
class Transcript:
    """A text in which all that precedes each reply is that reply's prompt."""

    text: str
    replies: list[Reply]


@dataclass
class ReplyWriter:
    """Writes the replies of one chat."""

    template: ChatTemplate
    tags: Tags
    format: ReplyFormat
    stops: Collection[str]
    chat: Chat
    warnings: set[str] = field(default_factory=set)
    _is_local: dict[Hashable, bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.chat = with_reasoning_fields(self.chat, self.format, self.template.source)
        self._whole = self.template.text(self.chat)

    def transcripts(self, last_only: bool = False) -> list[Transcript]:
        """Returns the chat's transcripts, in the order of their last replies."""
        found: list[Transcript] = []
        size = 0
        for turn in reversed(self.chat.trained_turns):
            served = self.served(turn)
            if not served:
                self.warnings.add(UNASKED)
                continue
            text, reply = served
            holder = _transcript_holding(found[-1:] + found[:1], text, reply)
            if holder:
                holder.replies.insert(0, reply)
            elif found:
                found.append(Transcript(text, [reply]))
                size += len(text)
            else:
                found.append(Transcript(self._whole if self._whole.startswith(text) else text, [reply]))
            if size > MAX_SPLIT_CHARACTERS:
                raise BadRow(
                    "the chat template rewrites earlier turns, so each reply needs its own copy of them, and the "
                    f"copies may hold {MAX_SPLIT_CHARACTERS >> 20} MiB of text at most; split the chat."
                )
            if last_only:
                break
        if not found:
            raise BadRow("there is no assistant message to train on; add one after a user's, or remove the row.")
        return found[::-1]

    def served(self, turn: int) -> tuple[str, Reply] | None:
        """Returns the turn's prompt followed by its reply, or None if the template can build no such prompt."""
        try:
            prompt = self.template.text(self.chat.until(turn), as_prompt=True)
        except Refused:
            return None
        message = self.chat.messages[turn]
        thinking = self.format.thinking
        body = self._as_in_history(turn, prompt) or self._generated(turn, prompt)
        text, stop_string = self._ended(body, turn)
        if REASONING in message and thinking and thinking.is_closed_by(prompt):
            self.warnings.add(THINKS_ANYWAY)
        start = len(prompt)
        return prompt + text, Reply(turn, start, start + len(text), stop_string, _masked(message, text, start))

    def _as_in_history(self, turn: int, prompt: str) -> str | None:
        """Returns a plain answer to a user, if the whole chat has it in the form of a new one. This saves a render."""
        previous, message = self.chat.messages[turn - 1 : turn + 1]
        if previous["role"] != "user" or message.keys() != {"role", "content"} or self.format.prompt_only:
            return None
        text = self.format.opening + message["content"] + self.format.stop_string
        if self.format.stop_string and self._whole.startswith(prompt + text):
            return text + self.format.trailer
        return None

    def _generated(self, turn: int, prompt: str) -> str:
        """Returns what follows the prompt. In a long chat, that is usually the same after the last exchange alone."""
        messages = self.chat.messages
        if turn < _LONG_HISTORY:
            return self._continuation(self.chat, turn, prompt)
        asked = next((index for index in range(turn, 0, -1) if messages[index]["role"] == "user"), 0)
        recent = messages[asked : turn + 1]
        if messages[0]["role"] == "system":
            recent.insert(0, messages[0])
        shape = tuple(map(shape_of, recent))
        short = None
        if asked and self._is_local.get(shape, True):
            window = self.chat.with_messages(recent)
            with suppress(Refused):
                short_prompt = self.template.text(window.until(-1), as_prompt=True)
                short = self._continuation(window, len(recent) - 1, short_prompt)
        if short is not None and shape in self._is_local:
            return short
        full = self._continuation(self.chat, turn, prompt)
        self._is_local[shape] = short == full
        return full

    def _continuation(self, chat: Chat, turn: int, prompt: str) -> str:
        message = chat.messages[turn]
        thinking = self.format.thinking
        reasoning = None
        if thinking and not self.format.shows_reasoning_of(message):
            # The template would drop the reasoning, though the model generates it, so it is written here.
            shown = message
            if not self.format.keeps_inline_in_last_turn:
                shown = _with_reasoning_field(message, self.template.source)
            if REASONING in shown:
                reasoning = shown[REASONING]
                message = without_reasoning(shown)
        text = self._as_last(chat, turn, message, prompt)
        is_aligned = text.startswith(prompt)
        body = text[len(prompt) :] if is_aligned else self._realigned(chat.until(turn, message), prompt, text)
        if thinking and reasoning:
            return _with_reasoning(thinking, prompt, reasoning, body)
        if thinking and not is_aligned and thinking.is_opened_by(prompt):
            body = body.removeprefix(thinking.opening_tag)
            # Unless the block is closed, a server takes the whole answer for reasoning.
            return body if thinking.closing_tag in body else thinking.closer.lstrip() + body
        return body

    def _as_last(self, chat: Chat, turn: int, message: Message, prompt: str) -> str:
        """Renders the chat with `message` as its last."""
        if chat is self.chat and turn == len(chat.messages) - 1 and message is chat.messages[turn]:
            return self._whole
        try:
            return self.template.text(chat.until(turn, message))
        except Refused:  # the template may insist that something follows, as it does in the whole chat
            end = self._whole.find(self.format.stop_string, len(prompt)) if self.format.stop_string else -1
            if end < 0 or not self._whole.startswith(prompt):
                raise
            return self._whole[:end] + self.format.stop_string + self.format.trailer

    def _realigned(self, chat: Chat, prompt: str, text: str) -> str:
        """Returns the last message's part of `text`, which does not begin with `prompt`."""
        history = prompt.removesuffix(self.format.prompt_only)
        if text.startswith(history):
            return text[len(history) :]
        # The reply may have changed how earlier turns are written, so only what follows the previous turn is compared.
        *earlier, previous, reply = chat.messages
        marked = chat.with_messages([*earlier, previous | {"content": previous["content"] + MARKER}, reply])
        prompt = self.template.text(marked.until(-1), as_prompt=True).rpartition(MARKER)[2]
        text = self.template.text(marked).rpartition(MARKER)[2]
        start = self.tags.shared_length(prompt, text)
        thinking = self.format.thinking
        if thinking and REASONING in reply and thinking.is_closed_by(prompt):
            opened = text.rfind(thinking.opening_tag, 0, start + len(thinking.opening_tag))
            if opened >= 0:
                start = opened
        return text[start:]

    def _ended(self, body: str, turn: int) -> tuple[str, str]:
        """Ends a reply at the token at which a server stops. Returns the reply and that token."""
        stop_string = self.format.stop_string
        tags = self.tags
        if stop_string:
            body = body.removesuffix(self.format.trailer).rstrip()
        token = tags.last_token(body)
        if stop_string and body.endswith(stop_string.strip()):
            return body, token or stop_string.strip()
        if token in self.stops or (stop_string and token and token not in self.format.between_calls):
            return body, token  # a call has a stop string of its own
        if not stop_string and turn < len(self.chat.messages) - 1:
            # The model stops at the token that opens the next turn.
            stop_string = self.format.token_after(self.chat.messages[turn])
        stop_string = stop_string or self.template.tokenizer.eos_token or ""
        return body + stop_string, tags.last_token(stop_string) or stop_string.strip()


def _transcript_holding(candidates: list[Transcript], text: str, reply: Reply) -> Transcript | None:
    """Returns a transcript that has this prompt and reply before its first reply, or None."""
    for transcript in candidates:
        if reply.stop <= transcript.replies[0].start and transcript.text.startswith(text):
            return transcript
    return None


def with_reasoning_fields(chat: Chat, format: ReplyFormat, source: str) -> Chat:
    """Moves `<think>` text from the replies' content to their reasoning, as a server does, if the template has both."""
    if not format.shows_reasoning_with_answer:
        return chat
    is_indifferent = format.keeps_inline_in_history and format.thinking and format.thinking.opening_tag == THINK
    if is_indifferent and not format.prompt_only and not format.opening:
        return chat
    return replace(chat, messages=[_with_reasoning_field(message, source) for message in chat.messages])


def _with_reasoning_field(message: Message, source: str) -> Message:
    content = message["content"]
    if message["role"] != "assistant" or END_THINK not in content or REASONING in message or MASKED in message:
        return message
    opening_tag, reasoning, answer = _INLINE.findall(content)[0]
    # A prompt may have opened the block. Under any other template, a lone closing tag is just text.
    if not opening_tag and (END_THINK not in source or THINK in reasoning):
        return message
    separated = message | {"content": answer}
    if reasoning.strip():
        separated[REASONING] = reasoning.strip()
    return separated


def _with_reasoning(thinking: Thinking, prompt: str, reasoning: str, body: str) -> str:
    """Puts the reasoning before a reply that was rendered without it, in place of any empty block."""
    empty_block = rf"\A\s*(?:{re.escape(thinking.opener.strip())})?\s*{re.escape(thinking.closing_tag)}\s*"
    opener = "" if thinking.is_opened_by(prompt) else thinking.opener
    return opener + reasoning.strip() + thinking.closer + re.sub(empty_block, "", body)


def _masked(message: Message, text: str, start: int) -> tuple[tuple[int, int], ...]:
    if MASKED not in message:
        return ()
    content = message["content"]
    found = text.rfind(content.strip())
    if found < 0:
        raise BadRow("the chat template rewrites a reply that is trained only in part; train on all of it, or none.")
    first = start + found
    last = first + len(content.strip())
    origin = first - (len(content) - len(content.lstrip()))
    return tuple((max(origin + begin, first), min(origin + end, last)) for begin, end in message[MASKED])
