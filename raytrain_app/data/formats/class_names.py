"""The names of classes: reads a row's, and compares a job's with those of the head that it starts from."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from raytrain_app.data.formats.forms import Forms, column_names
from raytrain_app.data.formats.templates import MissingColumn, as_text
from raytrain_app.data.rows import BadRow, Cells, ClassIndex, is_null

_LONGEST_LABEL = 500  # characters


def are_the_same_classes(classes: Sequence[str], known: Sequence[str]) -> bool:
    """Tells whether a head for the `known` classes serves these: they have its names, or are its indices."""
    given = [name.casefold() for name in classes]
    names = [name.casefold() for name in distinct_names(known)]
    indices = [str(index) for index in range(len(known))]
    return given == names or list(classes) == indices


def distinct_names(names: Iterable[str]) -> list[str]:
    """Numbers a name that comes again, as ImageNet's `crane` does."""
    distinct: dict[str, None] = {}
    for index, name in enumerate(names):
        distinct[f"{name} ({index})" if name in distinct else name] = None
    return list(distinct)


def label_of(forms: Forms, columns: Mapping[str, Any]) -> str:
    """Returns the name of a row's class. A whole number has one name, whether it is saved as 3, 3.0 or "3"."""
    if not forms.data.label and "label" not in Cells(columns).names:
        raise MissingColumn(
            f"the columns ({column_names(Cells(columns))}) have no label; name its column, as in "
            'data.label: "{category}", or put each class\'s images in a folder of its own.'
        )
    value = forms.label.value(columns)
    if isinstance(value, list | dict | bytes):
        raise BadRow("the label is not a name or a number; give each row exactly one class.")
    if isinstance(value, float) and not is_null(value):
        if not value.is_integer():
            raise BadRow(f"the label {value} is not a whole number; give each class a name or a whole number.")
        value = int(value)
    name = value.name if isinstance(value, ClassIndex) else as_text("the label", value).strip()
    if not name or len(name) > _LONGEST_LABEL or not name.isprintable():
        problem = f"is not one line of up to {_LONGEST_LABEL} characters" if name else "is blank"
        raise BadRow(f"the label {problem}; mend it or remove the row.")
    whole, dot, decimals = name.partition(".")
    has_only_zero_decimals = bool(dot) and whole.removeprefix("-").isdecimal() and set(decimals) == {"0"}
    return whole if has_only_zero_decimals else name
