"""Reads a row as a question for the model: as training would read it, but with no answer needed."""

from collections.abc import Mapping
from typing import Any, Self

from raytrain_app.config.schema.data import DataSection
from raytrain_app.data.chat.messages import Chat
from raytrain_app.data.chat.reading import read_chat, unpacked, without_last_reply
from raytrain_app.data.formats.forms import (
    ALPACA,
    PROMPT_COMPLETION,
    TEXT,
    TOKENISED,
    Content,
    Forms,
    PromptCompletion,
    TokenisedRow,
    are_messages,
    as_turns,
    column_names,
    forms_by_source,
    instruction_of,
)
from raytrain_app.data.formats.meanings import CHATS
from raytrain_app.data.formats.preferences import is_a_pair, read_pair
from raytrain_app.data.formats.templates import as_text, field_of, has_fields
from raytrain_app.data.rows import BadRow, Cells, Columns
from raytrain_app.data.tokenize.encoder import Encoded, RowEncoder

_ASKING = ("input_ids", *CHATS, "prompt", "instruction", "query", "text", "question")


class Questions(Forms):
    """Reads a row by the first of a run's templates that its columns fit, or else as one of the known forms."""

    def __init__(self, data: DataSection, usual_form: str, needs_a_prompt: bool = True) -> None:
        super().__init__(data)
        self._needs_a_prompt = needs_a_prompt
        train = forms_by_source(data, "data.train", data.train)
        evaluation = forms_by_source(data, "data.eval", data.eval)
        own = [forms for _, forms in train + evaluation]
        self._with_templates = [forms for forms in (*own, Forms(data)) if forms.has_column_templates]
        self._usual_form = usual_form
        trained = own[: len(train)]
        self._first = trained[0] if all(each.settings == trained[0].settings for each in trained) else Forms(data)
        self.system = self._first.system

    @property
    def settings(self) -> list[Any]:
        templates = [forms.settings for forms in self._with_templates]
        return ["questions", self._usual_form, self._needs_a_prompt, self.system, super().settings, *templates]

    def under(self, tokenisation: int) -> Self:
        questions = super().under(tokenisation)
        questions._with_templates = [forms.under(tokenisation) for forms in self._with_templates]
        return questions

    def wanted_columns(self) -> list[tuple[str, ...]]:
        in_templates = [names for names in map(_columns_of, self._with_templates) if names]
        return in_templates + [(name,) for name in _ASKING]

    def is_a_row(self, value: Any) -> bool:
        """Tells whether parsed JSON is a row, and not just a prompt that happens to be JSON."""
        return isinstance(value, dict) and any(has_fields(value, names) for names in self.wanted_columns())

    def read(self, columns: Mapping[str, Any]) -> tuple[str, Content]:
        for forms in self._with_templates:
            if has_fields(columns, _columns_of(forms)):
                return self._read_with_templates(forms, _cells(forms, columns))
        cells = _cells(self._first, columns)
        if is_a_pair(self, cells) and (cells.names.isdisjoint(_ASKING) or are_messages(cells["chosen"])):
            form, (chosen, _) = read_pair(self, cells)
            return form, chosen.until(chosen.trained_turns[0]) if isinstance(chosen, Chat) else chosen
        present = [name for name in _ASKING if name in cells.names]
        if not present and not self._needs_a_prompt:
            return PROMPT_COMPLETION, PromptCompletion("", "", self.system_of(cells), cells["chat_template_kwargs"])
        if not present:
            wanted = " or ".join(dict.fromkeys(", ".join(names) for names in self.wanted_columns()[:3]))
            raise BadRow(
                f"the columns ({column_names(cells)}) hold no question; give the row {wanted}, "
                'or name its columns with a template, such as data.prompt: "{question}".'
            )
        name = next((name for name in present if cells[name] is not None), present[0])
        if name == "input_ids":
            return TOKENISED, TokenisedRow(unpacked(name, cells[name]), unpacked("labels", cells["labels"]), {})
        if name in CHATS or are_messages(cells[name]):
            return "messages", _asking(self, cells, name, cells[name])
        if name == "text":
            return self.read_text(as_text(name, cells[name]))
        prompt = instruction_of(cells, name) if name == "instruction" else as_text(name, cells[name])
        form = ALPACA if name == "instruction" else PROMPT_COMPLETION
        history = self.history_of(cells) if name != "prompt" or self.reads_all_context else []
        if not history and not self.tools_of(cells):
            return form, PromptCompletion(prompt, "", self.system_of(cells), cells["chat_template_kwargs"])
        return form, _asking(self, cells, "the row", as_turns([*history, prompt]))

    def read_text(self, text: str) -> tuple[str, Content]:
        """Reads a bare text, which fills the run's template if the run has just one, with just one column."""
        if not self._first.has_column_templates or self._first.data.messages:
            is_document = self._usual_form == TEXT
            return self._usual_form, text if is_document else PromptCompletion(text, "", self.system)
        if self._first.data.text:
            return TEXT, text
        names = self._first.prompt.fields
        if len(names) > 1:
            example = ", ".join(f'"{name}": "..."' for name in names)
            raise BadRow(f"the run's data.prompt has several columns; give a JSON object: {{{example}}}")
        return self._read_with_templates(self._first, Cells(dict.fromkeys(names, text)))

    def read_message(self, text: str) -> tuple[str, Content]:
        """Reads what a user says in a conversation. A template with several columns can't apply to that."""
        return (
            (PROMPT_COMPLETION, PromptCompletion(text, "", self.system))
            if len(self._first.prompt.fields) > 1
            else self.read_text(text)
        )

    def _read_with_templates(self, forms: Forms, cells: Cells) -> tuple[str, Content]:
        column = forms.data.messages
        if column:
            turns = field_of("data.messages", cells.columns, column)
            return "messages", _asking(forms, cells, column, turns)
        if forms.data.text:
            return TEXT, forms.text.fill(cells.columns, may_be_blank=True)
        prompt = forms.prompt.fill(cells.columns, may_be_blank=True)
        if forms.reads_all_context and forms.tools_of(cells):
            return PROMPT_COMPLETION, _asking(forms, cells, "the row", as_turns([prompt]))
        system = forms.system_of(cells) if forms.reads_all_context else forms.system
        return PROMPT_COMPLETION, PromptCompletion(prompt, "", system, cells["chat_template_kwargs"])


def encode_question(encoder: RowEncoder, columns: Mapping[str, Any]) -> Encoded:
    """Encodes a row's prompt, for the model to reply to."""
    form, content = encoder.forms.read(columns)
    return encoder.encode_for_reply(form, content, columns)


def _cells(forms: Forms, columns: Mapping[str, Any]) -> Cells:
    """Returns the cells that the forms do not ignore. What is read of them is recorded in `columns` too."""
    readable = forms.to_read(columns)
    if isinstance(columns, Columns):
        readable.read = columns.read
    return Cells(readable)


def _columns_of(forms: Forms) -> tuple[str, ...]:
    template = forms.text if forms.data.text else forms.prompt
    return (forms.data.messages,) if forms.data.messages else tuple(template.fields)


def _asking(forms: Forms, cells: Cells, name: str, turns: Any) -> Chat:
    turns = without_last_reply(unpacked(name, turns))
    tools = forms.tools_of(cells, is_chat=True)
    return forms.with_system(cells, read_chat(name, turns, tools, cells["chat_template_kwargs"], may_be_blank=True))
