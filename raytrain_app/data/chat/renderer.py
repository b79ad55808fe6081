"""Turns chats into transcripts and prompts, with what has been learned of one template."""

import json
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from raytrain_app.data.chat.fields.probing import FieldProbe, without_unnamed_fields
from raytrain_app.data.chat.fields.reasoning import WRITTEN_INLINE, with_inline_reasoning, without_any_reasoning
from raytrain_app.data.chat.fields.unused import Unused
from raytrain_app.data.chat.fields.weights import unused_weights
from raytrain_app.data.chat.markup import Markup
from raytrain_app.data.chat.messages import FUNCTION_KEYS, NO_TEXT, REASONING, REFUSAL, ROLES, Chat, shape_of
from raytrain_app.data.chat.omissions import refuse_omissions, refuse_shortened, refuse_unwritten_message
from raytrain_app.data.chat.replies.reply_format import (
    END_THINK,
    THINK,
    ReplyFormat,
    Tags,
    learn_format,
    special_tokens_of,
)
from raytrain_app.data.chat.replies.writing import Reply, ReplyWriter, Transcript, with_reasoning_fields
from raytrain_app.data.chat.special_tokens import TypedInChats, TypedTokens, typed_token_error
from raytrain_app.data.chat.template import MARKER, QUESTION, ChatTemplate, Refused
from raytrain_app.data.rows import BadRow
from raytrain_app.data.tokenize.vocabulary import Vocabulary, unmarked
from raytrain_app.run.migrations.rules import reads_every_field_of_a_chat

_MOST_FORMATS = 64  # one for each set of template arguments
_MARKED_QUESTION = [QUESTION | {"content": MARKER.upper()}]


@dataclass(frozen=True)
class ChatSettings:
    """What a job and its model do with chats. The defaults leave a chat as the template alone would write it."""

    special_tokens: Literal["error", "keep", "text"] = "keep"
    reasoning: Literal["auto", "inline", "drop"] | None = None  # with None, reasoning that has no place is refused
    targets: Literal["replies", "last", "all"] = "replies"
    can_spell_tokens: bool = True  # whether the model supports `special_tokens: text`
    masks_parts: bool = True  # whether part of a reply can be left out of the loss


@dataclass(frozen=True)
class Rendered:
    chat: Chat  # as the template was given it
    transcripts: list[Transcript]
    format: ReplyFormat
    warnings: set[str]  # what the user should know about this chat
    unused: set[Unused]
    replies_with_fields: frozenset[int]  # the turns in which the template writes a field of its own

    def answer(self, transcript: Transcript, reply: Reply) -> str:
        """Returns what a generated reply is compared with: its text and calls, without its reasoning."""
        message = self.chat.messages[reply.turn]
        text = transcript.text
        is_only_text = "tool_calls" not in message and reply.turn not in self.replies_with_fields
        if is_only_text and END_THINK not in message["content"]:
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
                functions = [{key: call["function"][key] for key in FUNCTION_KEYS} for call in message["tool_calls"]]
                turns.append({"start": start, "calls": functions, "text": text})
        return unmarked(json.dumps(turns, ensure_ascii=False, default=str)) if turns else None


