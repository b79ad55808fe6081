"""Turns a job's list of rewards into `Reward`s, and finds every mistake that can be found without a reply."""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from raytrain_app.config.schema.rewards import RewardEntry, reward_entries
from raytrain_app.errors import either
from raytrain_app.rewards import GroupFunction, Reward, RewardError, Task
from raytrain_app.rewards.built_in import BUILT_IN, NEED_REFERENCES, BuiltInFunction
from raytrain_app.rewards.functions import GIVEN, HIDDEN_COLUMNS, Signature, UsersFunction
from raytrain_app.rewards.processes import Failed, FunctionProcess
from raytrain_app.rewards.scoring import reward_error
from raytrain_app.rewards.text_metrics import require_libraries
from raytrain_app.rewards.users_modules import ModuleSources

# Checks a reward model's run. Returns the function that loads the model, and the fingerprint of its weights.
OpenModel = Callable[[str], tuple[Callable[[], GroupFunction], str]]
_SECONDS_FOR_A_NUMBER = 20  # math-verify's own limits can't interrupt arithmetic such as a tower of powers


@dataclass
class TaskSummary:
    """What the rows have for the rewards to read."""

    columns: dict[str, None] = field(default_factory=dict)  # of any row, in order
    has_references: bool = False
    has_calls: bool = False
    environment: ModuleSources | None = None  # the modules that define the episodes' environment, if they have one

    @classmethod
    def of(cls, tasks: Iterable[Task]) -> "TaskSummary":
        summary = cls()
        for task in tasks:
            summary.columns |= dict.fromkeys(task.columns)
            summary.has_references |= bool(task.references)
            summary.has_calls |= bool(task.calls)
        return summary

    def with_all_columns(self, task: Task) -> Task:
        """Gives a row None in the columns that only other rows have, as a `datasets.Dataset` would."""
        return replace(task, columns=self.columns | task.columns)


def load_rewards(
    key: str, given: Sequence[str | RewardEntry], rows: TaskSummary, open_model: OpenModel
) -> tuple[Reward, ...]:
    """Returns the rewards that `key` lists. Raises `JobError` for any that can't score such rows."""
    rewards = []
    uses: Counter[str] = Counter()
    for entry in reward_entries(given):
        if entry.model:
            name = re.sub(r"\W", "_", PurePath(entry.model).name) or "model"
            load, fingerprint = open_model(entry.model)
            reward = Reward(name, f"{key}: the reward model {entry.model}", entry.weight, load, fingerprint=fingerprint)
        elif entry.is_users:
            reward = _users(key, entry, rows)
        else:
            reward = _built_in(key, entry, rows)
        uses[reward.name] += 1
        if uses[reward.name] > 1:
            reward = replace(reward, name=f"{reward.name}_{uses[reward.name]}")
        rewards.append(reward)
    return tuple(rewards)


def _users(key: str, entry: RewardEntry, rows: TaskSummary) -> Reward:
    assert entry.function
    function = UsersFunction(entry.function, str(Path.cwd()), entry.arguments, entry.messages)
    name = re.split("[:.]", entry.function)[-1]
    reward = Reward(name, f"{key}: {entry.function}", entry.weight, function.load, entry.timeout)
    try:
        with closing(FunctionProcess(function.load_for_inspection)) as process:
            ((_, signature),) = process.map([None], entry.timeout)
    except Failed as failure:
        raise reward_error(reward, failure, None) from None
    _check_signature(reward.title, signature, entry, rows)
    sources = (rows.environment or {}) | signature.sources
    return replace(reward, load=replace(function, sources=sources).load, is_async=signature.is_async)


def _check_signature(title: str, signature: Signature, entry: RewardEntry, rows: TaskSummary) -> None:
    columns = [name for name in rows.columns if name not in HIDDEN_COLUMNS]
    if rows.environment is not None:
        columns.append("environments")
    missing = [name for name in signature.required if name not in (*GIVEN, *columns, *entry.arguments)]
    if missing:
        offered = either(["prompts", "completions", "completion_ids", *columns[:20]])
        raise RewardError(
            f"{title} needs the argument {missing[0]}, and the rows have no such column for it; "
            f"name that parameter {offered}, or give it a value in the reward's arguments."
        )
    if signature.accepted is None:
        return
    unknown = [name for name in entry.arguments if name not in signature.accepted]
    if unknown:
        raise RewardError(f"{title} has no parameter {unknown[0]}; take it out of the reward's arguments.")
    if {"completions", "completion_ids"}.isdisjoint(signature.accepted):
        raise RewardError(f"{title} would never see a reply; give it a parameter named completions.")


def _built_in(key: str, entry: RewardEntry, rows: TaskSummary) -> Reward:
    name = entry.function
    assert name
    title = f"{key}: {name}"
    require_libraries([name], key)
    _check_arguments(title, BUILT_IN[name], entry)
    if name in NEED_REFERENCES and not rows.has_references:
        raise RewardError(
            f"{title} compares a reply with the row's right answer, and no row has one among its columns "
            f"({', '.join(list(rows.columns)[:20])}); name the column in data.references."
        )
    if name == "tool_calls" and not rows.has_calls:
        raise RewardError(f"{title} needs chats whose last reply calls a tool; add some, or use another reward.")
    reward = Reward(name, title, entry.weight, BuiltInFunction(name, entry.arguments).load)
    if name == "number":
        return replace(reward, timeout=min(entry.timeout, _SECONDS_FOR_A_NUMBER), timeout_scores_zero=True)
    if "pattern" in entry.arguments:  # a regular expression can take exponential time
        return replace(reward, timeout=entry.timeout)
    return reward


def _check_arguments(title: str, function: Callable[..., object], entry: RewardEntry) -> None:
    parameters = inspect.signature(function).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    for name, value in entry.arguments.items():
        if name not in defaults:
            fix = f"use {either(defaults)}" if defaults else "it takes none"
            raise RewardError(f"{title} has no argument {name}; {fix}.")
        if type(value) is not type(defaults[name]):
            wanted = "a text, in quotes" if isinstance(defaults[name], str) else "a whole number"
            raise RewardError(f"{title} can't take {value!r:.40} as {name}; give {wanted}.")
    try:
        re.compile(entry.arguments.get("pattern", ""))
    except re.error as error:
        raise RewardError(f"{title} has a pattern that is not a regular expression ({error}); mend it.") from None
