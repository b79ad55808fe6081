"""Runs one episode's tools and environment, as TRL's `GRPOTrainer` does. All of this runs in the episode's process."""

import asyncio
import inspect
import math
import os
import pickle
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from raytrain_app.errors import first_line
from raytrain_app.rewards.processes import Failed
from raytrain_app.rewards.users_modules import ModuleSources, imported_object, make_importable, users_sources

_NOT_TOOLS = ("reset", "get_reward", "respond", "close")
_LARGEST_ATTRIBUTE = 1 << 20  # bytes; a larger one is not copied for the reward functions


@dataclass(frozen=True)
class Interface:
    """What importing the tools, and making one environment, shows."""

    schemas: list[dict[str, Any]]
    has_reward: bool
    responds: bool
    sources: ModuleSources


@dataclass(frozen=True)
class Outcome:
    text: str | None
    has_failed: bool = False
    environment: bytes | None = None  # as it is afterwards


@dataclass(frozen=True)
class AgentCode:
    """Names the user's code, and can be sent to any node."""

    tools: tuple[str, ...]
    environment: str | None
    folder: str  # the working folder of the command
    max_output: int  # characters
    copies_environment: bool = False  # for reward functions
    sources: ModuleSources = field(default_factory=dict)

    def load(self) -> Callable[[], "Runner"]:
        """Imports the code. Returns a function that makes an episode's runner."""
        make_importable(self.folder, self.sources)
        tools = list(map(imported_object, self.tools))
        factory = imported_object(self.environment) if self.environment else None
        for name, found in zip((*self.tools, self.environment), (*tools, factory), strict=True):
            if name and not callable(found):
                raise Failed(f"found that {name} can't be called; name a function or a class")
        return lambda: Runner(self, tools, factory)

    def load_for_inspection(self) -> Callable[[None], Interface]:
        before = set(sys.modules)
        runner = self.load()()
        try:
            runner.make()
            sources = users_sources(set(sys.modules) - before)
            interface = Interface(runner.schemas(), runner.has("get_reward"), runner.has("respond"), sources)
        finally:
            with suppress(Exception):  # it may expect a reset to have come first
                runner.close()
        return lambda _: interface


