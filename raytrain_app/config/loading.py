"""Loads a job from a file, a dict or a `Job`, applies `key=value` overrides, and validates the result."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from raytrain_app.config import yaml_text
from raytrain_app.config.keys import KeyPath, dotted, fields_at, match_spelling, types_at, value_at, wants_text
from raytrain_app.config.schema.job import Job
from raytrain_app.config.schema.objective import OTHER_MODELS
from raytrain_app.config.secret_detection import holds_credentials
from raytrain_app.config.secrets import refuse_secrets, refuse_secrets_in_cluster
from raytrain_app.config.unknown_keys import advice_on_unknown_key, other_trainer
from raytrain_app.errors import JobError
from raytrain_app.storage.text import decode

Overrides = Iterable[str] | Mapping[str, Any]
JobSource = Job | Mapping[str, Any] | str | os.PathLike[str]

MAX_JOB_BYTES = 1 << 20
RECORD_KEY = "record"  # ignored, so that a run's job.yaml, which adds this key, loads as a job file

_LOCATIONS: tuple[str, ...] = (
    "storage",
    "model.path",
    "model.init_from",
    "data.train",
    "data.eval",
    "data.chat_template",
    "sampling.server",
    "sampling.server_folder",
)
_LOCATIONS += tuple(f"objective.{key}" for key in OTHER_MODELS)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def load_job(job: JobSource, overrides: Overrides = ()) -> Job:
    """Reads and checks a job. `overrides` are as on the command line, `["train.steps=3"]`, or `{"train.steps": 3}`."""
    overrides = as_list(overrides)
    if isinstance(job, Job | Mapping):
        return _validate(job.model_dump() if isinstance(job, Job) else job, overrides, {})
    path = Path(job).expanduser()
    try:
        with path.open("rb") as file:
            text = _decode(file.read(MAX_JOB_BYTES + 1), path)
    except OSError as error:
        raise JobError(f"{path}: {error.strerror}; give the path of a YAML job file.") from None
    defaults = {"name": re.sub(r"^\W+|[^\w .+=@,()-]", "_", path.stem)}
    try:
        return _validate(_parse_mapping(text, path), overrides, defaults)
    except JobError:  # repair comes second, so that it never changes a valid file
        return _validate(_parse_mapping(yaml_text.repair_layout(text), path), overrides, defaults)


def as_list(overrides: Overrides) -> list[Any]:
    """Returns each override as `key=value` text, or as a tuple of a key and a Python value."""
    if not isinstance(overrides, Mapping):
        return [overrides] if isinstance(overrides, str) else list(overrides)
    items: list[Any] = []
    for key, value in overrides.items():
        if isinstance(value, Mapping) and fields_at((key,)):
            # A section is merged, so {"train": {"steps": 3}} keeps its other keys.
            items += [(f"{key}.{name}", item) for name, item in value.items()]
        else:
            items.append((key, value))
    return items


def key_of(override: Any) -> str:
    key = override.partition("=")[0] if isinstance(override, str) else override[0]
    return str(key).strip().lower()


def parse_yaml(content: bytes, place: object) -> dict[str, Any]:
    return _parse_mapping(_decode(content, place), place)


def _decode(content: bytes, place: object) -> str:
    if len(content) > MAX_JOB_BYTES:
        raise JobError(f"{place}: a job file may be 1 MiB at most; is this a data file?")
    try:
        return decode(content)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise JobError(f"{place}, line {line}: not UTF-8 text; save the file as UTF-8.") from None


def _parse_mapping(text: str, place: object) -> dict[str, Any]:
    raw = yaml_text.parse(text, str(place))
    if not isinstance(raw, dict):
        raise JobError(f"{place}: a job file is a YAML mapping that sets at least model.path and data.train.")
    return raw


def _validate(given: Mapping[str, Any], overrides: list[Any], defaults: dict[str, Any]) -> Job:
    trainer = other_trainer(given)
    if trainer and "model" not in given:
        raise JobError(
            f"This is a config for {trainer}, not a job file; convert it with: raytrain import FILE > job.yaml"
        )
    raw = defaults | _normalize({key: value for key, value in given.items() if key != RECORD_KEY}, ())
    for override in overrides:
        raw = _normalize(_apply_override(raw, override), ())
    for key in _LOCATIONS:
        refuse_secrets(key, value_at(raw, key.split(".")))
    refuse_secrets_in_cluster(raw.get("cluster"))
    raw = {"model": {}, "data": {}, **raw}
    try:
        return Job.model_validate(raw)
    except ValidationError as error:
        raise to_job_error(error, raw) from None


def _apply_override(raw: dict[str, Any], override: Any) -> dict[str, Any]:
    is_text = isinstance(override, str)
    key = override.partition("=")[0] if is_text else str(override[0])
    names = key.strip().split(".")
    if (is_text and "=" not in override) or not all(names):
        raise JobError(f"{key}: an override is key=value, such as train.steps=100.")
    path: KeyPath = ()
    for name in names:
        path = (*path, match_spelling(name, fields_at(path)))
    if path == ("train", "epochs"):
        raw = _set(raw, ("train", "steps"), None)  # the file's train.steps would take precedence
    if not is_text:
        return _set(raw, path, override[1])
    text = override.partition("=")[2]
    # `data.prompt={question}` and `data.system=Answer: briefly` are text, whatever YAML makes of them.
    quoted = re.fullmatch(r""""([^"\\]|\\.)*"|'([^']|'')*'""", text)
    structured = fields_at(path) and re.fullmatch(r"\s*(\[.*\]|\{.*\})\s*", text, re.DOTALL)
    literal = wants_text(path) and text not in ("", "null") and not quoted and not structured
    return _set(raw, path, text if literal else yaml_text.parse(text, key))


