"""Finds a classifier's columns in a row: its text or its pair of texts, and its label."""

from collections.abc import Mapping
from typing import Any

from raytrain_app.config.schema.data import DataSection, listed
from raytrain_app.data.formats.class_labels import list_in
from raytrain_app.data.formats.forms import Forms, column_names
from raytrain_app.data.formats.templates import MissingColumn, Template
from raytrain_app.data.images.references import CLASSIFIER_COLUMNS
from raytrain_app.data.rows import Cells, folded

# The first match wins.
TEXT_COLUMNS = (
    ("text", "text_pair"),
    ("text",),
    ("sentence1", "sentence2"),
    ("sentence_a", "sentence_b"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("question", "passage"),
    ("query", "passage"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("sentence",),
)
_LABEL_COLUMNS = ("label", "labels")
_TOKEN_COLUMNS = ("tokens", "words", "input_ids")


class RowsToClassify(Forms):
    """The rows that `predict` is given, which should have as many texts as the training rows had."""

    def __init__(self, data: DataSection, is_trained_on_pairs: bool) -> None:
        super().__init__(data, listed(data.train)[0])
        self.is_trained_on_pairs = is_trained_on_pairs

    @property
    def settings(self) -> list[Any]:
        return [self.is_trained_on_pairs, *super().settings]


def label_cell(forms: Forms, columns: Mapping[str, Any]) -> Any:
    """Returns what `data.label` names, or else the column `label` or `labels`."""
    if forms.data.label:
        return forms.label.value(columns)
    cells = Cells(columns)
    if cells.names.isdisjoint(_LABEL_COLUMNS):
        raise _missing_columns(forms, columns, "label")
    label = cells["label"]
    return cells["labels"] if label is None else label


def texts_of(forms: Forms, columns: Mapping[str, Any]) -> list[str]:
    """Returns the row's text, and the second text of a pair."""
    data = forms.data
    if data.text:
        templates = [forms.text]
    else:
        names = _text_columns(forms, columns)
        if not names:
            raise _missing_columns(forms, columns, "text")
        keys = ("data.text", "data.text_pair")
        templates = [Template(key, f"{{{name}}}") for key, name in zip(keys, names, strict=False)]
    if data.text_pair:
        templates = [templates[0], forms.text_pair]
    return [template.fill(columns) for template in templates]


def _text_columns(forms: Forms, columns: Mapping[str, Any]) -> tuple[str, ...]:
    cells = Cells(columns)
    usable = cells.names - set(map(folded, forms.data.ignore or ()))
    present = [names for names in TEXT_COLUMNS if usable.issuperset(names)]
    if not present:  # `data.ignore` or `data.text_pair` may have taken the second column's place
        unused = cells.names - usable
        halves = (names for names in TEXT_COLUMNS if names[0] in usable)
        return next((names[:1] for names in halves if forms.data.text_pair or names[-1] in unused), ())
    # A table that mixes sources leaves the other sources' cells empty.
    return next((names for names in present if cells[names[0]] is not None), present[0])


def _missing_columns(forms: Forms, columns: Mapping[str, Any], missing: str) -> MissingColumn:
    """Returns the error for a row that lacks its `text` or its `label`. The advice names all the keys that it needs."""
    tagging = token_tagging(columns)
    if tagging:
        return MissingColumn(tagging)
    data = forms.data
    cells = Cells(columns)
    has_image = bool(data.image) or not cells.names.isdisjoint(CLASSIFIER_COLUMNS)
    text_columns = _text_columns(forms, columns)
    has_input = bool(data.text or text_columns) or has_image or "input_ids" in cells.names
    taken = {*_LABEL_COLUMNS, *CLASSIFIER_COLUMNS, *text_columns}
    taken.update(folded(name) for template in (forms.text, forms.text_pair, forms.label) for name in template.fields)
    others = [name for name in columns if folded(name) not in taken]
    keys = {}
    if missing == "label":
        keys["label"] = others.pop() if others else "category"
    if missing == "text" or not has_input:
        keys = {"text": max(others, key=lambda name: len(str(columns[name])), default="message")} | keys
    settings = " and ".join(f'data.{key}: "{{{name}}}"' for key, name in keys.items())
    advice = f"name {'their columns' if len(keys) > 1 else 'its column'}, as in {settings}"
    if has_image:
        advice += ", or give an image model" if missing == "text" else ", or give each class's images a folder"
    return MissingColumn(f"the columns ({column_names(cells)}) have no {' and no '.join(keys)}; {advice}.")


def token_tagging(columns: Mapping[str, Any]) -> str | None:
    """Returns why a row that tags each of its tokens can't be classified, or None for any other row."""
    lengths = {name: len(list_in(value) or ()) for name, value in columns.items()}
    tokens = next((name for name in lengths if lengths[name] and folded(name) in _TOKEN_COLUMNS), None)
    if tokens is None:
        return None
    as_long = [name for name in lengths if name != tokens and lengths[name] == lengths[tokens]]
    tags = [name for name in as_long if not folded(name).endswith(("mask", "masks", "_ids"))]
    if not tags:
        return None
    return (
        f"the column {tags[-1]} has a tag for each item of {tokens}, which is token classification, and classify "
        "labels only whole texts; give each text a label, or use objective: sft to write the tags as data.completion."
    )
