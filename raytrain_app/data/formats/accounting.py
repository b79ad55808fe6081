"""Accounts for the values of a row that reading it left unused. One that could change what is learned stops the job."""

import json
import mimetypes
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from raytrain_app.config.schema.job import Job
from raytrain_app.data.chat.reading import unpacked, without_last_reply
from raytrain_app.data.formats import meanings
from raytrain_app.data.formats.forms import PROMPT_COMPLETION, TOKENISED, Forms, are_messages
from raytrain_app.data.formats.meanings import Meaning
from raytrain_app.data.rows import BadRow, Cells, Columns, FieldPath, folded, is_null
from raytrain_app.run.migrations.rules import accounts_for_columns

_METADATA = re.compile(r"(.*[_ ])?(id|ids|uid|uuid|hash|source|origin|title|domain|author|email)|url|link|name")
_LONGEST_PATH = 2048
_SHORTEST_FILE = 65  # bytes; anything shorter may be an id or a hash
_MEDIA = {"image": meanings.IMAGE, "video": meanings.VIDEO_OR_SOUND, "audio": meanings.VIDEO_OR_SOUND}
_FILE_TYPES = mimetypes.MimeTypes()  # Python's own table, which does not depend on the machine
_FILE_TYPES.add_type("image/webp", ".webp")
_FILE_TYPES.add_type("audio/flac", ".flac")
_NOT_MEDIA = (".au", ".svg")  # a domain's ending, and a text file
_STRUCTURE = ("role", "from", "type")  # the fields of a message that are not its words


class UnreadColumn(Exception):
    """A row has a value that could change what is learned, and nothing reads it. Skipping the row would not help."""


class Unread(NamedTuple):
    """A column, or a field inside one, that holds something and was not read."""

    name: str  # as `data.ignore` takes it, such as `source` or `instances[0].input`
    key: str  # its last part, in lower case; empty for the items of a list
    value: Any


@dataclass(frozen=True)
class Accounting:
    """Decides which of a row's unread values stop the job."""

    stops: bool = True  # false for a stored run that began when none did
    classifies: bool = False
    leaves_out_images: bool = False  # as `model.vision: none` does

    @classmethod
    def of(cls, job: Job, tokenisation: int) -> "Accounting":
        return cls(
            stops=accounts_for_columns(tokenisation),
            classifies=job.objective_settings.rows == "classes",
            leaves_out_images=job.model.vision == "none",
        )

    def unused(self, columns: Columns, forms: Forms, form: str) -> list[str]:
        """Returns the names of the row's unread values. Raises `UnreadColumn` if any of them matters."""
        unread = list(_unread_in(columns))
        if unread and self.stops:
            row = _ReadRow(columns, forms, form)
            found = [(each, self._why_it_matters(each, row)) for each in unread]
            stopping = [(each.name, meaning) for each, meaning in found if meaning]
            if stopping:
                raise UnreadColumn(self._message(stopping, row))
        return [each.name for each in unread]

    def _why_it_matters(self, unread: Unread, row: "_ReadRow") -> Meaning | None:
        if row.forms.ignores(unread.name):
            return None
        meaning = meanings.meaning_of(unread.key)
        if meaning is None:
            return None if _METADATA.fullmatch(unread.key) else self._media(unread, row)
        if meaning is meanings.IMAGE and self.leaves_out_images:
            return None
        return None if row.has_no_use_for(unread.value, meaning) else meaning

    def _media(self, unread: Unread, row: "_ReadRow") -> Meaning | None:
        """Returns the meaning of a column that holds media under a name that says nothing."""
        first = unread.value[0] if isinstance(unread.value, list) else unread.value
        if isinstance(first, Mapping):
            first = first.get("bytes") or first.get("path") or first.get("url")
        if self.leaves_out_images and unread.name == row.forms.image_column:
            return None
        if isinstance(first, bytes):
            return meanings.IMAGE if len(first) >= _SHORTEST_FILE else None
        if not isinstance(first, str):
            return None
        meaning = _MEDIA.get(_media_type(first).partition("/")[0])
        if unread.key in ("image_url", "image_path"):
            meaning = meanings.IMAGE
        is_only_a_name = meaning is meanings.IMAGE and row.holds_its_image
        return None if is_only_a_name else meaning

    def _message(self, stopping: list[tuple[str, Meaning]], row: "_ReadRow") -> str:
        forms = row.forms
        name, meaning = stopping[0]
        names = [*(forms.data.ignore or ()), *(each for each, _ in stopping)]
        listed = ", ".join(each if each.isidentifier() else json.dumps(each, ensure_ascii=False) for each in names)
        message = f"the column {name} holds {meaning.holds}, and this job would not read it."
        advice = self._advice(meaning, row)
        if advice:
            message += f" To use it, {advice.replace('COLUMN', name)}."
        others = "" if len(stopping) == 1 else " and the other columns like it"
        return f"{message} To go on without it{others}, set {forms.key_of('ignore')}: [{listed}]."

    def _advice(self, meaning: Meaning, row: "_ReadRow") -> str | None:
        """Returns how to have the column read, in a way that suits the row's form."""
        if self.classifies:
            return None if row.holds_its_image else meaning.classifier_advice  # an image classifier reads nothing else
        if not meaning.advice or "{COLUMN}" not in meaning.advice:
            return meaning.advice
        if row.has_messages:
            return meaning.chat_advice
        data = row.forms.data
        if row.form == PROMPT_COMPLETION or data.prompt:
            return meaning.advice
        return f"{meaning.advice}, and name the row's other columns in data.prompt and data.completion too"


