"""Builds a job from another trainer's config, and records what became of each of the config's keys."""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from raytrain_app.config import yaml_text
from raytrain_app.config.loading import load_job
from raytrain_app.config.schema.job import Job
from raytrain_app.errors import JobError, printable
from raytrain_app.tools.importing.hiding import has_hidden

CARRIED = "carried over"
NOT_NEEDED = "not needed here"
DIFFERENT = "different"  # the same objective, rows and trained parameters, reached in another way
UNSUPPORTED = "unsupported"  # the objective, the data or the trained parameters differ, or may
SECRET = "it looks like a secret, so it is left out; set secrets in the environment"

_FREE_FORM_SETTINGS = ("model.config", "data.chat_template_args")
_REQUIRED_SETTINGS = ("model.path", "data.train")
_WHAT_IS_LEARNED = ("objective", "model.", "data.", "train.balancing_loss")
_BY_WEIGHT = (NOT_NEEDED, CARRIED, DIFFERENT, UNSUPPORTED)  # a key with several outcomes is listed under the last
_UNKNOWN = "raytrain does not know this setting, so it can't tell whether the job trains the same"
_NOT_FAITHFUL = (
    "This job does NOT reproduce the config: its objective, data or trained parameters differ, or may. "
    "Settle each unsupported key before you train."
)


@dataclass(frozen=True)
class KeyOutcome:
    """Says what became of one key of the config."""

    kind: str  # CARRIED, NOT_NEEDED, DIFFERENT or UNSUPPORTED
    detail: str
    target: str | None = None  # the job key that it became


