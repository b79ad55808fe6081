"""Detects a row's form (chat, prompt and completion, text or tokens) and reads its content."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import cycle, product
from typing import Any, Self

from raytrain_app.config.schema.data import FORM_KEYS, DataSection, RowReading, Sources, SourceSection, listed
from raytrain_app.data.chat.messages import IN_PROMPT, Chat
from raytrain_app.data.chat.reading import read_chat, unpacked
from raytrain_app.data.formats.meanings import INPUTS, MASKS, PAIRS, REPLY, SIDE_OF_A_PAIR, SYSTEMS, TOOLS, meaning_of
from raytrain_app.data.formats.misfits import is_marked_bad, refuse_preferences
from raytrain_app.data.formats.templates import MissingColumn, Template, as_text, field_of
from raytrain_app.data.rows import BadRow, Cells, Columns, FieldPath, find_column, folded, record_read
from raytrain_app.errors import JobError
from raytrain_app.run.migrations.rules import reads_context_beside_any_prompt

# The names of the forms. A run's record stores them.
PROMPT_COMPLETION = "prompt and completion"
ALPACA = "Alpaca"
TEXT = "text"
TOKENISED = "tokenised"
_QUERY = "query and response"
_SEGMENTS = "segments"

# The columns that identify each form. The first match wins.
_KNOWN = {
    ("input_ids",): TOKENISED,
    ("messages",): "messages",
    ("prompt", "completion"): PROMPT_COMPLETION,
    ("conversations",): "ShareGPT",
    ("conversation",): "ShareGPT",
    ("instruction", "output"): ALPACA,
    ("instruction", "response"): ALPACA,
    ("text",): TEXT,
    ("query", "response"): _QUERY,
    ("segments",): _SEGMENTS,
    ("instruction", "completion"): ALPACA,
    ("question", "completion"): _QUERY,
}
_MESSAGES_AS_TEXT = re.compile(r'\s*\[\s*\{\s*"(role|content)"\s*:.*\}\s*\]\s*', re.DOTALL)


@dataclass(frozen=True)
class TokenisedRow:
    input_ids: Any
    labels: Any
    masks: dict[str, Any]


@dataclass(frozen=True)
class TokenisedReply:
    columns: tuple[tuple[str, Any], ...]  # the name and the token ids of the prompt, and then of the reply


@dataclass(frozen=True)
class PromptCompletion:
    prompt: str
    completion: str
    system: str | None
    arguments: Any = None  # for the chat template
    is_verbatim: bool = False  # the texts are the halves of one, which no chat template may come between


@dataclass(frozen=True)
class Segments:
    texts: list[tuple[str, bool]]  # each with whether it is a target


Content = TokenisedRow | TokenisedReply | PromptCompletion | Chat | Segments | str  # a str is a plain document


def forms_by_source(data: DataSection, key: str, sources: Sources | None) -> list[tuple[SourceSection, "Forms"]]:
    """Returns each source of `key`, such as `data.train`, with the way that its rows are read."""
    items = listed(sources)
    if len(items) == 1:
        return [(items[0], Forms(data, items[0], key))]
    return [(item, Forms(data, item, f"{key}[{index}]", mixed=True)) for index, item in enumerate(items)]


class Forms:
    """Reads the rows of one source. The source's own templates take the place of the `data` section's."""

    def __init__(self, data: DataSection, source: SourceSection | None = None, key: str = "data", mixed: bool = False):
        given = {name: getattr(source, name, None) for name in RowReading.model_fields}
        own = {name: value for name, value in given.items() if value is not None}
        replaced = set(FORM_KEYS) if own.keys() & set(FORM_KEYS) else set()
        if "prompt" in own or "completion" in own:  # the other half may still come from the section
            replaced -= {"prompt", "completion"}
        self.data = data.model_copy(update=dict.fromkeys(replaced) | own)
        self._keys = {name: f"{key if name in own else 'data'}.{name}" for name in RowReading.model_fields}
        self._key = key
        self._is_mixed = mixed
        self._shares_templates = mixed and not replaced
        # Without templates, each row's form is detected.
        self.has_column_templates = any(getattr(self.data, name) for name in FORM_KEYS)
        self.system = self.data.system or None
        self.prompt = self._template("prompt")
        self._completion = self._template("completion")
        self.text = self._template("text")
        self.text_pair = self._template("text_pair")
        self.chosen = self._template("chosen")
        self.rejected = self._template("rejected")
        self.label = self._template("label")
        self.image_column = (self.data.image or "").strip("{ }")
        self.reads_all_context = True  # see `reads_context_beside_any_prompt`
        self._ignored = set(map(folded, self.data.ignore or ()))
        self._named = self._named_columns()
        for name, named_by in self._named.items():
            if name in self._ignored:
                raise JobError(f"{self.key_of('ignore')}: {named_by} reads the column {name}; take it out of one.")

    def key_of(self, name: str) -> str:
        """Returns the key, of the source or of the `data` section, that sets `name` for these rows."""
        return self._keys[name]

    def under(self, tokenisation: int) -> Self:
        """Returns the forms as a run reads them that began under these rules."""
        forms = copy.copy(self)
        forms.reads_all_context = reads_context_beside_any_prompt(tokenisation)
        return forms

    def ignores(self, name: str) -> bool:
        return folded(name) in self._ignored

    def is_for_the_reply(self, path: FieldPath) -> bool:
        """Tells whether a value that was read went into a reply, and not into the prompt."""
        keys = [name for name in ("completion", "chosen", "rejected") if getattr(self.data, name)]
        if not keys:
            return meaning_of(folded(str(path[0]))) in (REPLY, SIDE_OF_A_PAIR)
        last = folded(next(step for step in reversed(path) if isinstance(step, str)))
        named = (folded(field) for key in keys for field in self._template(key).fields)
        return any(re.sub(r"\[.*?\]", "", field).endswith(last) for field in named)

    def to_read(self, columns: Mapping[str, Any]) -> Columns:
        """Returns the row without its ignored columns, ready to record what is read."""
        return Columns.unread(columns, filter(self.ignores, columns) if self._ignored else ())

    def _named_columns(self) -> dict[str, str]:
        """Returns the columns that the job's keys name, in lower case, each with such a key."""
        named: dict[str, str] = {}
        for name in ("prompt", "completion", "text", "text_pair", "chosen", "rejected", "label"):
            if getattr(self.data, name):
                named |= dict.fromkeys(map(folded, self._template(name).columns), self._keys[name])
        for name in ("messages", "references", "image"):
            if getattr(self.data, name):
                named[folded(getattr(self.data, name).strip("{ }"))] = self._keys[name]
        return named

    def _template(self, name: str) -> Template:
        """Returns the job's template for a key, or else a template that reads the column of that name."""
        return Template(self._keys[name], getattr(self.data, name) or f"{{{name}}}")

    @property
    def settings(self) -> list[Any]:
        """All that decides how a row is read."""
        return [getattr(self.data, name) for name in RowReading.model_fields]

    def wanted_columns(self) -> list[tuple[str, ...]]:
        """Returns each set of columns that the job can read a row from."""
        if self.data.chosen or self.data.rejected:
            prompt = self.prompt.fields if self.data.prompt else []
            return [(*prompt, *self.chosen.fields, *self.rejected.fields)]
        if self.data.prompt or self.data.completion:
            wanted = [(*self.prompt.fields, *self._completion.fields)]
            if not self.data.completion:
                wanted.append((*self.prompt.fields, *PAIRS[0]))
            return wanted
        if self.data.messages:
            return [(self.data.messages,)]
        if self.data.text:
            return [tuple(self.text.fields)]
        return [*_KNOWN, *PAIRS]

    def read(self, columns: Mapping[str, Any]) -> tuple[str, Content]:
        """Returns the name of the row's form, and the row's content."""
        cells = Cells(columns)
        if not self.has_column_templates:
            return self._detected(cells)
        try:
            return self._read_by_templates(cells)
        except MissingColumn as error:
            if not self.data.completion:
                refuse_preferences(cells)
            if not self._shares_templates:
                raise
            raise MissingColumn(
                f"{error} The templates under data apply to every source; move them into the sources that have their "
                'columns, as in {path: ..., prompt: "{question}", completion: "{answer}"}.'
            ) from None

    def is_marked_bad(self, columns: Mapping[str, Any]) -> bool:
        """Tells whether the row is an answer to avoid. A template may use such a column for anything, though."""
        return not (self.data.prompt or self.data.completion or self.data.text) and is_marked_bad(Cells(columns))

    def references(self, columns: Mapping[str, Any]) -> list[str] | None:
        """Returns the texts in the `references` column, or None if the job names none."""
        if not self.data.references:
            return None
        key = self._keys["references"]
        path = self.data.references.strip().removeprefix("{").removesuffix("}")
        value = field_of(key, columns, path)
        if isinstance(value, str) and value.lstrip().startswith('["'):
            value = unpacked(path, value)
        items = value if isinstance(value, list) else [value]
        texts = [as_text(path, item) for item in items]
        if not any(map(str.strip, texts)):
            raise BadRow(f"{key} names {path}, which is blank; fill it in or remove the row.")
        return list(filter(str.strip, texts))

    def _read_by_templates(self, cells: Cells) -> tuple[str, Content]:
        data = self.data
        columns = cells.columns
        if data.text:
            return TEXT, self.text.fill(columns)
        if data.messages:
            turns = field_of(self._keys["messages"], columns, data.messages)
            return "messages", self.chat_of(cells, data.messages, turns)
        prompt = self.prompt.fill(columns)
        completion = self._completion.fill(columns)
        if not self.reads_all_context:
            return PROMPT_COMPLETION, PromptCompletion(prompt, completion, self.system, cells["chat_template_kwargs"])
        return PROMPT_COMPLETION, self._turns(cells, [prompt, completion])

    def _detected(self, cells: Cells) -> tuple[str, Content]:
        present = [names for names in _KNOWN if cells.names.issuperset(names)]
        # A table that mixes forms leaves the other forms' cells empty.
        filled = [names for names in present if any(map(cells.has, names))]
        names = next(iter(filled or present), None)
        form = _KNOWN[names] if names else None
        content = self._known(form, names, cells) if form and names else None
        if content is None or (isinstance(content, Chat) and content.messages[-1]["role"] != "assistant"):
            refuse_preferences(cells)
        if form is None or content is None:
            advice = ', such as data.prompt: "{question}" and data.completion: "{answer}", or with data.messages.'
            if self._is_mixed:
                advice = f' in {self._key}, as in {{path: ..., prompt: "{{question}}", completion: "{{answer}}"}}.'
            raise BadRow(f"the columns ({column_names(cells)}) are not a known form; name them with templates{advice}")
        return form, content

    def _known(self, form: str, names: tuple[str, ...], cells: Cells) -> Content:
        if form == _SEGMENTS:
            return _segments(cells)
        first = cells[names[0]]
        last = cells[names[-1]]
        if form == TOKENISED:
            masks = {name: unpacked(name, cells[name]) for name in MASKS if cells.has(name)}
            return TokenisedRow(unpacked("input_ids", first), unpacked("labels", cells["labels"]), masks)
        if form == TEXT:
            half = [name for name in ("prompt", "completion", "instruction") if cells.has(name)]
            if half:
                refuse_preferences(cells)
                raise BadRow(f"the row has {half[0]} beside text; say what to train on with data.text or data.prompt.")
            return self.text.fill(cells.columns)
        if form in (ALPACA, _QUERY):
            return self._with_history(cells, names, instruction_of(cells, names[0]), as_text(names[1], last))
        if form != PROMPT_COMPLETION:
            return self.chat_of(cells, names[0], first)
        if are_messages(first):
            reply = unpacked("completion", last) if are_messages(last) else [{"role": "assistant", "content": last}]
            return self.chat_of(cells, "prompt", as_context(unpacked("prompt", first)) + reply)
        history = self.history_of(cells) if self.reads_all_context else []
        return self._turns(cells, [*history, self.prompt.fill(cells.columns), self._completion.fill(cells.columns)])

    def _with_history(self, cells: Cells, names: tuple[str, ...], prompt: str, reply: str) -> Content:
        if not prompt or not reply.strip():
            refuse_preferences(cells)
            raise BadRow(f"the {names[1] if prompt else names[0]} is blank; fill it in or remove the row.")
        return self._turns(cells, [*self.history_of(cells), prompt, reply])

    def history_of(self, cells: Cells) -> list[str]:
        history = unpacked("history", cells["history"]) or []
        if not isinstance(history, list) or not all(map(_is_an_exchange, history)):
            raise BadRow('history is not a list of pairs; write [["question", "answer"], ...].')
        return [text for exchange in history for text in exchange]

    def _turns(self, cells: Cells, texts: list[str]) -> Content:
        """Reads alternating user and assistant texts. A single exchange without tools needs no chat template."""
        if len(texts) == 2 and not self.tools_of(cells):
            return PromptCompletion(texts[0], texts[1], self.system_of(cells), cells["chat_template_kwargs"])
        return self.chat_of(cells, "the row", as_turns(texts))

    def chat_of(self, cells: Cells, name: str, turns: Any, tools: Any = None) -> Chat:
        chat = read_chat(name, turns, tools or self.tools_of(cells, is_chat=True), cells["chat_template_kwargs"])
        return self.with_system(cells, chat)

    def with_system(self, cells: Cells, chat: Chat) -> Chat:
        """Gives the chat the row's system prompt or the job's, unless it has its own."""
        if chat.messages[0]["role"] in ("system", "developer"):
            return chat
        return chat.with_system(self.system_of(cells))

    def tools_of(self, cells: Cells, is_chat: bool = False) -> Any:
        """Returns the row's tools, or None. Plain text is left unread in a column that may mean something else."""
        if not self.reads_all_context:
            return (cells["tools"] or cells["functions"]) if is_chat else unpacked("tools", cells["tools"])
        for name in self._not_named(TOOLS):
            value = cells.peek(name)
            is_other_text = isinstance(value, str) and value.lstrip()[:1] not in ("[", "{")
            may_be_other = bool(self.data.prompt) or name != TOOLS[0]
            if value and not (is_other_text and may_be_other):
                return unpacked(name, cells[name])
        return None

    def system_of(self, cells: Cells) -> str | None:
        names = self._not_named(SYSTEMS) if self.reads_all_context else ["system"]
        own = as_text("system", cells.first(names))
        return own if own.strip() else self.system

    def _not_named(self, names: tuple[str, ...]) -> list[str]:
        """Leaves out the columns that a template uses, which have no other meaning then."""
        return [name for name in names if name not in self._named]


