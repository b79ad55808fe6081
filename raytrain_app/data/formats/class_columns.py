"""Finds a classifier's columns in a row: its text or its pair of texts, and its label."""

from collections.abc import Mapping
from typing import Any

from raytrain_app.config.schema.data import DataSection, listed
from raytrain_app.data.formats.class_labels import list_in
from raytrain_app.data.formats.forms import Forms, column_names
from raytrain_app.data.formats.meanings import CLASS_LABELS, CLASSIFIED_IMAGES, CLASSIFIED_TEXTS
from raytrain_app.data.formats.templates import MissingColumn, Template
from raytrain_app.data.rows import Cells, folded, peek

_TOKEN_COLUMNS = ("tokens", "words", "input_ids")


class RowsToClassify(Forms):
    """The rows that `predict` is given, which should have as many texts as the training rows had."""

    def __init__(self, data: DataSection, trained_form: str) -> None:
        super().__init__(data, listed(data.train)[0])
        self.trained_form = trained_form

    @property
    def settings(self) -> list[Any]:
        return [self.trained_form, *super().settings]


def label_cell(forms: Forms, columns: Mapping[str, Any]) -> Any:
    """Returns what `data.label` names, or else the column `label` or `labels`."""
    if forms.data.label:
        return forms.label.value(columns)
    cells = Cells(columns)
    if cells.names.isdisjoint(CLASS_LABELS):
        raise _missing_columns(forms, columns, "label")
    return cells.first(CLASS_LABELS)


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
    present = [names for names in CLASSIFIED_TEXTS if cells.names.issuperset(names)]
    if not present:  # `data.ignore` or `data.text_pair` may have taken the second column's place
        halves = (names for names in CLASSIFIED_TEXTS if names[0] in cells.names)
        return next((names[:1] for names in halves if forms.data.text_pair or forms.ignores(names[-1])), ())
    # A table that mixes sources leaves the other sources' cells empty.
    return next((names for names in present if cells.has(names[0])), present[0])


def _missing_columns(forms: Forms, columns: Mapping[str, Any], missing: str) -> MissingColumn:
    """Returns the error for a row that lacks its `text` or its `label`. The advice names all the keys that it needs."""
    tagging = token_tagging(columns)
    if tagging:
        return MissingColumn(tagging)
    data = forms.data
    cells = Cells(columns)
    has_image = bool(data.image) or not cells.names.isdisjoint(CLASSIFIED_IMAGES)
    text_columns = _text_columns(forms, columns)
    has_input = bool(data.text or text_columns) or has_image or "input_ids" in cells.names
    taken = {*CLASS_LABELS, *CLASSIFIED_IMAGES, *text_columns}
    taken.update(folded(name) for template in (forms.text, forms.text_pair, forms.label) for name in template.columns)
    others = [name for name in columns if folded(name) not in taken]
    keys = {}
    if missing == "label":
        keys["label"] = others.pop() if others else "category"
    if missing == "text" or not has_input:
        keys = {"text": max(others, key=lambda name: len(str(peek(columns, name))), default="message")} | keys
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