def _set(parent: Any, path: KeyPath, value: Any, depth: int = 0) -> Any:
    if depth == len(path):
        return value
    above = path[:depth]
    if isinstance(parent, list) and fields_at((*above, 0)):
        raise JobError(f"{dotted(path)}: {dotted(above)} is a list; set the whole list instead.")
    if isinstance(parent, str) and wants_text(above):  # the text is short for a mapping with that one key
        parent = {key: parent for key in ("path", "kind") if key in fields_at(above)}
    if not isinstance(parent, Mapping):
        parent = {}
    return {**parent, path[depth]: _set(parent.get(path[depth]), path, value, depth + 1)}


def _normalize(value: Any, path: KeyPath) -> Any:
    """Converts values to built-in types, and keys and choices to the schema's spelling, for strict validation."""
    if isinstance(value, Mapping):
        plain: dict[Any, Any] = {}
        fields = fields_at(path)
        for given, item in value.items():
            key = given if given in fields else match_spelling(given, fields)
            if key in plain:
                raise JobError(f"{dotted((*path, key))}: set twice, in different spellings; keep one.")
            plain[key] = _normalize(item, (*path, key))
        if path:
            return plain
        # An empty section, such as a bare `parallel:`, is dropped.
        return {key: item for key, item in plain.items() if item is not None or not fields_at((key,))}
    if isinstance(value, list | tuple):
        items = _as_spelled(value) if types_at((*path, 0)) in ([str], [str, int]) else value
        return [_normalize(item, (*path, index)) for index, item in enumerate(items)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str):
        kinds = types_at(path)
        if path[:1] == ("objective",) and len(path) == 2:  # each of its keys may be null, for its default
            kinds.append(NoneType)
        value = _coerce(value, kinds)
    if isinstance(value, yaml_text.SpelledInt | yaml_text.SpelledFloat):
        if wants_text(path):
            return value.text
        return int(value) if isinstance(value, int) else float(value)
    return value


def _as_spelled(names: list[Any] | tuple[Any, ...]) -> list[Any]:
    """Returns a list of names, in which `no`, `007` and `2.50` are text again, whatever YAML made of them."""
    items = list(names)
    for index, item in enumerate(items):
        if isinstance(names, yaml_text.SpelledList) and index in names.texts:
            items[index] = names.texts[index]
        elif isinstance(item, yaml_text.SpelledFloat):
            items[index] = item.text
        elif isinstance(item, yaml_text.SpelledInt):
            items[index] = item if item.text == str(item) else item.text
    return items


def _coerce(text: str, kinds: list[Any]) -> Any:
    """Converts `text` to the choice, boolean or number that the key expects. Other text is unchanged."""
    words: dict[Any, Any] = {word: word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)}
    if str in kinds:
        return match_spelling(text, words)
    if bool in kinds:
        words |= _BOOLEANS
    if NoneType in kinds:
        words["null"] = None
    word = match_spelling(text, words)
    if word in words and not text.lstrip().startswith("-"):
        return words[word]
    return yaml_text.number(text.strip()) if int in kinds or float in kinds else text


def to_job_error(error: ValidationError, raw: dict[str, Any]) -> JobError:
    """Turns pydantic's validation errors into messages that name the key and the fix."""
    found = [(_path_of(detail, raw), detail) for detail in error.errors()]
    # Each member of a union reports an error. The deepest error is from the member that the user meant.
    parents = {path[:length] for path, _ in found for length in range(len(path))}
    deepest = [(path, detail) for path, detail in found if path not in parents]
    with_a_rule = {path for path, detail in deepest if _breaks_a_rule(path, detail)}
    meant = [(path, detail) for path, detail in deepest if path not in with_a_rule or _breaks_a_rule(path, detail)]
    problems = dict.fromkeys(_explain(path, detail, raw) for path, detail in meant)
    return JobError("\n".join(problems))


def _path_of(detail: ErrorDetails, raw: dict[str, Any]) -> KeyPath:
    """Returns the error's key path, without pydantic's names of union members or positions in lists of scalars."""
    path: KeyPath = ()
    for name in detail["loc"]:
        value = value_at(raw, path)
        fields = fields_at(path)
        is_key = isinstance(value, Mapping) and fields and (name in fields or name in value)
        if is_key or (isinstance(value, list) and type(name) is int and fields_at((*path, name))):
            path = (*path, name)
    if detail["type"] == "invalid_key" and fields_at(path):
        return (*path, detail["loc"][-1])
    return path


def _breaks_a_rule(path: KeyPath, detail: ErrorDetails) -> bool:
    """Tells whether the error is from a section's own validator, whose message is ready to show."""
    return detail["type"] == "value_error" and bool(fields_at(path)) and isinstance(detail["input"], Mapping)


def _as_in_yaml(value: object) -> str:
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    return repr(value)


def _explain(path: KeyPath, detail: ErrorDetails, raw: dict[str, Any]) -> str:
    key = dotted(path)
    if detail["type"] in ("extra_forbidden", "invalid_key"):
        return f"{key}: unknown key; {advice_on_unknown_key(path)}"
    if _breaks_a_rule(path, detail):
        return str(detail["ctx"]["error"])
    named = path[:-1] if type(path[-1]) is int else path
    accepts = fields_at(named[:-1], value_at(raw, named[:-1]))[named[-1]].description
    accepts = accepts or f"a mapping with keys out of {', '.join(fields_at(path))}"
    if detail["type"] == "missing":
        return f"{key}: missing; give {accepts}."
    value = value_at(raw, path)
    shown = _as_in_yaml(value)
    is_private = holds_credentials(shown[:500]) or key in ("cluster.env", "cluster.secrets")
    return f"{key}: {'this' if is_private else shown[:80]} is not valid; use {accepts}."
