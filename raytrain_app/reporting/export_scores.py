"""An export's scores beside the trained model's, as result.json and the model card give them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from raytrain_app.errors import counted

_FACTS = ("dtype", "scored", "data", "rows", "widened_from")


@dataclass(frozen=True)
class ExportScores:
    dtype: str  # of the exported weights
    scored: str | None = None  # model or adapter, or None if the export could not be scored
    data: str | None = None  # eval or train: where the sample is from
    rows: int = 0
    widened_from: str | None = None  # the type that lost too much
    exported: dict[str, float] = field(default_factory=dict)
    trained: dict[str, float] = field(default_factory=dict)

    @classmethod
    def in_result(cls, result: Mapping[str, Any]) -> "ExportScores | None":
        """Reads the scores from result.json, which has none in format 1."""
        if "export_dtype" not in result:
            return None
        facts = {name: result[f"export_{name}"] for name in _FACTS if f"export_{name}" in result}
        names = [key.removeprefix("trained_") for key in result if key.startswith("trained_")]
        exported = {name: result[f"export_{name}"] for name in names}
        trained = {name: result[f"trained_{name}"] for name in names}
        return cls(**facts, exported=exported, trained=trained)

    def as_result(self) -> dict[str, Any]:
        facts = {f"export_{name}": getattr(self, name) for name in _FACTS if getattr(self, name)}
        exported = {f"export_{name}": value for name, value in self.exported.items()}
        return facts | exported | {f"trained_{name}": value for name, value in self.trained.items()}

    @property
    def sample(self) -> str:
        return counted(self.rows, "eval row" if self.data == "eval" else "training row")