class Translation:
    """Holds the config, the job settings made from it so far, and the outcome of each config key.

    In the methods, `key` is a key of the config and `target` is a dotted key of the job.
    """

    def __init__(self, trainer: str, file: Path, config: Mapping[Any, Any], workers: int | None) -> None:
        self.trainer = trainer
        self.file = file
        self.workers = workers
        self.config = {str(key): value for key, value in config.items()}
        self.settings: dict[str, Any] = {}  # by the job's dotted keys
        self.outcomes: dict[str, KeyOutcome] = {}
        self.notes: list[str] = []
        # Each key's place in the file, so that the comments list the keys in the config's order.
        self._positions: dict[str, tuple[int, ...]] = {key: (index,) for index, key in enumerate(self.config)}
        self._assumed: set[str] = set()  # the keys that hold the other trainer's default
        self._setters: dict[str, str] = {}  # the key that each target was last carried from
        self._job: Job | None = None

    @property
    def is_faithful(self) -> bool:
        """Whether the job has the config's objective, data and trained parameters."""
        return all(outcome.kind != UNSUPPORTED for outcome in self.outcomes.values())

    def assume(self, defaults: Mapping[str, object]) -> None:
        """Fills in the other trainer's defaults for the keys that the config leaves out."""
        for key, value in defaults.items():
            if self.get(key) is None:
                self.config[key] = value
                self._positions.setdefault(key, (len(self._positions),))
                self._assumed.add(key)

    def is_given(self, key: str) -> bool:
        """Returns whether the config itself sets the key."""
        return self.get(key) is not None and key not in self._assumed

    def get(self, key: str, default: object = None) -> Any:
        """Returns the key's YAML value, or `default` if the key is missing or null."""
        value = self.config.get(key)
        return default if value is None else value

    def is_on(self, key: str) -> bool:
        """Returns whether the config turns this switch on."""
        return str(self.get(key)).lower() in ("true", "yes", "on", "1")

    def is_off(self, key: str) -> bool:
        """Returns whether the config sets this switch, to anything but on."""
        return self.get(key) is not None and not self.is_on(key)

    def number(self, key: str, default: float = 0) -> float:
        """Returns the key's value if it is a number above zero, or else `default`."""
        value = self.get(key)
        if isinstance(value, str):  # a number in quotes
            with suppress(ValueError):
                value = int(value) if value.isdecimal() else float(value)
        if isinstance(value, bool) or not isinstance(value, int | float):
            return default
        return value if 0 < value < 1e15 else default

    def count(self, key: str, default: int = 1) -> int:
        """Returns the key's value if it is a whole number above zero. Any other value is reported, and left out."""
        value = self.number(key)
        if value and value == int(value):
            return int(value)
        self.mark_different(key, f"it is not a whole number above 0, so {default} is used")
        return default

    def is_zero(self, key: str) -> bool:
        """Returns whether the key is set to the number zero."""
        return str(self.get(key)) in ("0", "0.0")

    def expand(self, key: str, keep: bool = False) -> list[str]:
        """Replaces a key that holds a mapping or a list by a key for each item, and returns those keys.

        With `keep`, the key itself stays too, and needs an outcome of its own.
        """
        value = self.get(key)
        if not value or not isinstance(value, dict | list):
            return []
        if isinstance(value, dict):
            items = [(f"{key}.{name}", item) for name, item in value.items()]
        else:
            items = [(f"{key}[{index}]", item) for index, item in enumerate(value)]
        if not keep:
            del self.config[key]
        for index, (name, item) in enumerate(items):
            self.config[name] = item
            self._positions[name] = (*self._positions[key], index)
        return [name for name, _ in items]

    def carry(self, key: str, target: str, value: object = ..., note: str = "") -> None:
        """Sets `target` if the config sets `key`. The value is the config's own, unless `value` is passed."""
        if self.get(key) is None:
            return
        value = self.config[key] if value is ... else value
        earlier = self._setters.get(target, key)
        if earlier != key and self.settings.get(target) != value:
            self.outcomes[earlier] = KeyOutcome(DIFFERENT, f"{key} sets {target} instead")
        self._setters[target] = key
        self.settings[target] = value
        self.mark_carried(key, target, note)

    def carry_all(self, targets: Mapping[str, str]) -> None:
        """Carries each key over to its target, with the value unchanged."""
        for key, target in targets.items():
            self.carry(key, target)

    def carry_choice(self, key: str, target: str, choices: Mapping[Any, str], otherwise: str) -> None:
        """Carries a key over with its value mapped through `choices`.

        Any other value is listed, and `otherwise` says what the job does instead.
        """
        value = self.get(key)
        if isinstance(value, str | bool | int) and value in choices:
            self.carry(key, target, choices[value])
        else:
            self._record(key, KeyOutcome(_kind_without(target), otherwise))

    def mark_carried(self, key: str, target: str, note: str = "") -> None:
        detail = f"{target}; {note}" if note else target
        self._record(key, KeyOutcome(CARRIED, detail, target))

    def mark_not_needed(self, key: str, why: str) -> None:
        self._record(key, KeyOutcome(NOT_NEEDED, why))

    def mark_different(self, key: str, how: str) -> None:
        self._record(key, KeyOutcome(DIFFERENT, how))

    def mark_unsupported(self, key: str, why: str) -> None:
        self._record(key, KeyOutcome(UNSUPPORTED, why))

    def refuse(self, key: str, why: str) -> NoReturn:
        """Raises `JobError`, for a config that no job comes close to."""
        raise JobError(f"{self.file}: this config makes no job. {key}: {why}.")

    def matching(self, patterns: str) -> list[str]:
        """Returns the keys without an outcome that match any of these regular expressions, separated by spaces."""
        pattern = re.compile("|".join(patterns.split()))
        return [key for key in self.config if key not in self.outcomes and pattern.fullmatch(key)]

    def mark_matching(self, kind: str, reasons: Mapping[str, str]) -> None:
        """Marks the keys that match a pattern and have no outcome yet. `reasons` is keyed as for `matching`."""
        for patterns, why in reasons.items():
            for key in self.matching(patterns):
                self._record(key, KeyOutcome(kind, why))

    def mark_off(self, patterns: str) -> None:
        """Marks the matching keys that are false, zero or empty. The patterns name only keys that default to off."""
        for key in self.matching(patterns):
            if self.get(key) in (False, "", [], {}) or str(self.get(key)).lower() == "false":
                self.mark_not_needed(key, "it is off, as it is by default")

    def finish(self) -> None:
        """Marks the remaining keys, and removes secrets and invalid settings until the job loads."""
        for key, value in self.config.items():
            # Even `false` may turn off something that the other trainer does by default.
            outcome = KeyOutcome(NOT_NEEDED, "it is unset") if value is None else KeyOutcome(UNSUPPORTED, _UNKNOWN)
            self.outcomes.setdefault(key, outcome)
        targets_with_secrets = [target for target, value in self.settings.items() if has_hidden(value)]
        for target in targets_with_secrets:
            self._remove_secrets(target)
        while self._job is None:
            try:
                self._job = load_job({}, self.settings)
            except JobError as error:
                problem = str(error).partition("\n")[0]
                # The invalid value is not quoted, since it may be a misplaced secret.
                self._remove_setting(re.sub(r": .* is not valid; ", ": the value is not valid; ", problem))

    def job_file(self) -> str:
        """Returns the job as YAML, followed by comments that give each key's outcome."""
        assert self._job
        job = self._job.model_dump(exclude_unset=True, exclude_none=True)
        lines = [f"Imported from a config for {self.trainer}.", *self.notes]
        for kind in (UNSUPPORTED, DIFFERENT, CARRIED, NOT_NEEDED):
            listed = self._lines(kind)
            if listed:
                lines += ["", f"{kind.capitalize()}:", *listed]
        comments = [f"# {_one_line(line)}".rstrip() for line in lines]
        warning = [] if self.is_faithful else [f"# {_NOT_FAITHFUL}"]
        return "\n".join([*warning, yaml_text.dump(job), *comments]) + "\n"

    def summary(self) -> str:
        """Returns the number of keys with each outcome, the notes, and all that differs."""
        counts = Counter(outcome.kind for outcome in self.outcomes.values())
        total = ", ".join(f"{counts[kind]} {kind}" for kind in (CARRIED, NOT_NEEDED, DIFFERENT, UNSUPPORTED))
        lines = [f"{len(self.outcomes)} keys: {total}. The job file's comments list each.", *self.notes]
        for kind in (DIFFERENT, UNSUPPORTED):
            if counts[kind]:
                lines += [f"{kind.capitalize()}:", *self._lines(kind)]
        if not self.is_faithful:
            lines.append(_NOT_FAITHFUL)
        return "\n".join(_one_line(line) for line in lines)

    def _lines(self, kind: str) -> list[str]:
        """Returns a line for each key with this kind of outcome, in the config's order."""
        lines = []
        for key in sorted(self.config, key=lambda key: self._positions[key]):
            name = f"{key} (by default)" if key in self._assumed else key
            if self.outcomes[key].kind == kind:
                lines.append(f"  {name}: {self.outcomes[key].detail}")
        return lines

    def _record(self, key: str, outcome: KeyOutcome) -> None:
        """Records the key's outcome, if the config sets the key. No later outcome hides an earlier difference."""
        if self.get(key) is None:
            return
        earlier = self.outcomes.get(key, outcome)
        lighter, heavier = sorted((earlier, outcome), key=lambda each: _BY_WEIGHT.index(each.kind))
        detail = heavier.detail
        if lighter.kind in (DIFFERENT, UNSUPPORTED) and outcome.detail not in earlier.detail:
            detail = f"{earlier.detail}; {outcome.detail}"
        elif lighter.kind in (DIFFERENT, UNSUPPORTED):
            detail = earlier.detail
        self.outcomes[key] = KeyOutcome(heavier.kind, detail, outcome.target or earlier.target)

    def _remove_secrets(self, target: str) -> None:
        """Removes a setting that held a secret. A free-form mapping loses only the entries that held one."""
        value = self.settings[target]
        if target not in _FREE_FORM_SETTINGS or not isinstance(value, dict):
            self._remove_setting(f"{target}: {SECRET}.")
            return
        secret = [name for name, item in value.items() if has_hidden((name, item))]
        self.settings[target] = {name: item for name, item in value.items() if name not in secret}
        for key, outcome in self.outcomes.items():
            if outcome.target == target:
                detail = f"{target} has all but {', '.join(map(str, secret))}: {SECRET}"
                self.outcomes[key] = KeyOutcome(UNSUPPORTED, detail, target)

    def _remove_setting(self, problem: str) -> None:
        """Removes the setting that `problem` starts with, and marks the keys behind it."""
        invalid_key = problem.partition(":")[0]
        target = next((key for key in self.settings if re.match(rf"{re.escape(key)}\b", invalid_key)), None)
        if target is None or target in _REQUIRED_SETTINGS:
            raise JobError(f"{self.file}: this config makes no job. {problem}")
        del self.settings[target]
        if all(outcome.target != target for outcome in self.outcomes.values()):  # no one key stands for it
            self.assume({target: True})
            self.mark_carried(target, target)
        for key, outcome in self.outcomes.items():
            if outcome.target == target:
                self.outcomes[key] = KeyOutcome(_kind_without(target), problem.rstrip("."))


def _kind_without(target: str) -> str:
    """Returns the outcome of a key whose target the job has to do without."""
    return UNSUPPORTED if target.startswith(_WHAT_IS_LEARNED) else DIFFERENT


def _one_line(text: str) -> str:
    """Escapes the characters that would end a YAML comment, or that YAML does not allow."""
    return re.sub("[\n\u2028\u2029\ufffe\uffff\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], printable(text))
