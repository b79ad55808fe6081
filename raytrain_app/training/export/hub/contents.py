"""Lists what an upload to the Hub holds: the export's own files, with no folder or bucket named in their settings."""

import json
import re
from pathlib import Path
from typing import Any

from raytrain_app.model.load.files.folder import ADAPTER, matching, parse_json
from raytrain_app.model.load.stage import STAGE_FILE
from raytrain_app.run.ownership import export_files
from raytrain_app.storage.location import Location, storage_errors
from raytrain_app.training.export.companions.base_files import named_code

_SETTINGS = ("*config.json", "special_tokens_map.json", STAGE_FILE)
_BASE = "base_model_name_or_path"
_PLACE = re.compile(r"(/|~/|\.\.?/|[A-Za-z]:\\)[^\n]*\w[^\n]*|(?!https?:)\w+://\S+")
# These hold text that the model reads or writes, which may well look like a path.
_TEXT_KEY = re.compile(r"(\w+_)?tokens?(_decoder)?|\w*template\w*|response_schema|id2label|label2id|system|prefix")


def staged_files(exports: list[Location], scratch: Path) -> dict[str, Path]:
    """Returns a local file for each path in the repository. The first export is at the top, any other in a folder."""
    staged = {}
    for export in exports:
        prefix = "" if export is exports[0] else f"{export.name}/"
        with storage_errors(export):
            for name in _listed(export):
                staged[prefix + name] = _staged(export / name, scratch / export.name / name)
    return staged


def _listed(export: Location) -> list[str]:
    """Leaves out code that nothing names, which the export of a stored run may have from its base's folder."""
    names = export_files(export)
    code = named_code(names, lambda name: (export / name).read_bytes())
    return [name for name in names if name in code or not name.endswith(".py")]


def _staged(file: Location, copy: Path) -> Path:
    if matching([file.name], _SETTINGS):
        settings = parse_json(file.read_bytes(), file)
        public = _without_places(settings)
        if file.name == ADAPTER.config:
            public.setdefault(_BASE, None)
        if public != settings:
            Location.of(copy).write_bytes(json.dumps(public, indent=2).encode())
            return copy
    if file.is_local:
        return Path(file)
    file.download(copy)
    return copy


def _without_places(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_places(item) for item in value if not _is_place(item)]
    if not isinstance(value, dict):
        return value
    public = {}
    for key, item in value.items():
        if _TEXT_KEY.fullmatch(key):
            public[key] = item
        elif not _is_place(item) and key not in ("_name_or_path", "name_or_path"):  # these may be relative paths
            public[key] = _without_places(item)
    return public


def _is_place(value: object) -> bool:
    return isinstance(value, str) and bool(_PLACE.fullmatch(value))
