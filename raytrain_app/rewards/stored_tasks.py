"""Tasks and replies as the JSON that the token cache and a prediction's parts hold."""

import base64
import json
from collections.abc import Callable
from dataclasses import asdict
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from raytrain_app.rewards import Dialogue, SampledReply, Task

_TAG = "raytrain_type"  # marks a value of a type that JSON lacks
_READERS: dict[str, Callable[[Any], Any]] = {
    "bytes": base64.b64decode,
    "datetime": datetime.fromisoformat,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "timedelta": lambda seconds: timedelta(seconds=seconds),
    "decimal": Decimal,
}


def task_as_json(task: Task) -> str:
    """Leaves out the row's place, since a run is identified by this text, and not by its files' names."""
    return json.dumps({name: value for name, value in vars(task).items() if name != "place"}, default=_tagged)


def task_from_json(text: str, place: str = "") -> Task:
    return Task(place, **json.loads(text, object_hook=_untagged))


def reply_as_json(reply: SampledReply) -> str:
    return json.dumps(asdict(reply), default=_tagged)


def reply_from_json(text: str) -> SampledReply:
    fields = json.loads(text, object_hook=_untagged)
    dialogue = fields.pop("dialogue")
    return SampledReply(**fields, dialogue=dialogue and Dialogue(**dialogue))


def _tagged(value: Any) -> Any:
    if isinstance(value, bytes):
        return {_TAG: "bytes", "value": base64.b64encode(value).decode()}
    if isinstance(value, timedelta):
        return {_TAG: "timedelta", "value": value.total_seconds()}
    if isinstance(value, Decimal):
        return {_TAG: "decimal", "value": str(value)}
    for kind in (datetime, date, time):
        if isinstance(value, kind):
            return {_TAG: kind.__name__, "value": value.isoformat()}
    return str(value)


def _untagged(fields: dict[str, Any]) -> Any:
    is_tagged = fields.keys() == {_TAG, "value"} and fields[_TAG] in _READERS
    return _READERS[fields[_TAG]](fields["value"]) if is_tagged else fields
