"""A job file, dict or `Job`, with `key=value` overrides, into a checked `Job`."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError

from raytrain_app.job import yaml_text
from raytrain_app.job.encoding import encoding_of
from raytrain_app.job.errors import JobError
from raytrain_app.job.keys import KeyPath, dotted, fields_at, kinds_at, spelt, value_at, wants_text
from raytrain_app.job.mistakes import explained
from raytrain_app.job.schema import Job
from raytrain_app.job.secrets import refuse_secrets, refuse_secrets_in_cluster

JobSource = Job | Mapping[str, Any] | str | os.PathLike[str]

MAX_JOB_BYTES = 1 << 20
RECORD_KEY = "record"  # what a run's job.yaml adds to the job; skipped, so that file is a job file too

_LOCATIONS = ("storage", "model.path", "model.init_from", "data.train", "data.eval", "data.chat_template")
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


def parse_yaml(content: bytes, place: object) -> dict[str, Any]:
    return _parsed(_decoded(content, place), place)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return _decoded(file.read(MAX_JOB_BYTES + 1), path)
    except OSError as error:
        raise JobError(f"{path}: {error.strerror}; give the path of a YAML job file.") from None


def _decoded(content: bytes, place: object) -> str:
    if len(content) > MAX_JOB_BYTES:
        raise JobError(f"{place}: a job file may be 1 MiB at most; is this a data file?")
    try:
        return content.decode(encoding_of(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise JobError(f"{place}, line {line}: not UTF-8 text; save the file as UTF-8.") from None


def _parsed(text: str, place: object) -> dict[str, Any]:
    if not isinstance(raw := yaml_text.parse(text, str(place)), dict):
        raise JobError(f"{place}: a job file is a YAML mapping that sets at least model.path and data.train.")
    return raw


def _checked(given: Mapping[str, Any], overrides: list[str], defaults: dict[str, Any]) -> Job:
    raw = defaults | _plain({key: value for key, value in given.items() if key != RECORD_KEY}, ())
    for override in overrides:
        raw = _plain(_overridden(raw, override), ())
    for key in _LOCATIONS:
        refuse_secrets(key, value_at(raw, key.split(".")))
    refuse_secrets_in_cluster(raw.get("cluster"))
    raw = {"model": {}, "data": {}, **raw}
    try:
        return Job.model_validate(raw)
    except ValidationError as error:
        raise explained(error, raw) from None


def _overridden(raw: dict[str, Any], override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    names = key.strip().split(".")
    if not equals or not all(names):
        raise JobError(f"{key}: an override is key=value, such as train.steps=100.")
    path: KeyPath = ()
    for name in names:
        path = (*path, spelt(name, fields_at(path)))
    # `data.prompt={question}` and `data.system=Answer: briefly` are text, whatever YAML makes of them.
    quoted = re.fullmatch(r""""([^"\\]|\\.)*"|'([^']|'')*'""", text)
    structured = fields_at(path) and re.fullmatch(r"\s*(\[.*\]|\{.*\})\s*", text, re.DOTALL)
    literal = wants_text(path) and text not in ("", "null") and not quoted and not structured
    if path == ("train", "epochs"):
        raw = _set(raw, ("train", "steps"), None)  # or the file's would win over what was typed
    return _set(raw, path, text if literal else yaml_text.parse(text, key))


def _set(parent: Any, path: KeyPath, value: Any, depth: int = 0) -> Any:
    if depth == len(path):
        return value
    above = path[:depth]
    if isinstance(parent, list) and fields_at((*above, 0)):
        raise JobError(f"{dotted(path)}: {dotted(above)} is a list; set the whole list instead.")
    if isinstance(parent, str) and wants_text(above) and "path" in fields_at(above):
        parent = {"path": parent}
    parent = parent if isinstance(parent, Mapping) else {}
    return {**parent, path[depth]: _set(parent.get(path[depth]), path, value, depth + 1)}


def _plain(value: Any, path: KeyPath) -> Any:
    """Built-in types only, spelt as strict validation wants them."""
    if isinstance(value, Mapping):
        plain: dict[Any, Any] = {}
        fields = fields_at(path)
        for given, item in value.items():
            if (key := given if given in fields else spelt(given, fields)) in plain:
                raise JobError(f"{dotted((*path, key))}: set twice, in different spellings; keep one.")
            plain[key] = _plain(item, (*path, key))
        # A heading with nothing under it sets nothing.
        return {k: v for k, v in plain.items() if path or v is not None or not fields_at((k,))}
    if isinstance(value, list | tuple):
        return [_plain(item, (*path, index)) for index, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str):
        value = _meant(value, kinds_at(path))
    if isinstance(value, yaml_text.Whole | yaml_text.Decimal):
        return value.text if wants_text(path) else int(value) if isinstance(value, int) else float(value)
    return value


def _meant(text: str, kinds: list[Any]) -> Any:
    """The choice, flag or number that `text` spells, for a key that takes no free text."""
    if str in kinds:
        return text
    words: dict[Any, Any] = {word: word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)}
    words |= (_FLAGS if bool in kinds else {}) | ({"null": None} if NoneType in kinds else {})
    if not text.lstrip().startswith("-") and (word := spelt(text, words)) in words:
        return words[word]
    return yaml_text.number(text.strip()) if int in kinds or float in kinds else text
