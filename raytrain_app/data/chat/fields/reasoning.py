"""Applies `data.reasoning`: writes a reply's reasoning into its content, or takes the reasoning out."""

import re

from raytrain_app.data.chat.fields.unused import Unused
from raytrain_app.data.chat.messages import (
    INLINED,
    MASKED,
    REASONING,
    REASONING_SOURCE,
    Chat,
    Message,
    is_trained,
    without_reasoning,
)
from raytrain_app.data.chat.replies.reply_format import END_THINK, THINK, ReplyFormat, Thinking
from raytrain_app.data.rows import BadRow

WRITTEN_INLINE = (
    f"reasoning that the chat template has no place for; it is trained between {THINK} and {END_THINK} at the start "
    "of the reply. Set data.reasoning to inline to confirm that, or to drop to train on the answers alone"
)
_BLOCK = re.compile(rf"\s*{THINK}.*?{END_THINK}\s*", re.DOTALL)


def source_of(message: Message) -> str:
    """Returns the name of the field in which the row gave a message's reasoning."""
    return message.get(REASONING_SOURCE, "message.content")


def with_inline_reasoning(chat: Chat, format: ReplyFormat) -> Chat:
    """Moves into the content any reasoning that the template has no place for. Returns `chat` itself if none moves."""
    if format.thinking:
        return chat
    messages = [_inline(message, format) for message in chat.messages]
    return chat.with_messages(messages) if any(INLINED in message for message in messages) else chat


def without_any_reasoning(chat: Chat) -> Chat:
    """Takes the reasoning out of every reply, whether it is a field or a block that opens the content."""
    dropped = set()
    messages = []
    for number, given in enumerate(chat.messages, 1):
        message = given
        if message["role"] == "assistant" and REASONING in message:
            dropped.add(Unused(source_of(message)))
            message = without_reasoning(message)
        block = _BLOCK.match(message["content"]) if message["role"] == "assistant" else None
        if block:
            message = _with_content(message, message["content"][block.end() :], -block.end())
            if is_trained(message) and not message["content"] and "tool_calls" not in message:
                raise BadRow(f"message {number} has only reasoning, which data.reasoning drops; give it an answer.")
        messages.append(message)
    return Chat(messages, chat.tools, chat.arguments, chat.unused | dropped)


def _inline(message: Message, format: ReplyFormat) -> Message:
    if message["role"] != "assistant" or REASONING not in message or format.shows_reasoning_of(message):
        return message
    tags = Thinking()
    block = tags.opener + message[REASONING].strip() + tags.closer
    content = block + message["content"] if message["content"] else block.rstrip()
    return _with_content(without_reasoning(message), content, len(block)) | {INLINED: True}


def _with_content(message: Message, content: str, shift: int) -> Message:
    """Replaces the content by one in which the answer begins `shift` characters later."""
    changed = message | {"content": content}
    if MASKED in message:
        changed[MASKED] = [(start + shift, stop + shift) for start, stop in message[MASKED]]
    return changed