class Renderer:
    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary, settings: ChatSettings) -> None:
        self.template = template
        self._stops = vocabulary.stop_tokens
        self._tags = Tags(template.tokenizer.get_added_vocab())
        self._settings = settings
        self._reads_every_field = reads_every_field_of_a_chat(vocabulary.tokenisation)
        self._probe = FieldProbe(template)
        self._checked_messages: set[Hashable] = set()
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

    @cached_property
    def markup(self) -> Markup:
        return Markup(self.template, self._tags, self.format, self.end_tokens)

    def render(self, chat: Chat) -> Rendered:
        if not chat.trained_turns:
            other = next((message["role"] for message in chat.messages if message["role"] not in ROLES), None)
            advice = "add one or remove the row"
            if other:
                advice = f"if the role {other!r:.60} is the model's, rename it to assistant"
            raise BadRow(f"there is no assistant message to train on; {advice}.")
        settings = self._settings
        chat, warnings = self._cleaned(chat)
        writer = ReplyWriter(self.template, self._tags, self._format_for(chat), self._stops, chat, warnings)
        transcripts = writer.transcripts(last_only=settings.targets == "last")
        shape = hash((*map(shape_of, writer.chat.messages), bool(chat.tools), repr(chat.arguments)))
        if shape not in self._checked_shapes:
            refuse_omissions(writer)
            self._checked_shapes.add(shape)
        refuse_shortened(writer.chat, transcripts)
        targets = sorted(reply.turn for transcript in transcripts for reply in transcript.replies)
        unused, replies_with_fields = self._probe.probe(writer, transcripts, targets)
        unused.update(chat.unused, unused_weights(chat, targets, settings.targets == "all", settings.masks_parts))
        if not self._reads_every_field:
            replies_with_fields = frozenset()
        return Rendered(writer.chat, transcripts, writer.format, warnings, unused, replies_with_fields)

    def prompt(self, chat: Chat) -> str:
        """Returns the prompt for a reply to the chat, as training builds it."""
        chat, _ = self._cleaned(chat)
        chat = with_reasoning_fields(chat, self._format_for(chat), self.template.source)
        return self.template.text(chat, as_prompt=True)

    def _cleaned(self, chat: Chat) -> tuple[Chat, set[str]]:
        """Returns the chat as the template should get it, with what the user should know about it."""
        warnings: set[str] = set()
        chat = without_unnamed_fields(chat, self.template, keeps_fields_of_calls=self._reads_every_field)
        if self._settings.reasoning == "drop":
            chat = without_any_reasoning(chat)
        chat = self._with_typed_tokens_settled(chat, warnings)
        for turn, message in enumerate(chat.messages):
            if message["role"] not in ROLES or NO_TEXT in message or REFUSAL in message:
                self._check_unusual(chat, turn, warnings)
        if self._settings.reasoning in ("auto", "inline") and any(REASONING in message for message in chat.messages):
            inline = with_inline_reasoning(chat, self._format_for(chat))
            if inline is not chat and self._settings.reasoning == "auto":
                warnings.add(WRITTEN_INLINE)
            chat = inline
        return chat, warnings

    def _check_unusual(self, chat: Chat, turn: int, warnings: set[str]) -> None:
        """Checks a message that has a role of the template's own, or other fields in place of text."""
        message = chat.messages[turn]
        role = message["role"]
        if not self._reads_every_field:
            raise BadRow(
                f"message {turn + 1} ({role:.60}) has a role or a field that this run's release did not read; give it "
                "a content, and the role system, user, assistant or tool."
            )
        shape = shape_of(message)
        if shape not in self._checked_messages:
            refuse_unwritten_message(self.template, chat, turn)
            self._checked_messages.add(shape)
        if role not in ROLES and not self.template.has_role(role):
            warnings.add(f"the role {role!r:.60}, which the chat template does not name; its messages are context only")

    def _with_typed_tokens_settled(self, chat: Chat, warnings: set[str]) -> Chat:
        """Refuses, escapes or keeps the special tokens that are typed in the chat, as `data.special_tokens` says."""
        typed = self._typed_tokens.found_in(chat)
        way = self._settings.special_tokens
        for place, token in typed:
            if way == "error" and token in self.markup.turn_tokens:
                raise typed_token_error(place, token, self._settings.can_spell_tokens)
            fate = "is tokenised as ordinary text" if way == "text" else "the model reads as the real token"
            if way != "text" and self._settings.can_spell_tokens:
                fate += "; to tokenise it as ordinary text, set data.special_tokens: text"
            warnings.add(f"the special token {token} typed in a message, which {fate}")
        return self._typed_tokens.made_plain(chat) if typed and way == "text" else chat

    @cached_property
    def _typed_tokens(self) -> TypedInChats:
        special = set(special_tokens_of(self.template.tokenizer))
        if not self._reads_every_field:
            return TypedInChats(TypedTokens((special | self.end_tokens) - {THINK, END_THINK}), self.template, False)
        turn_tokens = self.markup.turn_tokens
        typed = TypedTokens((special | turn_tokens) - {THINK, END_THINK}, unsplit=turn_tokens - special)
        return TypedInChats(typed, self.template, True)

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
