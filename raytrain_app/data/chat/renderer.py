"""Turns chats into transcripts and prompts, with what has been learned of one template."""

import json
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from raytrain_app.data.chat.messages import Chat, shape_of
from raytrain_app.data.chat.omissions import refuse_omissions, refuse_shortened
from raytrain_app.data.chat.replies import Reply, ReplyWriter, Transcript, with_reasoning_fields
from raytrain_app.data.chat.reply_format import END_THINK, THINK, ReplyFormat, Tags, learn_format, special_tokens_of
from raytrain_app.data.chat.special_tokens import TypedTokens
from raytrain_app.data.chat.template import MARKER, QUESTION, ChatTemplate, Refused
from raytrain_app.data.rows import BadRow
from raytrain_app.data.tokenize.vocabulary import Vocabulary, unmarked

_MOST_FORMATS = 64  # one for each set of template arguments
_TAKEN_FOR_REAL = "the model reads as the real token; to tokenise it as ordinary text, set data.special_tokens: text"
_MARKED_QUESTION = [QUESTION | {"content": MARKER.upper()}]


@dataclass(frozen=True)
class Rendered:
    chat: Chat  # as the template was given it
    transcripts: list[Transcript]
    format: ReplyFormat
    warnings: set[str]  # what the user should know about this chat

    def answer(self, transcript: Transcript, reply: Reply) -> str:
        """Returns what a generated reply is compared with: its text and calls, without its reasoning."""
        message = self.chat.messages[reply.turn]
        text = transcript.text
        if "tool_calls" not in message and END_THINK not in message["content"]:
            return unmarked(message["content"])
        generated = text[reply.start : reply.stop].removesuffix(reply.stop_string)
        end_of_prompt = text[max(reply.start - 100, 0) : reply.start]
        _, answer = self.format.split(generated, end_of_prompt)
        return unmarked(answer)

    def calls(self, transcript: Transcript, starts: Iterable[tuple[Reply, int | None]]) -> str | None:
        """Describes the replies that call tools, as `Example.calls`. Each is given with the length of its prompt."""
        turns = []
        for reply, start in starts:
            message = self.chat.messages[reply.turn]
            if "tool_calls" in message:
                text = self.answer(transcript, reply).replace(unmarked(message["content"]).strip(), "", 1)
                functions = [call["function"] for call in message["tool_calls"]]
                turns.append({"start": start, "calls": functions, "text": text})
        return unmarked(json.dumps(turns, ensure_ascii=False, default=str)) if turns else None


class Renderer:
    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary, special_tokens_as_text: bool) -> None:
        self.template = template
        self._stops = vocabulary.stop_tokens
        self._tags = Tags(template.tokenizer.get_added_vocab())
        self._as_text = special_tokens_as_text
        self._formats: dict[str, ReplyFormat] = {}
        self._checked_shapes: set[Hashable] = set()

    @cached_property
    def format(self) -> ReplyFormat:
        """The format of a reply to a row with no template arguments of its own."""
        try:
            return self._format_for(Chat(_MARKED_QUESTION))
        except Refused:
            return ReplyFormat(special_tokens=special_tokens_of(self.template.tokenizer))

    @cached_property
    def end_tokens(self) -> frozenset[str]:
        """The tokens that end a turn: the base's stop tokens, and the template's own."""
        return (self._stops | {self._tags.last_token(self.format.stop_string)}) - {""}

    def render(self, chat: Chat, last_only: bool = False) -> Rendered:
        if not chat.trained_turns:
            raise BadRow("there is no assistant message to train on; add one or remove the row.")
        chat, warnings = self._cleaned(chat)
        writer = ReplyWriter(self.template, self._tags, self._format_for(chat), self._stops, chat, warnings)
        transcripts = writer.transcripts(last_only)
        shape = hash((*map(shape_of, writer.chat.messages), bool(chat.tools), repr(chat.arguments)))
        if shape not in self._checked_shapes:
            refuse_omissions(writer)
            self._checked_shapes.add(shape)
        refuse_shortened(writer.chat, transcripts)
        return Rendered(writer.chat, transcripts, writer.format, warnings)

    def prompt(self, chat: Chat) -> str:
        """Returns the prompt for a reply to the chat, as training builds it."""
        chat, _ = self._cleaned(chat)
        chat = with_reasoning_fields(chat, self._format_for(chat), self.template.source)
        return self.template.text(chat, as_prompt=True)

    def _cleaned(self, chat: Chat) -> tuple[Chat, set[str]]:
        """Drops unused template arguments, and escapes typed special tokens if asked to. Returns warnings of both."""
        unused = [name for name in chat.arguments if not self.template.has_variable(name)]
        warnings = {f"{name:.60} in chat_template_kwargs, which the chat template does not read" for name in unused}
        if unused:
            used = {name: value for name, value in chat.arguments.items() if name not in unused}
            chat = replace(chat, arguments=used)
        typed = self._typed_tokens.found_in(chat)
        fate = "is tokenised as ordinary text" if self._as_text else _TAKEN_FOR_REAL
        warnings |= {f"the special token {token} typed in a message, which {fate}" for token in typed}
        if typed and self._as_text:
            chat = self._typed_tokens.made_plain(chat)
        return chat, warnings

    @cached_property
    def _typed_tokens(self) -> TypedTokens:
        return TypedTokens({*special_tokens_of(self.template.tokenizer), *self.end_tokens} - {THINK, END_THINK})

    def _format_for(self, chat: Chat) -> ReplyFormat:
        key = json.dumps(chat.arguments, default=str) if chat.arguments else ""
        if key not in self._formats:
            if len(self._formats) == _MOST_FORMATS:
                self._formats.clear()
            question = Chat(_MARKED_QUESTION, None, chat.arguments)
            try:
                self._formats[key] = learn_format(self.template, self._tags, self._stops, question)
            except Refused:  # the template insists on something, such as a system message, that the row may have
                context = chat.until(chat.trained_turns[-1]) if chat.trained_turns else chat
                return learn_format(self.template, self._tags, self._stops, context)
        return self._formats[key]
