"""Reads preference rows: a pair of a chosen and a rejected reply, or one reply that is labelled good or bad."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from raytrain_app.config.schema.objective import objectives_for
from raytrain_app.data.chat.messages import Chat
from raytrain_app.data.chat.reading import unpacked, without_last_reply
from raytrain_app.data.examples import Role
from raytrain_app.data.formats.forms import (
    ALPACA,
    PROMPT_COMPLETION,
    TEXT,
    TOKENISED,
    Content,
    Forms,
    PromptCompletion,
    TokenisedReply,
    are_messages,
    as_context,
    as_turns,
    column_names,
    instruction_of,
)
from raytrain_app.data.formats.meanings import CHATS, GOOD_OR_BAD, PAIRS, PROMPTS, REJECTED_AFTER_CHAT
from raytrain_app.data.formats.templates import Template, as_text, field_of, has_fields
from raytrain_app.data.rows import BadRow, Cells, UnfitJob, folded, is_null
from raytrain_app.data.tokenize.encoder import Encoded, RowEncoder
from raytrain_app.errors import either

Side = str | list[Any]  # a prompt or a reply, as text or as messages

_GOOD = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}


def encode_pair(encoder: RowEncoder, columns: Mapping[str, Any]) -> Encoded:
    form, replies = read_pair(encoder.forms, Cells(columns))
    return encode_replies(encoder, form, replies, (Role.CHOSEN, Role.REJECTED), columns)


def encode_unpaired(encoder: RowEncoder, columns: Mapping[str, Any]) -> Encoded:
    role = Role.DESIRABLE if _is_good(encoder.forms, Cells(columns)) else Role.UNDESIRABLE
    form, reply = read_reply(encoder.forms, Cells(columns))
    return encode_replies(encoder, form, [reply], [role], columns)


def encode_replies(
    encoder: RowEncoder, form: str, replies: Sequence[Content], roles: Sequence[Role], columns: Mapping[str, Any]
) -> Encoded:
    """Encodes each reply as supervised tuning would. Only a good reply is a reference for generated ones."""
    joined = Encoded([], form=form)
    for content, role in zip(replies, roles, strict=True):
        encoded = encoder.encode_with_images(form, content, columns)
        first, *later = encoded.examples
        examples = [replace(first, role=role), *(replace(example, role=Role.CONTINUED) for example in later)]
        if role in (Role.REJECTED, Role.UNDESIRABLE):
            examples = [replace(example, references=[], calls=None) for example in examples]
        else:
            references = encoder.forms.references(columns)
            if references:
                examples[-1] = replace(examples[-1], references=references)
        joined = replace(
            encoded,
            examples=joined.examples + examples,
            stop_strings=joined.stop_strings | encoded.stop_strings,
            special_ids_inside_replies=joined.special_ids_inside_replies | encoded.special_ids_inside_replies,
            warnings=joined.warnings | encoded.warnings,
            unused_fields=joined.unused_fields | encoded.unused_fields,
        )
    return joined


def is_a_pair(forms: Forms, cells: Cells) -> bool:
    if forms.data.chosen or forms.data.rejected:
        return forms.chosen.fits(cells.columns) and forms.rejected.fits(cells.columns)
    return any(cells.has(worse) for _, worse in PAIRS) or any(cells.has(name) for name in REJECTED_AFTER_CHAT)


def read_pair(forms: Forms, cells: Cells) -> tuple[str, list[Content]]:
    """Returns the name of the row's form, and the prompt with each of its replies, the chosen one first."""
    if cells.has("prompt_ids") and not (forms.data.chosen or forms.data.rejected):
        return TOKENISED, [_tokenised(cells, name) for name in ("chosen_ids", "rejected_ids")]
    chosen, rejected = _replies(forms, cells)
    if isinstance(chosen, list) and isinstance(rejected, list) and _begins_with_a_prompt(chosen):
        shared = _shared_length(chosen, rejected)
        chats = (as_context(chat[:shared]) + chat[shared:] for chat in (chosen, rejected))
        return "messages", [forms.chat_of(cells, "the pair", chat) for chat in chats]
    form, prompt = _prompt(forms, cells)
    if prompt is not None:
        return form, [_joined(forms, cells, prompt, reply) for reply in (chosen, rejected)]
    if not (isinstance(chosen, str) and isinstance(rejected, str)):
        raise UnfitJob(f"none of the columns ({column_names(cells)}) holds the prompt; name it with data.prompt.")
    # The prompt is what the texts share, up to a space, since a word's first token begins with its space.
    beginning = chosen[: _shared_length(chosen, rejected)]
    shared = max(0, beginning.replace("\n", " ").rfind(" "))
    return "two texts", [
        PromptCompletion(text[:shared], text[shared:], None, is_verbatim=True) for text in (chosen, rejected)
    ]


