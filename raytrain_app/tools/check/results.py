"""The results of checks."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from raytrain_app.reporting.events import Notice


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    advice: str | None = None  # what to do; every failure has some
    figures: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, ok: bool, detail: str, advice: str, **figures: Any) -> "Check":
        """Returns a check that keeps the advice only if it failed."""
        return cls(name, bool(ok), detail, None if ok else advice, figures)

    def __str__(self) -> str:
        text = f"{self.detail}. {self.advice}" if self.advice else self.detail
        return f"{'ok' if self.ok else 'FAILED':7}{self.name:15}{' '.join(text.split())}"


@dataclass(frozen=True)
class Checking(Notice):
    """Rank 0's notice that a check begins. It carries the results so far, in case the workers then fail."""

    name: str
    done: tuple[Check, ...]


def as_json(checks: Sequence[Check]) -> dict[str, Any]:
    return {"ok": all(check.ok for check in checks), "checks": [asdict(check) for check in checks]}
