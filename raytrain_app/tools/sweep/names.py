"""Names a trial's run after its values, so that a sweep with other or more values finds the runs that it shares."""

import hashlib
import json
import re
from collections.abc import Mapping

from pydantic import JsonValue

_LONGEST_NAME = 128  # in bytes
_LONGEST_HINT = 24
# Capitals are left out, since some file systems take two names that differ only in case for one.
_PLAIN = re.compile(r"[a-z0-9_-]([a-z0-9_.-]{0,30}[a-z0-9_-])?")


def trial_name(sweep: str, values: Mapping[str, JsonValue]) -> str:
    """Returns a name such as `notes-model.lora.rank=8,seed=1`. It does not depend on the order of the keys."""
    name = f"{sweep}-" + ",".join(f"{_key_in_name(key)}={_value_in_name(values[key])}" for key in sorted(values))
    if len(name.encode()) <= _LONGEST_NAME:
        return name
    ending = f"-{_checksum(name)}"
    return name.encode()[: _LONGEST_NAME - len(ending)].decode(errors="ignore") + ending


def shown(value: JsonValue) -> str:
    """Returns a value as one line of text."""
    if isinstance(value, str) and value.strip() and value.isprintable():
        return value
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace("e+", "e")
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def _key_in_name(key: str) -> str:
    return key if re.fullmatch(r"[a-z0-9_.]+", key) else _abbreviated(key, key)


def _value_in_name(value: JsonValue) -> str:
    text = shown(value)
    if _PLAIN.fullmatch(text):
        return text
    is_a_path = isinstance(value, str) and " " not in text
    hint = text.partition("?")[0].rstrip("/").rpartition("/")[2] if is_a_path else text
    return _abbreviated(text, hint)


def _abbreviated(text: str, hint: str) -> str:
    """Returns some words of `hint` to recognise `text` by, and a checksum that tells it from any other text."""
    words = "-".join(re.findall(r"[a-z0-9_.]+", hint.lower()))[:_LONGEST_HINT].strip("-")
    return f"{words}-{_checksum(text)}" if words else _checksum(text)


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]