def read_reply(forms: Forms, cells: Cells) -> tuple[str, Content]:
    """Reads a row with one reply. In a whole chat, that is the last, and the earlier ones are its prompt."""
    if cells.has("prompt_ids"):
        return TOKENISED, _tokenised(cells, "completion_ids")
    form, content = forms.read(cells.columns)
    if isinstance(content, Chat) and form != PROMPT_COMPLETION and content.trained_turns:
        last = content.trained_turns[-1]
        earlier = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in content.messages[:last]]
        content = content.with_messages([*earlier, *content.messages[last:]])
    if form == TEXT:
        form = PROMPT_COMPLETION  # so that a labelled text is never cut into windows
    return form, content


def _is_good(forms: Forms, cells: Cells) -> bool:
    name = next((each for each in GOOD_OR_BAD if each in cells.names), None)
    if forms.data.label:
        name = forms.label.key
    if name is None:
        raise _wrong_kind(
            forms, cells, 'a reply that is labelled true or false; name its column as data.label: "{good}"'
        )
    given = as_text(name, forms.label.value(cells.columns) if forms.data.label else cells[name])
    if folded(given) not in _GOOD:
        raise BadRow(f"{name} is {given[:40]!r}; use true or 1 for a good reply, and false or 0 for a bad one.")
    return _GOOD[folded(given)]


def _replies(forms: Forms, cells: Cells) -> tuple[Side, Side]:
    if forms.data.chosen or forms.data.rejected:
        return _filled(forms.chosen, cells), _filled(forms.rejected, cells)
    present = [pair for pair in PAIRS if cells.names.issuperset(pair)]
    if any(map(cells.has, REJECTED_AFTER_CHAT)) and _ends_with_a_reply(unpacked("messages", cells.peek("messages"))):
        present = [pair for pair in present if pair[1] not in REJECTED_AFTER_CHAT]
    if present:
        filled = (pair for pair in present if cells.has(pair[0]))
        better, worse = next(filled, present[0])
        return _side(better, cells[better]), _side(worse, cells[worse])
    name = next((name for name in REJECTED_AFTER_CHAT if cells.has(name)), None)
    if name is None or not cells.has("messages"):
        advice = 'name their columns as data.chosen: "{better}" and data.rejected: "{worse}"'
        raise _wrong_kind(forms, cells, f"a chosen and a rejected reply; {advice}")
    chosen = _side("messages", unpacked("messages", cells["messages"]))
    rejected = _side(name, cells[name])
    if isinstance(rejected, list) and _begins_with_a_prompt(rejected):
        return chosen, rejected
    return chosen, without_last_reply(_as_messages(chosen, "user")) + _as_messages(rejected, "assistant")


def _ends_with_a_reply(messages: Any) -> bool:
    return isinstance(messages, list) and len(without_last_reply(messages)) < len(messages)


