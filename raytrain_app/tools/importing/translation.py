"""A job that is being made from another trainer's config, with an account of every key of that config."""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrain_app.config import yaml_text
from raytrain_app.config.loading import load_job
from raytrain_app.config.schema.job import Job
from raytrain_app.errors import JobError, printable
from raytrain_app.tools.importing.hiding import has_hidden

CARRIED, NOT_NEEDED, UNSUPPORTED = "carried over", "not needed here", "unsupported"
SECRET = "it looks like a secret, so it is left out; set secrets in the environment"

_MAPPINGS = ("model.config", "data.chat_template_args")


@dataclass(frozen=True)
class Verdict:
    kind: str
    detail: str
    target: str | None = None  # the job's key


class Translation:
    def __init__(self, trainer: str, file: Path, config: Mapping[Any, Any], workers: int | None) -> None:
        self.trainer, self.file, self.workers = trainer, file, workers
        self.given = {str(key): value for key, value in config.items()}
        self._positions: dict[str, tuple[int, ...]] = {key: (at,) for at, key in enumerate(self.given)}
        self.settings: dict[str, Any] = {}  # by the job's dotted keys
        self.verdicts: dict[str, Verdict] = {}
        self.notes: list[str] = []
        self._job: Job | None = None

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.given.get(key) is None else self.given[key]

    def is_on(self, key: str) -> bool:
        return str(self.get(key)).lower() in ("true", "yes", "on", "1")

    def is_off(self, key: str) -> bool:
        """Returns whether the config sets this switch, to anything but on."""
        return self.get(key) is not None and not self.is_on(key)

    def number(self, key: str, default: float = 0) -> Any:
        """Returns the key's value if it is a number above zero, or else `default`."""
        value = self.get(key)
        if isinstance(value, str):  # a number in quotes
            with suppress(ValueError):
                value = int(value) if value.isdecimal() else float(value)
        return value if isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < 1e15 else default

    def expand(self, key: str) -> list[str]:
        """Replaces a key that holds a mapping or a list by a key for each item, and returns those keys."""
        value = self.get(key)
        if not value or not isinstance(value, dict | list):
            return []
        names = (
            [f"{key}.{name}" for name in value]
            if isinstance(value, dict)
            else [f"{key}[{i}]" for i in range(len(value))]
        )
        del self.given[key]
        self.given.update(zip(names, value.values() if isinstance(value, dict) else value, strict=True))
        self._positions.update({name: (*self._positions[key], at) for at, name in enumerate(names)})
        return names

    def carry(self, key: str, target: str, value: Any = ..., note: str = "") -> None:
        """Sets the job's key from the config's, if the config sets that. The value is the config's unless given."""
        if self.get(key) is not None:
            self.settings[target] = self.given[key] if value is ... else value
            self.used(key, target, note)

    def carry_all(self, targets: Mapping[str, str]) -> None:
        for key, target in targets.items():
            self.carry(key, target)

    def choose(self, key: str, target: str, choices: Mapping[Any, Any], otherwise: str) -> None:
        """Carries a key whose values have other names here. `otherwise` says what happens for any other value."""
        value = self.get(key)
        if isinstance(value, str | bool | int) and value in choices:
            self.carry(key, target, choices[value])
        else:
            self.unsupported(key, otherwise)

    def used(self, key: str, target: str, note: str = "") -> None:
        self._judge(key, Verdict(CARRIED, f"{target}; {note}" if note else target, target))

    def not_needed(self, key: str, why: str) -> None:
        self._judge(key, Verdict(NOT_NEEDED, why))

    def unsupported(self, key: str, why: str) -> None:
        self._judge(key, Verdict(UNSUPPORTED, why))

    def judge_by_name(self, kind: str, reasons: Mapping[str, str]) -> None:
        """Gives a verdict on the keys that have none yet. `reasons` is keyed by patterns, separated by spaces."""
        for patterns, why in reasons.items():
            for key in self.given:
                is_open = key not in self.verdicts and (kind != UNSUPPORTED or self.given[key] is not False)
                if is_open and any(re.fullmatch(pattern, key) for pattern in patterns.split()):
                    self._judge(key, Verdict(kind, why))

    def finish(self) -> None:
        """Judges the remaining keys, and takes out any value that a job can't have."""
        for key, value in self.given.items():
            if value in (None, False, "", [], {}):
                self.verdicts.setdefault(key, Verdict(NOT_NEEDED, "it is unset or off"))
            self.verdicts.setdefault(key, Verdict(UNSUPPORTED, "raytrain has no such setting"))
        for target in [target for target, value in self.settings.items() if has_hidden(value)]:
            self._take_out_secrets(target)
        while self._job is None:
            try:
                self._job = load_job({}, self.settings)
            except JobError as error:
                problem = str(error).partition("\n")[0]  # the value is left out, since it may be a misplaced secret
                self._take_out(re.sub(r": .* is not valid; ", ": the value is not valid; ", problem))

    def job_file(self) -> str:
        assert self._job
        job = self._job.model_dump(exclude_unset=True, exclude_none=True)
        lines = [f"Imported from a config for {self.trainer}.", *self.notes]
        for kind in (UNSUPPORTED, CARRIED, NOT_NEEDED):
            if listed := self._lines(kind):
                lines += ["", f"{kind.capitalize()}:", *listed]
        return yaml_text.dump(job) + "\n" + "".join(f"# {_one_line(line)}".rstrip() + "\n" for line in lines)

    def summary(self) -> str:
        counts = Counter(verdict.kind for verdict in self.verdicts.values())
        total = ", ".join(f"{counts[kind]} {kind}" for kind in (CARRIED, NOT_NEEDED, UNSUPPORTED))
        heading = [f"{len(self.verdicts)} keys: {total}. The job file's comments list each.", *self.notes]
        unsupported = self._lines(UNSUPPORTED)
        return "\n".join(map(_one_line, heading + ["Unsupported:"] * bool(unsupported) + unsupported))

    def _lines(self, kind: str) -> list[str]:
        keys = sorted(self.given, key=self._positions.__getitem__)
        return [f"  {key}: {self.verdicts[key].detail}" for key in keys if self.verdicts[key].kind == kind]

    def _judge(self, key: str, verdict: Verdict) -> None:
        if self.get(key) is not None:
            self.verdicts[key] = verdict

    def _take_out_secrets(self, target: str) -> None:
        """Takes out the setting, or of a free-form mapping only the entries that held a secret."""
        value = self.settings[target]
        if target not in _MAPPINGS or not isinstance(value, dict):
            self._take_out(f"{target}: {SECRET}.")
            return
        secret = [name for name, item in value.items() if has_hidden((name, item))]
        self.settings[target] = {name: item for name, item in value.items() if name not in secret}
        for key, verdict in self.verdicts.items():
            if verdict.target == target:
                detail = f"{target} has all but {', '.join(map(str, secret))}: {SECRET}"
                self.verdicts[key] = Verdict(UNSUPPORTED, detail, target)

    def _take_out(self, problem: str) -> None:
        wrong = problem.partition(":")[0]
        target = next((key for key in self.settings if re.match(rf"{re.escape(key)}\b", wrong)), None)
        if target in (None, "model.path", "data.train"):
            raise JobError(f"{self.file}: this config makes no job. {problem}")
        del self.settings[target]
        for key, verdict in self.verdicts.items():
            if verdict.target == target:
                self.verdicts[key] = Verdict(UNSUPPORTED, problem.rstrip("."))


def _one_line(text: str) -> str:
    return re.sub("[\n\u2028\u2029\ufffe\uffff\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], printable(text))