def _is_an_exchange(item: object) -> bool:
    return isinstance(item, list) and len(item) == 2


def instruction_of(cells: Cells, name: str) -> str:
    """Returns the text of a prompt's column. Alpaca's instruction is followed by the row's input."""
    parts = [name]
    if name == "instruction":
        parts += INPUTS
    given = [as_text(part, cells[part]) for part in parts]
    return "\n\n".join(filter(str.strip, given))


def as_turns(texts: list[Any]) -> list[Any]:
    """Returns the messages of texts that the user and the assistant say in turn."""
    return [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), texts)]


def column_names(cells: Cells) -> str:
    """Lists a row's first columns, for an error."""
    return ", ".join(list(cells.columns)[:20])


def as_context(turns: list[Any]) -> list[Any]:
    """Marks a prompt's messages, so that none of them is trained on."""
    return [{**turn, IN_PROMPT: True} if isinstance(turn, dict) else turn for turn in turns]


def _segments(cells: Cells) -> Segments:
    """Reads Axolotl's template-free format."""
    given = unpacked("segments", cells.peek("segments"))
    items = given if isinstance(given, list) else []
    if not items or not all(map(_is_a_segment, items)):
        raise BadRow('segments is not a list of objects; write [{"text": "...", "label": true}, ...].')
    column = find_column(cells.columns, "segments") or "segments"
    if isinstance(cells.peek("segments"), str):
        record_read(cells.columns, (column,))
    else:
        for index, field in product(range(len(items)), ("text", "label")):
            record_read(cells.columns, (column, index, field))
    return Segments([(item["text"], bool(item["label"])) for item in items])


def _is_a_segment(item: object) -> bool:
    return isinstance(item, dict) and isinstance(item.get("text"), str) and "label" in item


def are_messages(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_MESSAGES_AS_TEXT.fullmatch(value))
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)
