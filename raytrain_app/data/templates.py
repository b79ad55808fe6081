"""`"{column}"` templates. They substitute and nothing else: no formats, attributes or code."""

import json
import re
from collections.abc import Mapping
from typing import Any

from raytrain_app.data.rows import BadRow, Number
from raytrain_app.job.errors import JobError, suggest

_PART = re.compile(r"""\{\{|\}\}|\{([^{}"'!:\n]+)\}|[{}]""")


class Template:
    def __init__(self, key: str, text: str) -> None:
        self.key = key
        self.text = text
        parts = list(_PART.finditer(text))
        if lone := next((part for part in parts if len(part[0]) == 1), None):
            raise JobError(
                f"{key}: the brace at character {lone.start() + 1} is not part of a {{column}}; "
                "write {{ and }} for literal braces."
            )
        self.columns = list(dict.fromkeys(part[1].strip() for part in parts if part[1]))

    def fill(self, columns: Mapping[str, Any]) -> str:
        cells = {name: self._cell(columns, name) for name in self.columns}
        if cells and not any(cell.strip() for cell in cells.values()):
            raise BadRow(f"{self.key} has only blank columns ({', '.join(cells)}); fill them or remove the row.")
        return _PART.sub(lambda part: cells[part[1].strip()] if part[1] else part[0][0], self.text)

    def _cell(self, columns: Mapping[str, Any], name: str) -> str:
        if name not in columns:
            raise BadRow(f"{self.key} names the column {name}, which this row lacks; {suggest(name, columns)}")
        value = columns[name]
        if value is None or isinstance(value, str):
            return value or ""
        if isinstance(value, list | dict):
            raise BadRow(f"{self.key} names the column {name}, which holds a list or object; make it text.")
        return value.text if isinstance(value, Number) else json.dumps(value)
