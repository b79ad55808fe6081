"""Encodes a row as a prompt, together with the task that its rewards are given."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from raytrain_app.config.schema.data import SourceSection
from raytrain_app.data.chat.messages import Chat
from raytrain_app.data.chat.omissions import refuse_omitted_tools
from raytrain_app.data.formats import meanings
from raytrain_app.data.formats.forms import TEXT, TOKENISED, Content, Forms, PromptCompletion
from raytrain_app.data.formats.questions import Questions, encode_question
from raytrain_app.data.formats.templates import Template, field_of
from raytrain_app.data.rows import BadRow, Row, folded, peek, record_read
from raytrain_app.data.tokenize.encoder import Encoded, RowEncoder
from raytrain_app.rewards import Task
from raytrain_app.rewards.stored_tasks import task_as_json
from raytrain_app.rewards.tasks import TaskReader

# What a reply is judged against. No such column belongs in the prompt, so leaving it out can't be a mistake.
_ANSWERS = (meanings.REPLY, meanings.SIDE_OF_A_PAIR, meanings.REASONING)


def encode_prompt(encoder: RowEncoder, columns: Mapping[str, Any]) -> Encoded:
    """Encodes a row for built-in rewards and reward models, which read only its right answer."""
    encoded, task = _encoded(encoder, columns)
    unused = set()
    for name in columns:
        value = peek(columns, name)
        if meanings.meaning_of(folded(name)) in _ANSWERS and not _is_read(columns, name):
            record_read(columns, (name,))
            if value and not any(str(value).strip() in text or text in str(value) for text in task.references):
                unused.add(name)
    return replace(encoded, unused_fields=frozenset(unused))


def encode_for_functions(encoder: RowEncoder, columns: Mapping[str, Any]) -> Encoded:
    """Encodes a row for the user's functions, which are given every column.

    A column whose name says that it belongs in the prompt, such as `context`, still has to be there or be ignored.
    """
    encoded, _ = _encoded(encoder, columns)
    for name in columns:
        if meanings.meaning_of(folded(name)) in (None, meanings.LABEL, *_ANSWERS):
            record_read(columns, (name,))
    return encoded


def encode_for_an_environment(encoder: RowEncoder, columns: Mapping[str, Any]) -> Encoded:
    """Encodes a row that is all given to `reset`. It needs no prompt, since `reset` may write one."""
    encoded, _ = _encoded(encoder, columns, may_be_blank=True)
    for name in columns:
        record_read(columns, (name,))
    return encoded


def encode_input_of_an_episode(encoder: RowEncoder, columns: Mapping[str, Any]) -> Encoded:
    """Encodes a row that `predict` is given, with the task from which a worker builds each turn's prompt."""
    encoded = encode_question(encoder, columns)
    task = _input_reader(encoder).read(Row("", _every_column(columns), 0))
    return replace(encoded, examples=[replace(example, task=task_as_json(task)) for example in encoded.examples])


def _every_column(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the row with its ignored columns, without counting any as read."""
    return {name: peek(columns, name) for name in columns} | getattr(columns, "ignored", {})


def _encoded(encoder: RowEncoder, columns: Mapping[str, Any], may_be_blank: bool = False) -> tuple[Encoded, Task]:
    reader = _reader_for(encoder, may_be_blank)
    _read_named_columns(encoder.forms, columns)
    form, content = reader.encoder.forms.read(columns)
    if not may_be_blank and _is_blank(content):
        raise BadRow("the prompt is blank; fill it in or remove the row.")
    if isinstance(content, Chat) and content.tools and encoder.renderer:
        refuse_omitted_tools(encoder.renderer.template, content.tools)
    encoded = reader.encoder.encode_for_reply(form, content, columns)
    task = reader.read(Row("", _every_column(columns), 0))
    (example,) = encoded.examples
    example = replace(example, references=task.references, task=task_as_json(task))
    stop_strings = set()
    if encoder.renderer and form not in (TEXT, TOKENISED):
        stop_strings = set(encoder.renderer.end_tokens - encoder.vocabulary.stop_tokens)
    return replace(encoded, examples=[example], stop_strings=stop_strings), task


@lru_cache(maxsize=1)
def _reader_for(encoder: RowEncoder, may_be_blank: bool) -> TaskReader:
    """Returns a reader with the templates of the encoder's source, and of no other."""
    data = encoder.forms.data.model_copy(update={"train": SourceSection(path="."), "eval": None})
    return TaskReader(encoder.reading(Questions(data, TEXT, needs_a_prompt=not may_be_blank)))


_input_reader = lru_cache(maxsize=1)(TaskReader)


def _read_named_columns(forms: Forms, columns: Mapping[str, Any]) -> None:
    """Raises `BadRow` if the row lacks a column that the job names. `Questions` would look for another form."""
    for key in ("prompt", "text", "completion"):
        template = getattr(forms.data, key)
        if template:
            Template(forms.key_of(key), template).fill(columns)
    if forms.data.messages:
        field_of(forms.key_of("messages"), columns, forms.data.messages)
    forms.references(columns)


def _is_read(columns: Mapping[str, Any], name: str) -> bool:
    return any(path[0] == name for path in getattr(columns, "read", ()))


def _is_blank(content: Content) -> bool:
    if isinstance(content, Chat):
        return not content.images and not any(message["content"].strip() for message in content.messages)
    text = content.prompt if isinstance(content, PromptCompletion) else content
    return isinstance(text, str) and not text.strip()