@dataclass(frozen=True)
class _ReadRow:
    """A row after reading, against which an unread value is weighed."""

    columns: Columns
    forms: Forms
    form: str

    def has_no_use_for(self, value: Any, meaning: Meaning) -> bool:
        if any(getattr(self.forms.data, key) for key in meaning.chosen_by):
            return True
        value = _parsed(value)
        if meaning.is_neutral(_as_number(value)):
            return True
        if meaning in (meanings.REPLY, meanings.CHAT, meanings.SIDE_OF_A_PAIR) and self._serves_two_objectives:
            return True
        if self.form == TOKENISED and (meaning.is_wording or meaning is meanings.SIDE_OF_A_PAIR):
            return True  # the texts that the tokens were made from
        if not meaning.is_wording:
            return False
        words = list(_texts_in(value))
        is_for_the_prompt = meaning in (meanings.PROMPT, meanings.CONTEXT, meanings.SYSTEM)
        read = self._prompt_texts if is_for_the_prompt else self._texts_read
        if words and all(any(each in text for text in read) for each in words):
            return True
        if meaning is meanings.PROMPT and self.forms.data.prompt and value == self._filled_prompt:
            return True  # as in the rows that `predict` keeps
        # Many data sets have a `text` that is the row's other columns, formatted.
        return meaning is meanings.TEXT and all(any(text in each for each in words) for text in self._texts_read)

    @cached_property
    def holds_its_image(self) -> bool:
        """Whether an image was read, so that a file name beside it only says where it came from."""
        return bool(self.forms.image_column) or not self._names_read.isdisjoint(meanings.CLASSIFIED_IMAGES)

    @cached_property
    def _serves_two_objectives(self) -> bool:
        """Whether the row has a whole pair and a reply of its own besides, so that the objective chooses."""
        cells = Cells(self.columns)
        pairs = (pair for pair in meanings.PAIRS if all(map(cells.has, pair)))
        pair = next(
            (pair for pair in pairs if len(self._names_read.intersection(pair)) != 1), None
        )  # not one side alone
        return pair is not None and any(
            cells.has(name) and name not in pair for name in (*meanings.REPLY.names, *meanings.CHATS)
        )

    @cached_property
    def has_messages(self) -> bool:
        return any(map(are_messages, self._values_read.values()))

    @cached_property
    def _names_read(self) -> set[str]:
        return {folded(str(path[0])) for path in self.columns.read}

    @cached_property
    def _values_read(self) -> dict[FieldPath, Any]:
        return {path: _parsed(self.columns.at(path)) for path in self.columns.read}

    @cached_property
    def _filled_prompt(self) -> str | None:
        with suppress(BadRow):
            return self.forms.prompt.fill(Columns.unread(self.columns), may_be_blank=True)
        return None

    @cached_property
    def _texts_read(self) -> list[str]:
        return list(_texts_in(list(self._values_read.values())))

    @cached_property
    def _prompt_texts(self) -> list[str]:
        """The texts that were read, without the last reply, which may quote what the prompt lacks."""
        values = []
        for path, value in self._values_read.items():
            if are_messages(value):
                values.append(without_last_reply(value))
            elif not self.forms.is_for_the_reply(path):
                values.append(value)
        return list(_texts_in(values))


def _unread_in(columns: Columns) -> Iterator[Unread]:
    if all((name,) in columns.read for name in columns):
        return
    entered = {path[:depth] for path in columns.read for depth in range(1, len(path))}

    def below(holder: Any, path: FieldPath, name: str) -> Iterator[Unread]:
        is_list = isinstance(holder, list)
        for step, value in enumerate(holder) if is_list else holder.items():
            here = (*path, step)
            own_name = f"{name}[{step}]" if is_list else f"{name}.{step}".removeprefix(".")
            if here in columns.read or _is_empty(value):
                continue
            if here in entered:
                yield from below(value, here, own_name)
            elif is_list:
                yield Unread(f"{name}[...]", "", value)
            else:
                yield Unread(own_name, folded(str(step)), value)

    yield from {each.name: each for each in below(columns, (), "")}.values()


def _parsed(value: Any) -> Any:
    """Returns the list or object that a table holds as JSON, or else the value as it is."""
    with suppress(BadRow):
        return unpacked("", value)
    return value


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    if isinstance(value, list):
        return all(map(_is_empty, value))
    if isinstance(value, Mapping):
        return all(map(_is_empty, value.values()))
    return is_null(value)


def _texts_in(value: Any) -> Iterator[str]:
    """Yields the texts in a value, with their spacing normalised."""
    if isinstance(value, str) and value.strip():
        yield " ".join(value.split())
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, Mapping):
        yield from _texts_in([item for key, item in value.items() if key not in _STRUCTURE])


def _as_number(value: Any) -> Any:
    """Returns a number that a table holds as text, or else the value as it is."""
    if isinstance(value, str):
        with suppress(ValueError):
            return float(value)
    return value


def _media_type(text: str) -> str:
    """Returns the MIME type of a path, a URL or a data URL, or of the first in a list that a table holds as text."""
    if text.startswith("data:"):
        return text[5:40]
    if len(text) > _LONGEST_PATH or "\n" in text:
        return ""
    name = text.removeprefix('["').partition('"')[0].partition("?")[0]
    file = PurePosixPath(name)
    is_a_sentence = file.name.count(" ") > 3
    if is_a_sentence or file.suffix.lower() in _NOT_MEDIA:
        return ""
    return _FILE_TYPES.types_map[True].get(file.suffix.lower(), "")
