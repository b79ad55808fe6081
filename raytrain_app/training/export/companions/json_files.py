"""The JSON files of an export."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def write_json(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2) + "\n")


def update_json(path: Path, changes: dict[str, Any], removed: Iterable[str] = ()) -> None:
    """Sets and removes keys. A file that this would not change keeps its bytes, or stays absent."""
    earlier = json.loads(path.read_bytes()) if path.exists() else {}
    updated = earlier | changes
    for key in removed:
        updated.pop(key, None)
    if updated != earlier:
        write_json(path, updated)
