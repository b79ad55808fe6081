"""A job file, dict or `Job`, with `key=value` overrides, into a checked `Job`."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from raytrain_app.job import yaml_text
from raytrain_app.job.encoding import encoding_of
from raytrain_app.job.errors import JobError, suggest
from raytrain_app.job.schema import Job, Section, Text

JobSource = Job | Mapping[str, Any] | str | os.PathLike[str]

MAX_JOB_BYTES = 1 << 20
RECORD_KEY = "record"  # what a run's job.yaml adds to the job; skipped, so that file is a job file too

_LOCATIONS = ("storage", "model.path", "model.init_from", "data.train", "data.eval")
_SECRET_IN_URI = re.compile(r"://.*:.*@|://.*[?&][\w-]*(secret|token|signature|password|key)[\w-]*=", re.I)


def load_job(job: JobSource, overrides: Iterable[str] = ()) -> Job:
    """Reads and checks a job. `overrides` are as on the command line: `["train.steps=3"]`."""
    if isinstance(job, Job):
        raw = job.model_dump()
    elif isinstance(job, Mapping):
        raw = dict(job)
    else:
        path = Path(job).expanduser()
        raw = {"name": re.sub(r"^\W+|[^\w .+=@,()-]", "_", path.stem), **read_yaml(path)}
    raw.pop(RECORD_KEY, None)
    for override in overrides:
        raw = _overridden(raw, override)
    raw = _plain(raw, ())
    _refuse_secrets(raw)
    try:
        return Job.model_validate({"model": {}, "data": {}, **raw})
    except ValidationError as error:
        problems = dict.fromkeys(_explain(detail, raw) for detail in error.errors())
        raise JobError("\n".join(problems)) from None


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_JOB_BYTES + 1)
    except OSError as error:
        raise JobError(f"{path}: {error.strerror}; give the path of a YAML job file.") from None
    if len(content) > MAX_JOB_BYTES:
        raise JobError(f"{path}: a job file may be 1 MiB at most; is this a data file?")
    try:
        raw = yaml_text.parse(content.decode(encoding_of(content)), str(path))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise JobError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8.") from None
    if not isinstance(raw, dict):
        raise JobError(f"{path}: a job file is a YAML mapping that sets at least model.path and data.train.")
    return raw


def _section_of(field: FieldInfo | None) -> type[Section] | None:
    kinds = (field.annotation, *get_args(field.annotation)) if field else ()
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)


def _field_at(path: tuple[Any, ...]) -> FieldInfo | None:
    section: type[Section] | None = Job
    field = None
    for name in path:
        field = section.model_fields.get(name) if section else None
        section = _section_of(field)
    return field


def _wants_text(path: tuple[Any, ...]) -> bool:
    field = _field_at(path)
    return field is not None and field.annotation in (str, Text | None)


def _overridden(raw: dict[str, Any], override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    path = tuple(key.strip().split("."))
    if not equals or not all(path):
        raise JobError(f"{key}: an override is key=value, such as train.steps=100.")
    # `data.prompt={question}` and `data.system=Answer: briefly` are text, whatever YAML makes of them.
    quoted = re.fullmatch(r""""([^"\\]|\\.)*"|'([^']|'')*'""", text)
    literal = _wants_text(path) and text not in ("", "null") and not quoted
    if path == ("train", "epochs"):
        raw = _set(raw, ("train", "steps"), None)  # or the file's would win over what was typed
    return _set(raw, path, text if literal else yaml_text.parse(text, key))


def _set(parent: Any, path: tuple[str, ...], value: Any) -> Any:
    if not path:
        return value
    parent = parent if isinstance(parent, Mapping) else {}
    return {**parent, path[0]: _set(parent.get(path[0]), path[1:], value)}


def _plain(value: Any, path: tuple[Any, ...]) -> Any:
    """Built-in types only, as strict validation wants them."""
    if isinstance(value, Mapping):
        plain = {key: _plain(item, (*path, key)) for key, item in value.items()}
        # A heading with nothing under it sets nothing.
        return {k: v for k, v in plain.items() if path or v is not None or not _section_of(_field_at((k,)))}
    if isinstance(value, list | tuple):
        return [_plain(item, (*path, index)) for index, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, yaml_text.Whole | yaml_text.Decimal):
        return value.text if _wants_text(path) else int(value) if isinstance(value, int) else float(value)
    return value


def _value_at(raw: Any, path: Iterable[Any]) -> Any:
    for name in path:
        raw = raw.get(name) if isinstance(raw, Mapping) else None
    return raw


def _refuse_secrets(raw: dict[str, Any]) -> None:
    for key in _LOCATIONS:
        if _SECRET_IN_URI.search(str(_value_at(raw, key.split(".")))):
            raise JobError(
                f"{key}: the URI holds credentials, which would be saved with the run; "
                "take them out and set them in the environment."
            )


def _all_keys(section: type[Section], prefix: str = "") -> Iterable[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        if inner := _section_of(field):
            yield from _all_keys(inner, f"{prefix}{name}.")


def _explain(detail: ErrorDetails, raw: dict[str, Any]) -> str:
    path = detail["loc"]
    if detail["type"] in ("extra_forbidden", "invalid_key"):
        name = str(path[-1])
        elsewhere = [key for key in _all_keys(Job) if key.rpartition(".")[2] == name]
        siblings = (_section_of(_field_at(path[:-1])) or Job).model_fields
        advice = f"did you mean {' or '.join(elsewhere)}?" if elsewhere else suggest(name, siblings)
        return f"{'.'.join(map(str, path))}: unknown key; {advice}"
    while (field := _field_at(path)) is None:  # pydantic appends list indices and union members
        path = path[:-1]
    key = ".".join(map(str, path))
    section = _section_of(field)
    if section and detail["type"] == "value_error":
        return str(detail["ctx"]["error"])
    accepts = field.description or f"a mapping with keys out of {', '.join((section or Job).model_fields)}"
    if detail["type"] == "missing":
        return f"{key}: missing; give {accepts}."
    value = _value_at(raw, path)
    shown = {None: "null", True: "true", False: "false"}[value] if value is None or type(value) is bool else None
    return f"{key}: {shown or repr(value)[:80]} is not valid; use {accepts}."