class Runner:
    def __init__(self, code: AgentCode, tools: list[Callable[..., Any]], factory: Callable[[], Any] | None) -> None:
        self._code = code
        self._functions = tools
        self._factory = factory
        self._environment: Any = None
        self._tools: dict[str, Callable[..., Any]] = {}
        self._loop = asyncio.Runner(loop_factory=asyncio.new_event_loop)  # an async client stays with its first loop

    def make(self) -> None:
        methods = []
        if self._factory:
            self._environment = self._factory()
            if not self.has("reset"):
                raise Failed("found no reset; give the environment a method reset(self, **row)")
            members = inspect.getmembers(type(self._environment), inspect.isfunction)
            names = [name for name, _ in members if not name.startswith("_") and name not in _NOT_TOOLS]
            methods = [getattr(self._environment, name) for name in names]
        for tool in (*self._functions, *methods):
            name = getattr(tool, "__name__", type(tool).__name__)
            if name in self._tools:
                raise Failed(f"found two tools named {name}; rename one")
            self._tools[name] = tool

    def has(self, method: str) -> bool:
        return callable(getattr(self._environment, method, None))

    def schemas(self) -> list[dict[str, Any]]:
        """Describes the tools. Only a process that inspects may call this, since it hides torch."""
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # or the next import would take seconds more
        os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
        from transformers.utils import get_json_schema

        schemas = []
        for name, tool in self._tools.items():
            try:
                schemas.append(get_json_schema(tool))
            except Exception as error:  # it has several types for these
                raise Failed(
                    f"found that the tool {name} can't be described to the model ({first_line(error)}); give it type "
                    "hints and a docstring with Args, or begin its name with _ if it is no tool"
                ) from None
        return schemas

    def start(self, seed: int, row: dict[str, Any]) -> Outcome:
        """Seeds the process, makes the environment and resets it. The outcome has the text that `reset` returns."""
        _seed_libraries(seed)
        self.make()
        if self._environment is None:
            return Outcome(None)
        reset = self._environment.reset
        parameters = inspect.signature(reset).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        given = {name: value for name, value in row.items() if takes_any or name in parameters}
        if "seed" in parameters:
            given.setdefault("seed", seed)
        return Outcome(self._optional_text(self._result(reset, **given), "reset"), environment=self._copy())

    def call(self, name: str, arguments: dict[str, Any]) -> Outcome:
        try:
            if name not in self._tools:
                raise LookupError(f"Tool {name} not found.")
            text = _as_text(self._result(self._tools[name], **arguments))
        except Exception as error:
            return Outcome(self._limited(str({"error": str(error)})), True, self._copy())
        return Outcome(self._limited(text), False, self._copy())

    def respond(self, reply: str) -> Outcome:
        text = self._optional_text(self._result(self._environment.respond, reply), "respond")
        return Outcome(text and self._limited(text), environment=self._copy())

    def finish(self) -> tuple[float | None, bytes | None]:
        """Returns the environment's reward and its last state, and closes it."""
        reward = self._result(self._environment.get_reward) if self.has("get_reward") else None
        if reward is not None and (isinstance(reward, str) or not hasattr(reward, "__float__") or math.isinf(reward)):
            raise Failed(f"got {reward!r:.40} from get_reward; return a number, or None")
        state = self._copy()
        self.close()
        return None if reward is None or math.isnan(reward) else float(reward), state

    def close(self) -> None:
        closes = self.has("close")
        environment = self._environment
        self._environment = None
        if closes:
            self._result(environment.close)

    def _result(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        result = function(*arguments, **keywords)
        return self._loop.run(result) if inspect.iscoroutine(result) else result

    def _optional_text(self, value: Any, method: str) -> str | None:
        if value is not None and not isinstance(value, str | list):
            raise Failed(f"got {value!r:.40} from {method}; return a text, or None")
        return None if value is None else _as_text(value)

    def _limited(self, text: str) -> str:
        """Keeps both ends of a long text, since an error or a total is often last."""
        most = self._code.max_output
        if len(text) <= most:
            return text
        return (
            f"{text[: most - most // 2]}\n[{len(text) - most:,} characters left out]\n{text[len(text) - most // 2 :]}"
        )

    def _copy(self) -> bytes | None:
        """Pickles the environment without the attributes that can't be pickled, such as its connections."""
        if self._environment is None or not self._code.copies_environment:
            return None
        attributes = {}
        for name, value in getattr(self._environment, "__dict__", {}).items():
            with suppress(Exception):
                if len(pickle.dumps(value)) <= _LARGEST_ATTRIBUTE:
                    attributes[name] = value
        with suppress(Exception):  # a class that a function defines can't be named
            return pickle.dumps(_Copy(type(self._environment), attributes))
        return pickle.dumps(SimpleNamespace(**attributes))


@dataclass(frozen=True)
class _Copy:
    """Is unpickled as an instance of the class, whose `__init__` does not run."""

    kind: type
    attributes: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (self.kind,), self.attributes


def _as_text(value: Any) -> str:
    """Returns a result as the model reads it. A list of parts, as a message has them, may only hold texts."""
    are_parts = isinstance(value, list) and value and all(isinstance(part, dict) and "type" in part for part in value)
    if are_parts and any(part["type"] == "image" for part in value):
        raise Failed("got an image, and an episode holds only text; return a text")
    if are_parts and all(part["type"] == "text" for part in value):
        value = "".join(part["text"] for part in value)
    return str(value).encode(errors="replace").decode()  # a tokenizer refuses a lone surrogate


def _seed_libraries(seed: int) -> None:
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)
