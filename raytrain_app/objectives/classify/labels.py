"""Chooses a classifier's classes and their order, from the training data and from what the checkpoint knows."""

import re
from collections.abc import Iterable, Sequence

from raytrain_app.data.formats.class_names import distinct_names, label_of
from raytrain_app.data.formats.forms import Forms
from raytrain_app.data.rows import BadRow, ClassIndex, Row
from raytrain_app.errors import JobError
from raytrain_app.objectives.classify.settings import MOST_CLASSES


def labels_in(rows: Iterable[tuple[Row, Forms]]) -> list[str]:
    """Returns the rows' labels: in the data set's own order if it has one, or else sorted, numbers by their value."""
    found: dict[str, tuple[bool, int, str]] = {}
    first_problem = None
    for row, forms in rows:
        try:
            name = label_of(forms, row.columns)
        except BadRow as error:  # encoding the row reports it, unless there is no class to encode it for
            first_problem = first_problem or f"{row.place}: {row.problem or error}"
            continue
        if name not in found:
            found[name] = _sort_key(name, forms.label.value(row.columns))
        if len(found) > MOST_CLASSES:
            raise JobError(
                f"{row.place}: there may be {MOST_CLASSES:,} classes at most; check that data.label names the class."
            )
    if not found:
        raise JobError(first_problem or "data.train: the data has no rows; give a file that has some.")
    return sorted(found, key=found.__getitem__)


def _sort_key(name: str, value: object) -> tuple[bool, int, str]:
    """Orders the labels that have an index or are numbers by that number, and all others after them by name."""
    if isinstance(value, ClassIndex):
        return False, value, name
    if re.fullmatch(r"-?[0-9]+", name):
        return False, int(name), name
    return True, 0, name


def chosen_classes(labels: Sequence[str], known: Sequence[str]) -> list[str]:
    """Returns the checkpoint's classes, in the data's spelling, if it knows every label. Otherwise, the labels."""
    spelling = {label.casefold(): label for label in labels}
    if len(spelling) == len(labels) and spelling.keys() <= {name.casefold() for name in known}:
        return distinct_names([name if name in labels else spelling.get(name.casefold(), name) for name in known])
    if len(labels) < 2:
        raise JobError(
            f"data.train: every row has the label {labels[0]!r}, and a classifier needs two; add other rows, or check "
            "data.label. In a folder of images, the outermost subfolders are the classes."
        )
    return list(labels)
