"""A job file, dict or `Job`, with `key=value` overrides, into a checked `Job`."""

import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from raytrain_app.job import yaml_text
from raytrain_app.job.encoding import encoding_of
from raytrain_app.job.errors import JobError, suggest
from raytrain_app.job.schema import Job, Section

JobSource = Job | Mapping[str, Any] | str | os.PathLike[str]
KeyPath = tuple[Any, ...]  # names of keys, and positions in lists

MAX_JOB_BYTES = 1 << 20
RECORD_KEY = "record"  # what a run's job.yaml adds to the job; skipped, so that file is a job file too

_LOCATIONS = ("storage", "model.path", "model.init_from", "data.train", "data.eval", "data.chat_template")
_SECRET_IN_URI = re.compile(r"://.*:.*@|://.*[?&][\w-]*(secret|token|signature|password|key)[\w-]*=", re.I)
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def load_job(job: JobSource, overrides: Iterable[str] = ()) -> Job:
    """Reads and checks a job. `overrides` are as on the command line: `["train.steps=3"]`."""
    overrides = list(overrides)
    if isinstance(job, Job | Mapping):
        return _checked(job.model_dump() if isinstance(job, Job) else job, overrides, {})
    path = Path(job).expanduser()
    text = _read_text(path)
    defaults = {"name": re.sub(r"^\W+|[^\w .+=@,()-]", "_", path.stem)}
    try:
        return _checked(_parsed(text, path), overrides, defaults)
    except JobError:  # only now, so that mending never changes a sound file
        return _checked(_parsed(yaml_text.mended(text), path), overrides, defaults)