def _prompt(forms: Forms, cells: Cells) -> tuple[str, Side | None]:
    if forms.data.prompt:
        return PROMPT_COMPLETION, _filled(forms.prompt, cells)
    column = forms.data.messages
    if column:
        return "messages", _side(column, unpacked(column, field_of("data.messages", cells.columns, column)))
    present = [name for name in PROMPTS if name in cells.names]
    if not present:
        return PROMPT_COMPLETION, None
    name = next((name for name in present if cells.has(name)), present[0])
    if name == "input" and "preferred_output" in cells.names:  # OpenAI's has the messages and the tools
        return "messages", _side("input.messages", _openai_input(cells, "messages"))
    if name in CHATS or are_messages(cells.peek(name)):
        return "messages", _side(name, unpacked(name, cells[name]))
    texts = [*forms.history_of(cells), _side(name, instruction_of(cells, name))]
    form = ALPACA if name == "instruction" else PROMPT_COMPLETION
    return form, as_turns(texts) if len(texts) > 1 else texts[0]


def _joined(forms: Forms, cells: Cells, prompt: Side, reply: Side) -> Content:
    tools = _openai_input(cells, "tools") if "preferred_output" in cells.names else None
    if isinstance(prompt, str) and isinstance(reply, str) and not (tools or forms.tools_of(cells)):
        return PromptCompletion(prompt, reply, forms.system_of(cells), cells["chat_template_kwargs"])
    turns = as_context(_as_messages(prompt, "user")) + _as_messages(reply, "assistant")
    return forms.chat_of(cells, "the pair", turns, tools)


def _openai_input(cells: Cells, field: str) -> Any:
    """Returns the messages or the tools in OpenAI's `input`, which may also be just the messages."""
    if isinstance(cells.peek("input"), dict):
        path = f"input.{field}"
        return unpacked(path, field_of("the row", cells.columns, path)) if has_fields(cells.columns, [path]) else None
    given = unpacked("input", cells["input"])
    return (given if isinstance(given, dict) else {"messages": given}).get(field)


def _filled(template: Template, cells: Cells) -> Side:
    return _side(template.key, template.value(cells.columns))


def _side(name: str, value: Any) -> Side:
    if isinstance(value, dict) or are_messages(value):
        messages = unpacked(name, value)
        return messages if isinstance(messages, list) else [messages]
    if is_null(value) or value == [] or not as_text(name, value).strip():
        raise BadRow(f"{name} is blank; fill it in or remove the row.")
    return as_text(name, value)


def _shared_length(chosen: Sequence[Any], rejected: Sequence[Any]) -> int:
    """Returns the length of their common beginning, which leaves each at least its last item."""
    matches = map(operator.eq, chosen[:-1], rejected[:-1])
    return sum(takewhile(bool, matches))


def _as_messages(side: Side, role: str) -> list[Any]:
    return [{"role": role, "content": side}] if isinstance(side, str) else side


def _begins_with_a_prompt(messages: list[Any]) -> bool:
    first = {folded(key): value for key, value in messages[0].items()}
    return folded(str(first.get("role") or first.get("from"))) in ("system", "developer", "user", "human")


def _tokenised(cells: Cells, reply: str) -> TokenisedReply:
    return TokenisedReply(tuple((name, unpacked(name, cells[name])) for name in ("prompt_ids", reply)))


def _wrong_kind(forms: Forms, cells: Cells, needed: str) -> UnfitJob:
    """Says what kind of data the row is, and which objectives read that."""
    if is_a_pair(forms, cells):
        kind = f"a preference pair, which is for {either(objectives_for('pairs'))}"
    elif any(folded(str(cells.peek(name))) in _GOOD for name in GOOD_OR_BAD):
        kind = f"one labelled reply, which is for {either(objectives_for('unpaired_preferences'))}"
    else:
        try:
            forms.read(cells.columns)
        except BadRow:
            return UnfitJob(f"the columns ({column_names(cells)}) are not a known form. The objective needs {needed}.")
        kind = f"supervised data with one right reply, which is for {either(objectives_for('replies'))}"
    return UnfitJob(
        f"this row ({column_names(cells)}) is {kind}. This objective needs {needed}, or change the objective."
    )
