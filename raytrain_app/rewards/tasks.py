"""Reads a row as a `Task`: its prompt as the model was given it, and its right answer if it has one."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from raytrain_app.config.schema.data import FORM_KEYS
from raytrain_app.data.chat.messages import Chat, as_written
from raytrain_app.data.formats.forms import Content, Forms, PromptCompletion, forms_by_source
from raytrain_app.data.formats.meanings import REPLY
from raytrain_app.data.formats.preferences import is_a_pair, read_pair
from raytrain_app.data.formats.templates import as_text
from raytrain_app.data.rows import BadRow, Cells, Row
from raytrain_app.data.tokenize.encoder import RowEncoder
from raytrain_app.rewards import Call, Task

_ANSWER_COLUMNS = ("answer", "answers", "solution", "ground_truth", *REPLY.names)


class TaskReader:
    """Reads the rows of one source. The encoder's forms must be `Questions`."""

    def __init__(self, encoder: RowEncoder) -> None:
        self.encoder = encoder
        data = encoder.forms.data
        sources = [*forms_by_source(data, "data.train", data.train), *forms_by_source(data, "data.eval", data.eval)]
        detecting = Forms(data.model_copy(update=dict.fromkeys(FORM_KEYS)))
        self._labelled = [*(forms for _, forms in sources), Forms(data), detecting]

    def read(self, row: Row) -> Task:
        """Raises `BadRow` if the row holds no prompt."""
        form, content = self.encoder.forms.read(row.columns)
        references, calls = self._right_reply(row.columns)
        common: dict[str, Any] = {"form": form, "references": references, "calls": calls}
        if isinstance(content, Chat):
            messages = list(map(as_written, content.messages))
            return Task(row.place, row.columns, messages, None, content.tools, content.arguments, **common)
        if isinstance(content, PromptCompletion):
            return Task(row.place, row.columns, content.prompt, content.system, None, content.arguments, **common)
        if not isinstance(content, str):
            tokens = self.encoder.encode_question(form, content)
            content = self.encoder.vocabulary.needed_tokenizer.decode(tokens)
        return Task(row.place, row.columns, str(content), **common)

    def prompt_forms(self, columns: Mapping[str, Any]) -> Forms | None:
        """Returns the first of the job's readings that has a template for the prompt and fits the row."""
        return next((each for each in self._labelled if each.data.prompt and each.prompt.fits(columns)), None)

    def _right_reply(self, columns: Mapping[str, Any]) -> tuple[list[str], list[Call]]:
        text = ""
        calls: list[Call] = []
        for content in self._readings(columns):
            if isinstance(content, PromptCompletion):
                text = content.completion
                break
            if isinstance(content, Chat) and content.messages[-1]["role"] == "assistant":
                text = content.messages[-1]["content"]
                calls = [call["function"] for call in content.messages[-1].get("tool_calls", ())]
                break
        answer = self.encoder.reply_format.split(text)[1]
        if answer:
            return self._named_references(columns) or [answer], calls
        return self._named_references(columns) or _in_answer_column(Cells(columns)), calls

    def _readings(self, columns: Mapping[str, Any]) -> Iterator[Content]:
        """Yields the row as training would read it, in each of the job's ways that fits."""
        cells = Cells(columns)
        for forms in self._labelled:
            with suppress(BadRow):
                yield read_pair(forms, cells)[1][0] if is_a_pair(forms, cells) else forms.read(columns)[1]

    def _named_references(self, columns: Mapping[str, Any]) -> list[str]:
        for forms in self._labelled:
            with suppress(BadRow):
                references = forms.references(columns)
                if references:
                    return references
        return []


def _in_answer_column(cells: Cells) -> list[str]:
    with suppress(BadRow):
        value = cells.first(_ANSWER_COLUMNS)
        texts = [as_text("answer", item) for item in (value if isinstance(value, list) else [value])]
        return list(filter(str.strip, texts))
    return []
