"""Chooses a classifier's classes and their order, from the training data and from what the checkpoint knows."""

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from raytrain_app.config.schema.objective import MULTI_LABEL, REGRESSION
from raytrain_app.data.formats import class_labels
from raytrain_app.data.formats.class_columns import label_cell, token_tagging
from raytrain_app.data.formats.class_names import as_it_looks, as_it_reads, class_name, decimals_matter, distinct_names
from raytrain_app.data.formats.forms import Forms
from raytrain_app.data.rows import BadRow, ClassIndex, Row
from raytrain_app.errors import JobError
from raytrain_app.objectives.classify.settings import MOST_CLASSES


@dataclass
class Label:
    """A label cell's value, with the first row that has it."""

    value: Any
    place: str
    template: str  # that named the cell
    rows: int = 1  # how many of the rows that have been read have it


def distinct_labels(rows: Iterable[tuple[Row, Forms]]) -> Iterator[Label]:
    """Yields each label at its first row. A bad row is left for its encoder to report, unless no row is good."""
    found: dict[Hashable, Label] = {}
    first_problem = None
    for row, forms in rows:
        try:
            value = label_cell(forms, forms.to_read(row.columns))
            key = tuple(map(_key, value)) if isinstance(value, list) else _key(value)
        except BadRow as error:
            first_problem = first_problem or f"{row.place}: {row.problem or error}"
            continue
        if key in found:
            found[key].rows += 1
            continue
        _refuse_token_tags(row, value)
        found[key] = Label(value, row.place, forms.label.text)
        yield found[key]
    if not found:
        raise JobError(first_problem or "data.train: the data has no rows; give a file that has some.")


def _key(value: Any) -> Hashable:
    return class_labels.spelling_of(value), isinstance(value, ClassIndex)


def _refuse_token_tags(row: Row, label: Any) -> None:
    """Refuses a list of tags, which repeats its items as a list of classes does not."""
    names = list(map(class_labels.spelling_of, class_labels.list_in(label) or ()))
    if len(set(names)) == len(names) or class_labels.flags_in(names):
        return
    problem = token_tagging(row.columns)
    if problem:
        raise JobError(f"{row.place}: {problem}")


def score_names(labels: Iterable[Label]) -> list[str]:
    """Names a regression's outputs, of which there are as many as the first row has scores."""
    first_problem = None
    for label in labels:
        try:
            count = len(class_labels.scores_in(label.value))
        except BadRow as error:
            first_problem = first_problem or f"{label.place}: {error}"
            continue
        return ["score"] if count == 1 else [f"score_{index}" for index in range(count)]
    raise JobError(first_problem)


def class_names(labels: Iterable[Label], is_multi_label: bool, known: Sequence[str]) -> list[str]:
    """Returns the classes. They are the checkpoint's `known` ones, in the data's spelling, if it knows every label."""
    found: dict[str, Label] = {}
    widths: set[int | None] = set()  # of the multi-hot vectors, with None for a label that is not one
    first_problem = None
    for label in labels:
        try:
            items = class_labels.items_in(label.value) if is_multi_label else [class_labels.only_class_in(label.value)]
            names = list(map(class_labels.name_in, items))
        except BadRow as error:
            first_problem = first_problem or f"{label.place}: {error}"
            continue
        if names:
            widths.add(len(names) if class_labels.flags_in(names) else None)
        for name, item in zip(names, items, strict=True):
            found.setdefault(name, Label(item, label.place, label.template))
        if len(found) > MOST_CLASSES:
            raise JobError(
                f"{label.place}: there may be {MOST_CLASSES:,} classes at most; check that data.label names the "
                f"class, or set objective.problem_type to {REGRESSION} or {MULTI_LABEL}."
            )
    if not found:
        raise JobError(first_problem or "data.train: no row has a class; check data.label.")
    if None not in widths:
        width = max(filter(None, widths))
        return distinct_names(known) if len(known) == width else [f"LABEL_{index}" for index in range(width)]
    return _chosen(_merged(found), known)


def _merged(found: dict[str, Label]) -> dict[str, Label]:
    """Names each class by the plainest of its spellings, and sorts the names."""
    keeps_decimals = decimals_matter(found)
    by_look: dict[str, tuple[str, Label]] = {}
    for spelling in sorted(found, key=lambda spelling: (len(spelling), spelling.swapcase())):
        name = class_name(spelling, keeps_decimals)
        by_look.setdefault(as_it_looks(name), (name, found[spelling]))
    return dict(sorted(by_look.values(), key=lambda each: _sort_key(each[0], each[1].value)))


def _sort_key(name: str, value: object) -> tuple[bool, int, str]:
    """Orders the labels that have an index or are numbers by that number, and all others after them by name."""
    if isinstance(value, ClassIndex):
        return False, value, name
    if re.fullmatch(r"-?[0-9]+", name):
        return False, int(name), name
    return True, 0, name


def _chosen(labels: dict[str, Label], known: Sequence[str]) -> list[str]:
    if labels.keys() <= set(known):
        return distinct_names(known)
    _refuse_two_spellings(labels)
    _refuse_numbers_beside_names(labels)
    spelling = {name.casefold(): name for name in labels}
    if spelling.keys() <= {name.casefold() for name in known}:
        return distinct_names([spelling.get(name.casefold(), name) for name in known])
    if len(labels) < 2:
        raise JobError(
            f"data.train: every row has the label {next(iter(labels))!r}, and a classifier needs two; add other rows, "
            "or check data.label. In a folder of images, the outermost subfolders are the classes."
        )
    return list(labels)


def _refuse_two_spellings(labels: dict[str, Label]) -> None:
    by_reading: dict[str, str] = {}
    for name, label in labels.items():
        other = by_reading.setdefault(as_it_reads(name), name)
        if other != name:
            raise JobError(
                f"objective.labels: {other!r} ({labels[other].place}) and {name!r} ({label.place}) may be one class or "
                "two; list all the classes there, with one of these spellings or with both."
            )


def _refuse_numbers_beside_names(labels: dict[str, Label]) -> None:
    """Refuses a label that is only the number of a class which another file has a name for."""
    for name, label in labels.items():
        number = str(int(label.value)) if isinstance(label.value, ClassIndex) else None
        if number in labels and not isinstance(labels[number].value, ClassIndex):
            raise JobError(
                f"{labels[number].place}: the label {number} is the number of the class {name!r} ({label.place}); "
                "write the class's name, or if they are two classes, list all the classes as objective.labels."
            )
