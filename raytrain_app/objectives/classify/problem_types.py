"""Tells from the training labels whether a row has one class, several or a score. If that is unclear, it asks."""

import re
from collections.abc import Sequence

from raytrain_app.config.schema.objective import MULTI_LABEL, REGRESSION, SINGLE_LABEL, ProblemType
from raytrain_app.data.formats.class_labels import SEPARATOR, flags_in, is_number, items_in, list_in, spelling_of
from raytrain_app.data.formats.class_names import Classes, decimals_matter
from raytrain_app.data.rows import ClassIndex
from raytrain_app.errors import AmbiguousDataError, either
from raytrain_app.objectives.classify.labels import Label

_MEANINGS = {
    SINGLE_LABEL: "if each label is one class",
    MULTI_LABEL: "if a row may have several classes",
    REGRESSION: "if the labels are scores",
}
_NAMES_A_SCORE = re.compile(r"score|rating|stars|similarity", re.IGNORECASE)
_PADDED = re.compile(r"0[0-9]")  # as only a code is
_FORMATTED_NUMBER = re.compile(r"-?([$£€]\s?[0-9.,]+|[0-9.,]+\s?[%€]|[0-9]+,[0-9]+(\.[0-9]+)?)")  # by a spreadsheet
_SHORTEST_SCALE = 5  # as in one to five stars
_FEW_VALUES = 20
_ROWS_OF_A_CLASS = 2  # on average, below which values hardly repeat


def problem_type_of(
    labels: Sequence[Label], listed: Sequence[str], known: Sequence[str], known_type: str | None
) -> ProblemType:
    """Returns the problem type. The job has `listed` classes, or else none, and the checkpoint has `known` ones."""
    classes = Classes(listed or known)
    plain = {spelling_of(label.value): label for label in labels if not isinstance(label.value, list)}
    plain.pop("", None)
    lists = [label for label in labels if _is_a_list(label, classes)]
    if lists:
        return _of_lists(lists, has_only_lists=all(_is_a_list(label, classes) for label in plain.values()))
    unknown = {name: label for name, label in plain.items() if name not in classes}
    if plain and not unknown and known_type == MULTI_LABEL and not listed:
        fact = "is a class of a multi-label checkpoint, but no row has several"
        raise _question(next(iter(plain.values())), fact, MULTI_LABEL, SINGLE_LABEL)
    unknown = {name: label for name, label in unknown.items() if not isinstance(label.value, ClassIndex)}
    if not unknown:
        return SINGLE_LABEL
    separated = [label for name, label in unknown.items() if SEPARATOR.search(name)]
    if listed:  # any label that is not among them is then reported with its row
        return MULTI_LABEL if any(_has_parts_in(label, classes) for label in separated) else SINGLE_LABEL
    formatted = [label for name, label in unknown.items() if _FORMATTED_NUMBER.fullmatch(name)]
    if len(formatted) > 2 and 2 * len(formatted) > len(plain):
        choices = (REGRESSION, MULTI_LABEL, SINGLE_LABEL) if separated else (REGRESSION, SINGLE_LABEL)
        raise _question(formatted[0], "may be a score, which has to be a plain number such as 4.5", *choices)
    if separated:
        raise _question(separated[0], "may be one class or several", MULTI_LABEL, SINGLE_LABEL)
    return _of_plain_values(plain, continues_a_regression=known_type == REGRESSION)


def _is_a_list(label: Label, classes: Classes) -> bool:
    is_a_name = isinstance(label.value, str) and label.value.strip() in classes
    return not is_a_name and list_in(label.value) is not None


def _has_parts_in(label: Label, classes: Classes) -> bool:
    parts = items_in(label.value)
    return bool(flags_in(parts)) or all(part in classes for part in parts)


def _of_lists(lists: Sequence[Label], has_only_lists: bool) -> ProblemType:
    rows = [list(map(spelling_of, items_in(label.value))) for label in lists]
    lengths = set(map(len, rows))
    if not has_only_lists or len(lengths) > 1 or all(map(flags_in, rows)):
        return MULTI_LABEL
    are_numbers = all(is_number(item) for row in rows for item in row)
    if lengths == {1}:
        choices = (MULTI_LABEL, SINGLE_LABEL, REGRESSION) if are_numbers else (MULTI_LABEL, SINGLE_LABEL)
        raise _question(lists[0], "is a list, but no row has several items", *choices)
    if are_numbers and lengths != {0}:
        raise _question(lists[0], "has as many numbers as every other", REGRESSION, MULTI_LABEL)
    return MULTI_LABEL


def _of_plain_values(labels: dict[str, Label], continues_a_regression: bool) -> ProblemType:
    numbers = {name: float(name) for name in labels if is_number(name)}
    if 2 * len(numbers) <= len(labels):
        return SINGLE_LABEL
    values = set(numbers.values())
    are_all_numbers = len(numbers) == len(labels) and not any(map(_PADDED.match, numbers))
    are_repeated = sum(label.rows for label in labels.values()) >= _ROWS_OF_A_CLASS * len(values)
    fractions = [name for name, number in numbers.items() if not number.is_integer()]
    if fractions:
        may_be_codes = not are_all_numbers or (are_repeated and len(values) <= _FEW_VALUES)
        if may_be_codes and not continues_a_regression:
            raise _question(labels[fractions[0]], "may be a score or a class's code", REGRESSION, SINGLE_LABEL)
        return REGRESSION
    if any(map(_PADDED.match, numbers)) or decimals_matter(numbers):
        return SINGLE_LABEL
    first = labels[next(iter(numbers))]
    if continues_a_regression or _may_be_scores(values, first.template, are_repeated):
        raise _question(first, "may be a score or a class's number", REGRESSION, SINGLE_LABEL)
    return SINGLE_LABEL


def _may_be_scores(values: set[float], template: str, are_repeated: bool) -> bool:
    """Tells whether whole numbers may be scores. Two values are two classes, and so is 0 to N-1 by convention."""
    if len(values) <= 2:
        return False
    if _NAMES_A_SCORE.search(template):
        return True
    are_indices = values == set(range(len(values)))
    return not are_indices and (len(values) >= _SHORTEST_SCALE or not are_repeated)


def _question(label: Label, fact: str, *choices: ProblemType) -> AmbiguousDataError:
    value = label.value
    shown = list(map(spelling_of, value)) if isinstance(value, list) else spelling_of(value)
    answers = either(f"{choice} {_MEANINGS[choice]}" for choice in choices)
    return AmbiguousDataError(f"objective.problem_type: the label {shown!r:.80} ({label.place}) {fact}; set {answers}.")
