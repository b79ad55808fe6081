"""Reads a classifier's label cell as a class, as several, or as scores.

A table has only text, so a cell is read by its spelling and never by its type. It then means the same in every format.
"""

import ast
import json
import math
import re
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import Any

from raytrain_app.data.formats.class_names import without_zero_decimals
from raytrain_app.data.formats.templates import as_text
from raytrain_app.data.rows import BadRow, ClassIndex, UnfitJob, is_null

SEPARATOR = re.compile("[,;|]")
_LONGEST_LABEL = 500  # characters
_LARGEST_SCORE = 1e15  # float32 still holds a sum of its squares
_NOT_IN_A_LINE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?", re.IGNORECASE)
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""")
_BRACKETS = ("[]", "()", "{}")
_FLAGS = {"0": False, "1": True, "false": False, "true": True}


def spelling_of(value: Any) -> str:
    """Returns a plain value as a table would hold it. A data set's numbered class is spelled by its name."""
    if isinstance(value, list | dict | bytes):
        raise BadRow("the label is not a name, a number or a list of those; mend it or remove the row.")
    return (value.name if isinstance(value, ClassIndex) else as_text("the label", value)).strip()


def name_in(value: Any) -> str:
    """Returns the name of one class."""
    name = spelling_of(value)
    if not name:
        raise BadRow("the label is blank; mend it or remove the row.")
    if len(name) > _LONGEST_LABEL:
        raise BadRow(f"the label is longer than {_LONGEST_LABEL} characters; mend it, or check data.label.")
    control = _NOT_IN_A_LINE.search(name)
    if control:
        raise BadRow(f"the label has a line break or a control character ({control[0]!a}); take that out.")
    return name


def only_class_in(value: Any, known: Container[str] = ()) -> Any:
    """Returns a single-label row's label, which may be the only item of a list."""
    if isinstance(value, str) and value.strip() in known:
        return value
    items = list_in(value)
    if items is not None and len(items) == 1:
        return items[0]
    if isinstance(value, list):
        raise UnfitJob(
            f"the label is a list of {len(value)}, and each row needs exactly one class; "
            "for any number of classes, set objective.problem_type: multi_label_classification."
        )
    return value


def list_in(value: Any) -> list[Any] | None:
    """Returns a list, or one that a cell spells as JSON, Python or NumPy would. `[spam]` is a name, and no list."""
    if isinstance(value, list):
        return value
    text = value.strip() if isinstance(value, str) else ""
    if text[:1] + text[-1:] not in _BRACKETS:
        return None
    inside = text[1:-1].strip()
    between_quoted = _QUOTED.sub("", inside)
    if inside and not between_quoted.replace(",", "").strip():
        return list(map(_unquoted, _QUOTED.findall(inside)))
    if text[0] != "[":
        return None
    words = inside.replace(",", " ").split()
    if all(is_number(word) or word.casefold() in _FLAGS for word in words):
        return [word.removesuffix(".") for word in words]
    return _separated(inside) if "," in inside and "]" not in inside else None


def _unquoted(quoted: str) -> str:
    with suppress(ValueError):
        return json.loads(quoted)
    try:
        return ast.literal_eval(quoted)
    except (SyntaxError, ValueError):
        return quoted[1:-1]


def _separated(text: str) -> list[str]:
    return [part.strip() for part in SEPARATOR.split(text) if part.strip()]


def items_in(value: Any, known: Container[str] = ()) -> list[Any]:
    """Returns the items of a list, or of a cell such as `a, b`. A `known` name stays whole, and a blank has none."""
    if isinstance(value, str) and value.strip() in known:
        return [value]
    items = list_in(value)
    if items is not None:
        return items
    if not isinstance(value, str):
        return [] if is_null(value) else [value]
    bracketed = re.fullmatch(r"\s*\[([^\[\]]*)\]\s*", value)
    return _separated(bracketed[1] if bracketed else value)


def flags_in(names: Sequence[str]) -> list[bool] | None:
    """Returns the values of a multi-hot vector, if that is what these items may be."""
    words = [without_zero_decimals(name).casefold() for name in names]
    if len(words) < 2 or not all(word in _FLAGS for word in words):
        return None
    return [_FLAGS[word] for word in words]


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def scores_in(value: Any) -> list[float]:
    """Returns a regression's one score, or those of a list. A comma alone may be a decimal mark, so it makes none."""
    items = list_in(value) or [value]
    return list(map(_score_in, items))


def _score_in(value: Any) -> float:
    text = name_in(value)
    if isinstance(value, ClassIndex) and not is_number(text):
        return float(value)
    if not is_number(text):
        raise BadRow(f"the label {text!r} is not a number; write a score as 4.5, and several as [4.5, 2].")
    score = float(text)
    if not math.isfinite(score) or abs(score) > _LARGEST_SCORE:
        raise BadRow(f"the score {text} is past the limit of {_LARGEST_SCORE:g}; scale the scores down.")
    return score


def earlier_name_in(value: Any) -> str:
    """Returns a class's name by the rules of a run that began before `reads_every_kind_of_label`."""
    if isinstance(value, float) and not is_null(value):
        if not value.is_integer():
            raise BadRow(f"the label {value} is not a whole number; give each class a name or a whole number.")
        value = int(value)
    name = name_in(value)
    if not name.isprintable():
        raise BadRow("the label has an invisible character; take that out.")
    return without_zero_decimals(name)