def read_yaml(path: Path) -> dict[str, Any]:
    return _parsed(_read_text(path), path)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_JOB_BYTES + 1)
    except OSError as error:
        raise JobError(f"{path}: {error.strerror}; give the path of a YAML job file.") from None
    if len(content) > MAX_JOB_BYTES:
        raise JobError(f"{path}: a job file may be 1 MiB at most; is this a data file?")
    try:
        return content.decode(encoding_of(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise JobError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8.") from None


def _parsed(text: str, path: Path) -> dict[str, Any]:
    if not isinstance(raw := yaml_text.parse(text, str(path)), dict):
        raise JobError(f"{path}: a job file is a YAML mapping that sets at least model.path and data.train.")
    return raw


def _checked(given: Mapping[str, Any], overrides: list[str], defaults: dict[str, Any]) -> Job:
    raw = defaults | _plain({key: value for key, value in given.items() if key != RECORD_KEY}, ())
    for override in overrides:
        raw = _plain(_overridden(raw, override), ())
    for key in _LOCATIONS:
        _refuse_secrets(key, _value_at(raw, key.split(".")))
    raw = {"model": {}, "data": {}, **raw}
    try:
        return Job.model_validate(raw)
    except ValidationError as error:
        found = [(_path_of(detail, raw), detail) for detail in error.errors()]
    # Every member of a union complains; the one that got furthest is the one that was meant.
    passed = {path[:length] for path, _ in found for length in range(len(path))}
    problems = dict.fromkeys(_explain(path, detail, raw) for path, detail in found if path not in passed)
    raise JobError("\n".join(problems))


def _members(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return _members(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [kind for member in get_args(annotation) for kind in _members(member)]
    return [annotation]


def _kinds_at(path: KeyPath) -> list[Any]:
    """The types that the schema allows there. There are none for what it leaves free or does not know."""
    if not path:
        return [Job]
    if type(path[-1]) is int:
        lists = [kind for kind in _kinds_at(path[:-1]) if get_origin(kind) in (list, tuple)]
        return [kind for listed in lists for item in get_args(listed) for kind in _members(item)]
    field = _fields_at(path[:-1]).get(path[-1])
    return _members(field.annotation) if field else []


def _fields_at(path: KeyPath) -> dict[str, Any]:
    sections = (kind for kind in _kinds_at(path) if isinstance(kind, type) and issubclass(kind, Section))
    return next((section.model_fields for section in sections), {})


def _wants_text(path: KeyPath) -> bool:
    kinds = _kinds_at(path)
    return str in kinds and int not in kinds and float not in kinds


def _spelt(word: Any, known: Iterable[Any]) -> Any:
    """The known key or choice that `word` is but for letter case and spacing, or else `word`."""

    def bare(text: Any) -> str:
        return "_".join(unicodedata.normalize("NFKC", str(text)).replace("-", " ").casefold().split())

    return next((name for name in known if isinstance(word, str) and bare(name) == bare(word)), word)


def _overridden(raw: dict[str, Any], override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    names = key.strip().split(".")
    if not equals or not all(names):
        raise JobError(f"{key}: an override is key=value, such as train.steps=100.")
    path: KeyPath = ()
    for name in names:
        path = (*path, _spelt(name, _fields_at(path)))
    # `data.prompt={question}` and `data.system=Answer: briefly` are text, whatever YAML makes of them.
    quoted = re.fullmatch(r""""([^"\\]|\\.)*"|'([^']|'')*'""", text)
    structured = _fields_at(path) and re.fullmatch(r"\s*(\[.*\]|\{.*\})\s*", text, re.DOTALL)
    literal = _wants_text(path) and text not in ("", "null") and not quoted and not structured
    if path == ("train", "epochs"):
        raw = _set(raw, ("train", "steps"), None)  # or the file's would win over what was typed
    return _set(raw, path, text if literal else yaml_text.parse(text, key))


def _set(parent: Any, path: KeyPath, value: Any, depth: int = 0) -> Any:
    if depth == len(path):
        return value
    above = path[:depth]
    if isinstance(parent, list) and _fields_at((*above, 0)):
        raise JobError(f"{_dotted(path)}: {_dotted(above)} is a list; set the whole list instead.")
    if isinstance(parent, str) and _wants_text(above) and "path" in _fields_at(above):
        parent = {"path": parent}
    parent = parent if isinstance(parent, Mapping) else {}
    return {**parent, path[depth]: _set(parent.get(path[depth]), path, value, depth + 1)}


def _plain(value: Any, path: KeyPath) -> Any:
    """Built-in types only, spelt as strict validation wants them."""
    if isinstance(value, Mapping):
        plain: dict[Any, Any] = {}
        fields = _fields_at(path)
        for given, item in value.items():
            if (key := given if given in fields else _spelt(given, fields)) in plain:
                raise JobError(f"{_dotted((*path, key))}: set twice, in different spellings; keep one.")
            plain[key] = _plain(item, (*path, key))
        # A heading with nothing under it sets nothing.
        return {k: v for k, v in plain.items() if path or v is not None or not _fields_at((k,))}
    if isinstance(value, list | tuple):
        return [_plain(item, (*path, index)) for index, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str):
        value = _meant(value, _kinds_at(path))
    if isinstance(value, yaml_text.Whole | yaml_text.Decimal):
        return value.text if _wants_text(path) else int(value) if isinstance(value, int) else float(value)
    return value


def _meant(text: str, kinds: list[Any]) -> Any:
    """The choice, flag or number that `text` spells, for a key that takes no free text."""
    if str in kinds:
        return text
    words: dict[Any, Any] = {word: word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)}
    words |= (_FLAGS if bool in kinds else {}) | ({"null": None} if NoneType in kinds else {})
    if not text.lstrip().startswith("-") and (word := _spelt(text, words)) in words:
        return words[word]
    return yaml_text.number(text.strip()) if int in kinds or float in kinds else text


def _value_at(raw: Any, path: Iterable[Any]) -> Any:
    for name in path:
        raw = raw.get(name) if isinstance(raw, Mapping) else raw[name] if type(name) is int else None
    return raw


def _refuse_secrets(key: str, value: Any) -> None:
    if isinstance(value, Mapping | list):
        for item in (*value, *value.values()) if isinstance(value, Mapping) else value:
            _refuse_secrets(key, item)
    elif key == "data.chat_template" and re.search(r"\{[{%]", str(value)):
        return  # the template itself, whose text may well hold a link and an e-mail address
    elif _SECRET_IN_URI.search(str(value)):
        raise JobError(
            f"{key}: the URI holds credentials, which would be saved with the run; "
            "take them out and set them in the environment."
        )


def _all_keys(path: KeyPath = ()) -> Iterable[KeyPath]:
    for name in _fields_at(path):
        yield (*path, name)
        yield from _all_keys((*path, name))


def _dotted(path: KeyPath) -> str:
    return "".join(f"[{name}]" if type(name) is int and at else f".{name}" for at, name in enumerate(path))[1:]


def _path_of(detail: ErrorDetails, raw: dict[str, Any]) -> KeyPath:
    """Less the union members that pydantic names on the way, and positions in lists of plain values."""
    path: KeyPath = ()
    for name in detail["loc"]:
        value, fields = _value_at(raw, path), _fields_at(path)
        is_key = isinstance(value, Mapping) and fields and (name in fields or name in value)
        if is_key or (isinstance(value, list) and type(name) is int and _fields_at((*path, name))):
            path = (*path, name)
    return (*path, detail["loc"][-1]) if detail["type"] == "invalid_key" and _fields_at(path) else path


def _explain(path: KeyPath, detail: ErrorDetails, raw: dict[str, Any]) -> str:
    key = _dotted(path)
    if detail["type"] in ("extra_forbidden", "invalid_key"):
        # A key that is two levels too deep is more likely another program's word than a misplaced one.
        elsewhere = [_dotted(known) for known in _all_keys() if known[-1] == path[-1] and len(known) > len(path) - 2]
        advice = f"did you mean {' or '.join(elsewhere)}?"
        return f"{key}: unknown key; {advice if elsewhere else suggest(str(path[-1]), _fields_at(path[:-1]))}"
    if _fields_at(path) and detail["type"] == "value_error":
        return str(detail["ctx"]["error"])
    named = path[:-1] if type(path[-1]) is int else path
    accepts = _fields_at(named[:-1])[named[-1]].description
    accepts = accepts or f"a mapping with keys out of {', '.join(_fields_at(path))}"
    if detail["type"] == "missing":
        return f"{key}: missing; give {accepts}."
    value = _value_at(raw, path)
    shown = {None: "null", True: "true", False: "false"}[value] if value is None or type(value) is bool else repr(value)
    return f"{key}: {'this' if _SECRET_IN_URI.search(shown[:500]) else shown[:80]} is not valid; use {accepts}."
