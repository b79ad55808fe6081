"""Turns a row into examples. Each architecture has its subclass of `RowEncoder`."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from raytrain_app.config.schema.data import DataSection
from raytrain_app.data.chat.choice import choose_template
from raytrain_app.data.chat.fields.unused import Unused, refuse_objections
from raytrain_app.data.chat.messages import Chat
from raytrain_app.data.chat.reading import read_arguments, unread_arguments
from raytrain_app.data.chat.renderer import ChatSettings, Rendered, Renderer
from raytrain_app.data.chat.replies.reply_format import ReplyFormat, special_tokens_of
from raytrain_app.data.chat.special_tokens import TypedTokens, typed_token_error
from raytrain_app.data.chat.template import ChatTemplate
from raytrain_app.data.examples import IGNORED, Example, Tokens, prompt_with
from raytrain_app.data.formats.forms import Content, Forms, PromptCompletion, Segments, TokenisedReply, TokenisedRow
from raytrain_app.data.images.text_alone import without_images
from raytrain_app.data.readers import Data
from raytrain_app.data.rows import BadRow, Row, UnfitJob
from raytrain_app.data.tokenize.vocabulary import Vocabulary
from raytrain_app.run.migrations import rules


@dataclass(frozen=True)
class Encoded:
    """A row's examples. A chat may have several, and a row that is marked as a bad answer has none."""

    examples: list[Example]
    stop_strings: set[str] = field(default_factory=set)  # the text that ends its replies
    # The added tokens that its replies have before their ends.
    special_ids_inside_replies: set[int] = field(default_factory=set)
    warnings: set[str] = field(default_factory=set)  # what the user should know; each completes "rows have ..."
    is_chat: bool = False
    form: str = ""
    unused_fields: frozenset[str] = frozenset()  # what is left out of its messages, such as message.name or call.id


@dataclass(frozen=True)
class Lengths:
    """The limits on an example's length."""

    max_length: int
    max_target_length: int  # of an encoder-decoder's labels; for a decoder, the same as max_length
    why: str = ""  # the reason, if the limit is the model's


class _Templated(PromptCompletion):
    """A prompt and a completion that the chat template has already written."""


