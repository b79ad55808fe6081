"""Reads a sweep from the command line, where a list is either the values to try or one value that is a list."""

import json
from collections.abc import Sequence
from pathlib import Path
from types import NoneType
from typing import Literal, TypeVar, get_args, get_origin

import yaml

from raytrain_app.config import yaml_text
from raytrain_app.config.keys import fields_at, match_spelling, types_at, wants_text
from raytrain_app.config.loading import MAX_JOB_BYTES, load_job, parse_yaml
from raytrain_app.errors import JobError, counted
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.tools.sweep.trials import STORED_KEY, Axis, Override, Sweep, Trial, key_path, make_sweep

T = TypeVar("T")


def sweep_from_arguments(
    file: str, arguments: Sequence[str], stops_early: bool, concurrent: int | None, report: Report
) -> Sweep:
    """Returns the sweep of a job file and its `key=value` arguments, or that of a file that a cluster was sent."""
    sent = None if arguments else _sent_sweep(file, stops_early, concurrent)
    if sent:
        return sent
    settings = [_read(argument) for argument in arguments]
    for axis in settings:
        if isinstance(axis, Axis) and _may_be_one_value(axis):
            report(
                Notice(
                    f"{axis.key} is swept over {counted(len(axis.choices), 'value')}. "
                    "To give each trial the whole list, put it in a second pair of brackets."
                )
            )
    return make_sweep(file, settings, stops_early, concurrent)


def _read(argument: str) -> Override | Axis:
    """Returns an axis whose values are each written as they would be in an override, or else the argument itself."""
    key, _, text = argument.partition("=")
    path = key_path(key)
    if text.startswith("[") and text.endswith(","):
        raise JobError(f"{key}: the shell has split this list at a space; put quotes around it: '{key}=[A, B]'.")
    if not (text.strip().startswith("[") and text.strip().endswith("]")):
        return argument
    try:
        values = yaml_text.parse(text, key)
    except JobError:
        if wants_text(path) and not fields_at(path) and "," not in text:  # such as `[INST] {question} [/INST]`
            return argument
        raise
    if not isinstance(values, list) or (
        _takes_a_list(path) and not any(_is_a_whole_value(each, path) for each in values)
    ):
        return argument
    (parsed,) = yaml.compose_all(text, yaml.SafeLoader)
    spans = [(item.start_mark.index, item.end_mark.index) for item in parsed.value]
    return Axis(key.strip(), [f"{key}={text[start:end]}" for start, end in spans])


def _takes_a_list(path: tuple[str, ...]) -> bool:
    return any(get_origin(kind) is list for kind in types_at(path))


def _is_a_whole_value(item: object, path: tuple[str, ...]) -> bool:
    """Tells whether an item of a list could be the whole value of a key that takes lists."""
    if isinstance(item, list) or item is None:
        return True
    kinds = [kind for kind in types_at(path) if kind is not NoneType and get_origin(kind) is not list]
    words = [word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)]
    if isinstance(item, str):
        return str in kinds or match_spelling(item, words) in words
    return int in kinds if isinstance(item, int) else bool(fields_at(path))


def _may_be_one_value(axis: Axis) -> bool:
    has_lists = any(str(choice).partition("=")[2].startswith("[") for choice in axis.choices)
    return _takes_a_list(key_path(axis.key)) and len(axis.choices) > 1 and not has_lists


def _sent_sweep(file: str, stops_early: bool, concurrent: int | None) -> Sweep | None:
    """Reads what `Sweep.as_stored` returned. Any other file is left for `load_job` to judge."""
    try:
        with Path(file).open("rb") as stream:
            stored = parse_yaml(stream.read(MAX_JOB_BYTES + 1), file)
    except (OSError, JobError):
        return None
    if STORED_KEY not in stored:
        return None
    try:
        trials = [Trial(_plain(each["values"]), load_job(dict(each["job"]))) for each in stored[STORED_KEY]]
        name = load_job(trials[0].job, {"name": stored["name"]}).name
        return Sweep(name, trials, stops_early or stored["stops_early"], _plain(concurrent or stored["concurrent"]))
    except (LookupError, TypeError, ValueError):
        raise JobError(
            f"{file}: this is not a sweep that raytrain submit or manifest wrote; give a job file."
        ) from None


def _plain(value: T) -> T:
    """Returns parsed YAML with Python's own types, in place of those that remember their spelling."""
    return json.loads(json.dumps(value))
