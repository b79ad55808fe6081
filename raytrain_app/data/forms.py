"""Which form a row has, and what it says."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raytrain_app.data.chat.messages import Chat, read_chat, unpacked
from raytrain_app.data.rows import BadRow, find_column
from raytrain_app.data.templates import Template, as_text, field_of
from raytrain_app.job.schema import DataSection

PAIR, ALPACA, TEXT = "prompt and completion", "Alpaca", "text"
# The columns by which each form is known. The first that fits wins.
_KNOWN = {
    ("input_ids",): "tokenised",
    ("messages",): "messages",
    ("prompt", "completion"): PAIR,
    ("conversations",): "ShareGPT",
    ("conversation",): "ShareGPT",
    ("instruction", "output"): ALPACA,
    ("instruction", "response"): ALPACA,
    ("text",): TEXT,
}


@dataclass(frozen=True)
class Tokenised:
    input_ids: Any
    labels: Any


@dataclass(frozen=True)
class Pair:
    prompt: str
    completion: str
    system: str | None


@dataclass(frozen=True)
class Document:
    text: str


Content = Tokenised | Pair | Chat | Document


class Forms:
    def __init__(self, data: DataSection) -> None:
        self.prompt = Template("data.prompt", data.prompt or "{prompt}")
        self._completion = Template("data.completion", data.completion or "{completion}")
        self._text = Template("data.text", data.text or "{text}")
        self._data = data

    def wanted_columns(self) -> list[tuple[str, ...]]:
        """Each set of columns that would do."""
        if self._data.prompt or self._data.completion:
            return [(*self.prompt.fields, *self._completion.fields)]
        if self._data.text or self._data.messages:
            return [(self._data.messages,) if self._data.messages else tuple(self._text.fields)]
        return list(_KNOWN)

    def read(self, columns: Mapping[str, Any]) -> tuple[str, Content]:
        """The form's name, and the row's content."""
        data = self._data
        if data.prompt or data.completion:
            return PAIR, Pair(self.prompt.fill(columns), self._completion.fill(columns), data.system)
        if data.text:
            return TEXT, Document(self._text.fill(columns))
        if data.messages:
            return "messages", self._chat(columns, data.messages, field_of("data.messages", columns, data.messages))
        for names, form in _KNOWN.items():
            found = [find_column(columns, name) for name in names]
            # A table that mixes forms leaves the other forms' cells null.
            if None not in found and any(columns[str(column)] is not None for column in found):
                return form, self._known(form, names, columns)
        raise BadRow(
            f"the columns ({', '.join(list(columns)[:20])}) are not a known form, or are empty; name them with "
            'templates, such as data.prompt: "{question}" and data.completion: "{answer}", or with data.messages.'
        )

    def _known(self, form: str, names: tuple[str, ...], columns: Mapping[str, Any]) -> Content:
        first, last = _cell(columns, names[0]), _cell(columns, names[-1])
        if form == "tokenised":
            return Tokenised(unpacked("input_ids", first), unpacked("labels", _cell(columns, "labels") or None))
        if form == TEXT:
            return Document(self._text.fill(columns))
        if form == ALPACA:
            return self._alpaca(columns, as_text(names[0], first), as_text(names[1], last))
        if form != PAIR:
            return self._chat(columns, names[0], first)
        if isinstance(first, list) and first and isinstance(first[0], dict):  # both are lists of messages
            context = [{**turn, "weight": 0} if isinstance(turn, dict) else turn for turn in unpacked("prompt", first)]
            reply = last if isinstance(last, list) else [{"role": "assistant", "content": last}]
            return self._chat(columns, "prompt", context + reply)
        return Pair(self.prompt.fill(columns), self._completion.fill(columns), self._system(columns))

    def _alpaca(self, columns: Mapping[str, Any], instruction: str, output: str) -> Content:
        given = as_text("input", _cell(columns, "input") or _cell(columns, "context"))
        prompt = "\n\n".join(part for part in (instruction, given) if part.strip())
        if not prompt or not output.strip():
            raise BadRow(f"the {'output' if prompt else 'instruction'} is blank; fill it in or remove the row.")
        if not (history := unpacked("history", _cell(columns, "history"))):
            return Pair(prompt, output, self._system(columns))
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise BadRow('history is not a list of pairs; write [["question", "answer"], ...].')
        texts = [text for pair in (*history, (prompt, output)) for text in pair]
        turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
        return self._chat(columns, "history", turns)

    def _chat(self, columns: Mapping[str, Any], name: str, turns: Any) -> Chat:
        tools = _cell(columns, "tools") or _cell(columns, "functions")
        return read_chat(name, turns, tools).with_system(self._system(columns))

    def _system(self, columns: Mapping[str, Any]) -> str | None:
        own = as_text("system", _cell(columns, "system"))
        return own if own.strip() else self._data.system


def _cell(columns: Mapping[str, Any], name: str) -> Any:
    column = find_column(columns, name)
    return None if column is None else columns[column]