class RowEncoder(ABC):
    example_class: ClassVar[type[Example]]
    length_keys: ClassVar[tuple[str, ...]]  # the `data.*` limits that apply
    uses_own_template: ClassVar[bool]  # whether the tokenizer's chat template applies unless the job names another
    image_columns: ClassVar[tuple[str, ...]] = ()  # where a row's images usually are, if the model reads any
    can_spell_tokens: ClassVar[bool] = True  # whether `data.special_tokens: text` works
    masks_parts: ClassVar[bool] = True  # whether part of a reply can be left out of the loss
    writes_replies: ClassVar[bool] = True  # a model that only scores them does not stop at a token

    def __init__(self, data: DataSection, vocabulary: Vocabulary, today: date) -> None:
        self.data = data
        self.vocabulary = vocabulary
        self.forms = Forms(data).under(vocabulary.tokenisation)
        self.renderer: Renderer | None = None
        is_asked_for = data.chat_template or data.chat_template_args
        if is_asked_for or (vocabulary.tokenizer is not None and self.uses_own_template):
            source = choose_template(data, vocabulary.needed_tokenizer)
            if source:
                keeps_own_roles = rules.reads_every_field_of_a_chat(vocabulary.tokenisation)
                template = ChatTemplate(source, vocabulary.tokenizer, today, keeps_own_roles)
                self.renderer = Renderer(template, vocabulary, self._chat_settings())

    def _chat_settings(self) -> ChatSettings:
        data = self.data
        tokenisation = self.vocabulary.tokenisation
        is_lenient = data.special_tokens == "error" and not rules.accounts_for_columns(tokenisation)
        is_refused = data.reasoning == "auto" and not rules.writes_reasoning_inline(tokenisation)
        return ChatSettings(
            special_tokens="keep" if is_lenient else data.special_tokens,
            reasoning=None if is_refused else data.reasoning,
            targets=data.targets,
            can_spell_tokens=self.can_spell_tokens,
            masks_parts=self.masks_parts,
        )

    @property
    def reply_format(self) -> ReplyFormat:
        if self.renderer:
            return self.renderer.format
        return ReplyFormat(special_tokens=special_tokens_of(self.vocabulary.tokenizer))

    def reading(self, forms: Forms) -> Self:
        """Returns an encoder for the rows of one source."""
        encoder = copy.copy(self)
        encoder.forms = forms.under(self.vocabulary.tokenisation)
        return encoder

    def with_named_files(self, data: Data, rows: Iterator[Row], forms: Forms) -> Iterator[Row]:
        """Adds the files that one source's rows name, since the rows may be encoded on a node that lacks them."""
        return rows

    def stamps_of_named_files(self, data: Data, forms: Sequence[Forms]) -> list[str]:
        """Returns hashes for the token cache's key, which change whenever a file that a row names does."""
        return []

    def columns_of_named_files(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the columns that a row which is made from this one needs, in order to name the same files."""
        return {}

    def warnings_of_named_files(self, examples: Sequence[Example]) -> set[str]:
        """Returns what was done to the files that these examples hold."""
        return set()

    def encode(self, columns: Mapping[str, Any]) -> Encoded:
        form, content = self.forms.read(columns)
        if self.forms.is_marked_bad(columns):
            return Encoded([], form=form)
        encoded = self.encode_with_images(form, content, columns)
        references = self.forms.references(columns)
        if references:
            encoded.examples[-1] = replace(encoded.examples[-1], references=references)
        return encoded

    def encode_with_images(self, form: str, content: Content, columns: Mapping[str, Any]) -> Encoded:
        encoded = self.encode_content(form, self.with_images(content, columns))
        warnings = self.image_warnings(content)
        return replace(encoded, warnings=encoded.warnings | warnings) if warnings else encoded

    def with_images(self, content: Content, columns: Mapping[str, Any]) -> Content:
        """Returns the content with the row's images read into it, or without those that the job leaves out."""
        return without_images(content, columns, self.forms.data, self.vocabulary)

    def image_warnings(self, content: Content) -> set[str]:
        is_left_out = self.vocabulary.leaves_out_images and isinstance(content, Chat) and content.images
        return {"an image in a message, which is left out, since model.vision is none"} if is_left_out else set()

    def encode_content(self, form: str, content: Content) -> Encoded:
        encoded = self._from_content(form, content)
        for example in encoded.examples:
            if not example.targets:
                raise BadRow("no token is a target; set some labels (a decoder's first is not scored) or remove it.")
            self.vocabulary.check(int(max(example.input_ids.max(), example.labels.max())))
        return replace(encoded, form=form)

    def prompt(self, form: str, content: Content) -> tuple[int, ...]:
        """Returns the tokens of `encode_question`, together with the content's images."""
        tokens = self.encode_question(form, content)
        images = content.images if isinstance(content, Chat) else []
        return prompt_with(tokens, [image.content for image in images])

    def encode_for_reply(self, form: str, content: Content, columns: Mapping[str, Any]) -> Encoded:
        """Encodes a row's prompt as an example. Its one target is a placeholder, which reserves room for a reply."""
        prompt = self.prompt(form, self.with_images(content, columns))
        tokens = np.array(prompt, np.int32)
        example = self.example_class.from_reply(tokens, tokens[-1:])
        example = replace(example, references=[], images=getattr(prompt, "images", ()))
        warnings = self.image_warnings(content)
        return Encoded([example], warnings=warnings, is_chat=not isinstance(content, PromptCompletion), form=form)

    def encode_question(self, form: str, content: Content) -> list[int]:
        """Returns the tokens that training would have put before a reply to this content."""
        chat = self._templated(content)
        if isinstance(chat, Chat):
            if isinstance(content, PromptCompletion):  # the completion is not part of the question
                chat = chat.until(-1)
            return self._prompt_tokens(self._needed_renderer().prompt(chat), is_chat=True)
        if isinstance(chat, _Templated):
            return self._prompt_tokens(chat.prompt, is_chat=True)
        if isinstance(content, TokenisedRow):
            if content.labels is None:
                return self._checked_tokens("input_ids", content.input_ids).tolist()
            return self._from_tokens(content).last_turn()[0].tolist()
        if isinstance(content, TokenisedReply):
            return self._checked_tokens(*content.columns[0]).tolist()
        assert isinstance(content, str | PromptCompletion)
        text = content if isinstance(content, str) else self._plain_prompt(form, content)
        return self._prompt_tokens(text, is_chat=False)

    def truncate(self, example: Example, encoded: Encoded, lengths: Lengths) -> Example | None:
        """Cuts an example to the limits. Returns None if that would make it meaningless."""
        input_ids = example.input_ids[: lengths.max_length]
        if example.reply_start >= len(input_ids):  # the last reply is gone, so an earlier one is scored
            example = replace(example, references=None if example.references else [], reply_start=0)
        return replace(example, input_ids=input_ids, labels=example.labels[: lengths.max_target_length])

    @abstractmethod
    def tokens_read(self, input_ids: Tokens, labels: Tokens) -> Tokens:
        """Returns all the tokens that the model reads, given the columns of some examples."""

    @abstractmethod
    def _from_tokens(self, row: TokenisedRow) -> Example: ...

    @abstractmethod
    def _from_chat(self, rendered: Rendered) -> Encoded: ...

    @abstractmethod
    def _from_completion(self, prompt: str, completion: str) -> Encoded: ...

    @abstractmethod
    def _from_templated(self, prompt: str, completion: str) -> Encoded:
        """Encodes a prompt and a completion that the chat template has already written."""

    @abstractmethod
    def _from_text(self, text: str | Segments) -> Encoded: ...

    @abstractmethod
    def _prompt_tokens(self, prompt: str, is_chat: bool) -> list[int]: ...

    def _templated(self, content: Content) -> Content:
        """Makes a prompt and its completion a chat, if there is a chat template that has not written them already."""
        if not (isinstance(content, PromptCompletion) and self.renderer) or content.is_verbatim:
            return content
        markup = self.renderer.markup
        is_recognised = rules.recognises_templated_prompts(self.vocabulary.tokenisation)
        if is_recognised and markup.has_written(content.prompt, content.completion):
            prompt, completion = markup.completed(content.prompt, content.completion)
            return _Templated(prompt, completion, content.system, content.arguments, is_verbatim=True)
        turns = [{"role": "user", "content": content.prompt}, {"role": "assistant", "content": content.completion}]
        return Chat(turns, None, read_arguments(content.arguments)).with_system(content.system)

    def _from_content(self, form: str, content: Content) -> Encoded:
        content = self._templated(content)
        if isinstance(content, Chat):
            rendered = self._needed_renderer().render(content)
            return self._with_unused(self._from_chat(rendered), rendered.unused)
        if isinstance(content, TokenisedRow):
            return Encoded([self._from_tokens(content)])
        if isinstance(content, TokenisedReply):
            prompt, reply = (self._checked_tokens(*part) for part in content.columns)
            return Encoded([self.example_class.from_reply(prompt, reply)])
        if isinstance(content, _Templated):
            return self._left_as_it_is(content)
        if isinstance(content, PromptCompletion):
            completion = content.completion if content.is_verbatim else self._checked_completion(content.completion)
            encoded = self._from_completion(self._plain_prompt(form, content), completion)
            return self._with_unused(encoded, unread_arguments(content.arguments))
        return self._from_text(content)

    def _with_unused(self, encoded: Encoded, unused: Collection[Unused]) -> Encoded:
        if not unused:
            return encoded
        if rules.reads_every_field_of_a_chat(self.vocabulary.tokenisation):
            refuse_objections(unused, self.forms.data.ignore or ())
        return replace(encoded, unused_fields=frozenset(field.name for field in unused))

    def _left_as_it_is(self, row: _Templated) -> Encoded:
        encoded = self._from_templated(row.prompt, row.completion)
        unused = unread_arguments(row.arguments)
        if row.system and row.system not in row.prompt:
            if row.system == self.forms.system:
                encoded.warnings.add("a prompt that is already templated, to which data.system is not added")
            else:
                unused.add(Unused("system", "has no place in a prompt that is already templated; write it in there"))
        return self._with_unused(encoded, unused)

    def _checked_completion(self, completion: str) -> str:
        """Applies `data.special_tokens` to a stop token before the end of a completion that no template writes."""
        way = self.data.special_tokens
        if way == "keep" or not self.writes_replies:
            return completion
        if not rules.checks_the_tokens_of_targets(self.vocabulary.tokenisation):
            return completion
        stops = self.vocabulary.stop_tokens
        text = completion.rstrip()
        body = next((text.removesuffix(stop) for stop in stops if text.endswith(stop)), text)
        typed = next((stop for stop in sorted(stops) if stop in body), None)
        if typed is None:
            return completion
        if way == "error":
            raise typed_token_error("the completion", typed, self.can_spell_tokens)
        unsplit = stops - set(special_tokens_of(self.vocabulary.tokenizer))
        return TypedTokens(stops, unsplit).made_plain(body) + completion[len(body) :]

    def _plain_prompt(self, form: str, row: PromptCompletion) -> str:
        """Returns the prompt for a model without a chat template."""
        return row.prompt if row.system is None else f"{row.system}\n\n{row.prompt}"

    def _needed_renderer(self) -> Renderer:
        if self.renderer is None:
            raise UnfitJob("this row is a chat, and the model has no chat template; set data.chat_template: chatml.")
        return self.renderer

    def _checked_tokens(self, column: str, values: Any) -> Tokens:
        if not isinstance(values, list) or set(map(type, values)) != {int}:
            raise BadRow(f"{column} is not a list of whole numbers; give at least one token id.")
        ids = set(values)
        if column == "labels":
            ids.discard(IGNORED)
        if ids:
            self.vocabulary.check(min(ids), max(ids))
        return np.array(values, np.int32)


def checked_masks(row: TokenisedRow, length: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Returns which tokens are not padding, and which the row's loss masks allow to be targets."""
    is_kept = np.ones(length, bool)
    is_target = np.ones(length, bool)
    for name, mask in row.masks.items():
        if not isinstance(mask, list) or len(mask) != length or any(flag not in (0, 1) for flag in mask):
            raise BadRow(f"{name} is not a 0 or 1 for each of the {length} input_ids; mend or remove it.")
        combined = is_kept if name == "attention_mask" else is_target
        combined &= np.array(mask, bool)
    if not is_kept.any():
        raise BadRow("attention_mask is all zeros; remove the row.")
    return is_kept, is_target
