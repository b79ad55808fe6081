"""Looks up the job schema by the path of a key."""

import unicodedata
from collections.abc import Iterable, Mapping
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from raytrain_app.config.schema.job import Job, Section

KeyPath = tuple[Any, ...]  # names of keys, and positions in lists


def _union_members(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return _union_members(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [kind for member in get_args(annotation) for kind in _union_members(member)]
    return [annotation]


def types_at(path: KeyPath) -> list[Any]:
    """Returns the types that the schema allows for a key. A free-form or unknown key has none."""
    if not path:
        return [Job]
    if type(path[-1]) is int:
        lists = [kind for kind in types_at(path[:-1]) if get_origin(kind) in (list, tuple)]
        return [kind for listed in lists for item in get_args(listed) for kind in _union_members(item)]
    field = fields_at(path[:-1]).get(path[-1])
    if field:
        return _union_members(field.annotation)
    values = [get_args(kind)[1] for kind in types_at(path[:-1]) if get_origin(kind) is dict]
    return [str] if any(_union_members(value) == [str] for value in values) else []


def fields_at(path: KeyPath, given: Any = None) -> dict[str, FieldInfo]:
    """Returns the fields of the section at `path`. A union has those of all its variants, unless `given` picks one."""
    section = next((kind for kind in types_at(path) if isinstance(kind, type) and issubclass(kind, Section)), None)
    if section is None:
        return {}
    variants = [section.variant_for(given)] if isinstance(given, Mapping) else section.variants()
    found: dict[str, FieldInfo] = {}
    for variant in variants:
        found |= {name: info for name, info in variant.model_fields.items() if name not in found}
    return found


def wants_text(path: KeyPath) -> bool:
    kinds = types_at(path)
    return str in kinds and int not in kinds and float not in kinds


def match_spelling(word: Any, known: Iterable[Any]) -> Any:
    """Returns the known key or choice that matches `word` apart from case and spacing, or else `word`."""

    def normalized(text: Any) -> str:
        return "_".join(unicodedata.normalize("NFKC", str(text)).replace("-", " ").casefold().split())

    if not isinstance(word, str):
        return word
    return next((name for name in known if normalized(name) == normalized(word)), word)


def value_at(raw: Any, path: Iterable[Any]) -> Any:
    for name in path:
        if isinstance(raw, Mapping):
            raw = raw.get(name)
        elif type(name) is int:
            raw = raw[name]
        else:
            raw = None
    return raw


def all_keys(path: KeyPath = ()) -> Iterable[KeyPath]:
    for name in fields_at(path):
        yield (*path, name)
        yield from all_keys((*path, name))


def dotted(path: KeyPath) -> str:
    """Returns a key as messages spell it, such as `data.train[1].path`."""
    text = ""
    for position, name in enumerate(path):
        if position == 0:
            text = str(name)
        elif type(name) is int:
            text += f"[{name}]"
        else:
            text += f".{name}"
    return text
