"""The user's reward functions, which are called as TRL's `GRPOTrainer` calls them."""

import inspect
import math
import pickle
import sys
from collections.abc import Awaitable, Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

from raytrain_app.rewards import Group, GroupFunction, Returned, Values
from raytrain_app.rewards.processes import Failed
from raytrain_app.rewards.users_modules import ModuleSources, imported_object, make_importable, users_sources

GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
HIDDEN_COLUMNS = ("prompt",)  # it is among the prompts
_SHAPE = "return a list with a number, or None, for each completion"


@dataclass(frozen=True)
class Signature:
    """What importing a function shows."""

    required: list[str]
    accepted: list[str] | None  # None if it takes any keyword
    is_async: bool
    sources: ModuleSources  # the modules of the user's that it imports


@dataclass(frozen=True)
class UsersFunction:
    name: str  # module:function
    folder: str  # the working folder of the command
    arguments: dict[str, Any] = field(default_factory=dict)
    wants_messages: bool = False
    sources: ModuleSources = field(default_factory=dict)  # for a node that lacks the folder

    def load(self) -> GroupFunction:
        function = self._imported()
        return partial(self._call, function, _parameters(function)[1])

    def load_for_inspection(self) -> Callable[[None], Signature]:
        before = set(sys.modules)
        function = self._imported()
        is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        signature = Signature(*_parameters(function), is_async, users_sources(set(sys.modules) - before))
        return lambda _: signature

    def _imported(self) -> Callable[..., Any]:
        make_importable(self.folder, self.sources)
        function = imported_object(self.name)
        if not callable(function) or inspect.isclass(function):
            raise Failed("turned out not to be a function; name one such as def correct(completions, **kwargs)")
        return function

    def _call(
        self, function: Callable[..., Any], accepted: list[str] | None, group: Group
    ) -> Returned | Awaitable[Returned]:
        count = len(group.replies)
        returned = Returned([])

        def log_extra(column: str, values: list[Any]) -> None:
            if len(values) != count:
                raise Failed(f"gave log_extra {len(values)} values as {column}; give one for each of {count} replies")
            returned.extras[column] = [each.tolist() if hasattr(each, "tolist") else each for each in values]

        def log_metric(name: str, value: float) -> None:
            returned.metrics[name] = float(value)

        def checked(values: Any) -> Returned:
            returned.values.extend(_checked_values(values, count))
            return returned

        async def checked_later(values: Awaitable[Any]) -> Returned:
            return checked(await values)

        keywords = self._keywords(group) | {"log_extra": log_extra, "log_metric": log_metric} | self.arguments
        values = function(**{name: value for name, value in keywords.items() if accepted is None or name in accepted})
        return checked_later(values) if inspect.isawaitable(values) else checked(values)

    def _keywords(self, group: Group) -> dict[str, Any]:
        task = group.task
        replies = group.replies
        is_chat = self.wants_messages or not isinstance(task.prompt, str)
        columns = {name: [value] * len(replies) for name, value in task.columns.items() if name not in HIDDEN_COLUMNS}
        keywords = columns | {
            "prompts": [deepcopy(task.messages) if is_chat else task.prompt for _ in replies],
            "completions": [[reply.message] if is_chat else reply.text for reply in replies],
            "completion_ids": [reply.ids for reply in replies],
            "trainer_state": SimpleNamespace(
                global_step=group.step,
                max_steps=group.steps,
                epoch=group.step / group.steps_per_epoch,
                num_train_epochs=math.ceil(group.steps / group.steps_per_epoch),
            ),
        }
        dialogues = [reply.dialogue for reply in replies if reply.dialogue]
        if dialogues:
            keywords["prompts"] = [dialogue.prompt for dialogue in dialogues]
            keywords["completions"] = [dialogue.messages for dialogue in dialogues]
        environments = [pickle.loads(dialogue.environment) for dialogue in dialogues if dialogue.environment]
        return keywords | {"environments": environments} if environments else keywords


def _parameters(function: Callable[..., Any]) -> tuple[list[str], list[str] | None]:
    """Returns the keywords that the function needs, and those that it takes, or None if it takes any."""
    parameters = inspect.signature(function).parameters.values()
    if any(each.kind is each.POSITIONAL_ONLY and each.default is each.empty for each in parameters):
        raise Failed("turned out to have a positional-only parameter; let it take keywords, such as completions")
    named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    required = [each.name for each in named if each.default is each.empty]
    return required, None if takes_any else [each.name for each in named]


def _checked_values(values: Any, count: int) -> Values:
    if hasattr(values, "tolist"):  # an array or a tensor
        values = values.tolist()
    if isinstance(values, str | bytes | Mapping | set) or not hasattr(values, "__iter__"):
        raise Failed(f"returned {values!r:.40}; {_SHAPE}")
    checked = list(map(_checked_value, values))
    if len(checked) != count:
        raise Failed(f"returned a list of {len(checked)} for a group of {count}; {_SHAPE}")
    return checked


def _checked_value(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, str) or not hasattr(value, "__float__") or math.isinf(value):
        raise Failed(f"returned {value!r:.40} for a reply; {_SHAPE}")
    return None if math.isnan(value) else float(value)  # NaN is how TRL holds None
