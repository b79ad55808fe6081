"""Scores sampled replies, with the user's functions, built-in checks and reward models.

`loading.load_rewards` checks a job's list on the driver, and `scoring.Scorer.score` then scores groups anywhere.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from raytrain_app.errors import UsersCodeError

Message = dict[str, Any]
Call = dict[str, Any]  # a function's `name` and `arguments`
Values = list[float | None]  # one for each reply of a group; None where the reward does not apply


class RewardError(UsersCodeError):
    """A reward can't be loaded, or it failed on a row."""

    what = "the reward"


@dataclass(frozen=True)
class Task:
    """What a row asks of the model, and what the row says is right."""

    place: str  # "train.jsonl, line 3"
    columns: dict[str, Any]
    prompt: str | list[Message]  # a text after the job's template, or a chat's messages
    system: str | None = None  # of a text; a chat's is among its messages
    tools: list[dict[str, Any]] | None = None
    template_arguments: Any = None  # the row's own, for the chat template
    form: str = ""  # the name of the row's form
    references: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)  # those of the row's own reply

    @property
    def messages(self) -> list[Message]:
        if not isinstance(self.prompt, str):
            return self.prompt
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, {"role": "user", "content": self.prompt}]


@dataclass(frozen=True)
class Dialogue:
    """What happened in an episode with tools or an environment."""

    prompt: list[Message]  # with the text that `reset` added
    messages: list[Message]  # all that followed it
    tools: list[dict[str, Any]] | None
    calls: int = 0
    failures: int = 0  # the calls that were malformed, named no tool, raised or took too long
    broken_by: str | None = None  # why the episode could not go on, such as a crash of its environment
    reward: float | None = None  # the environment's own
    environment: bytes | None = None  # the pickled environment as it ended, if a reward function may want it

    @property
    def turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages)

    @property
    def through_last_reply(self) -> list[Message]:
        last = max(index for index, message in enumerate(self.messages) if message["role"] == "assistant")
        return self.messages[: last + 1]


@dataclass(frozen=True)
class SampledReply:
    """A reply, in each form that a reward may want. `ReplyParser.sampled_reply` makes one from tokens."""

    ids: list[int]  # with the stop token
    finish: Literal["stop", "length"]
    text: str  # all the ids, decoded without special tokens
    message: Message  # as TRL gives it for a chat
    answer: str  # without the reasoning
    as_completion: str  # the text that training takes for this reply, after a prompt that is a text
    as_turn: Message  # the message that training takes for this reply, in a chat
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    dialogue: Dialogue | None = None  # then `ids` and `calls` are those of all turns, and the texts those of the last

    def after(self, prompt: str) -> str:
        """Returns the completion of this prompt. A space that ends the prompt was part of the reply's first token."""
        return self.as_completion.removeprefix(" ") if prompt.endswith(" ") else self.as_completion


@dataclass(frozen=True)
class Group:
    """All the replies that were sampled for one row."""

    task: Task
    replies: list[SampledReply]
    max_new_tokens: int
    step: int = 0  # the steps trained so far
    steps: int = 0  # of the whole run
    steps_per_epoch: int = 1
    max_turns: int = 1


@dataclass(frozen=True)
class Returned:
    """What a reward gave for a group. A user's function may log columns and numbers besides."""

    values: Values
    extras: dict[str, list[Any]] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)


GroupFunction = Callable[[Group], Returned | Awaitable[Returned]]


@dataclass(frozen=True)
class Reward:
    """One checked item of a job's list. It can be pickled, and `load` is called in the process that scores."""

    name: str  # unique in the list, and fit for a column or a metric
    title: str  # names it in an error, with its key
    weight: float
    load: Callable[[], GroupFunction]
    timeout: float | None = None  # seconds for a group, in a process of its own; None runs it in the caller's
    is_async: bool = False
    timeout_scores_zero: bool = False  # each reply is then scored alone, and one that takes too long is wrong
    fingerprint: str | None = None  # of a reward model's weights


@dataclass(frozen=True)
class Scores:
    """A group's rewards."""

    values: dict[str, Values]  # by the reward's name, before its weight
    totals: Values  # the weighted sums; None for a reply to which no reward applies
    extras: dict[str, list[Any]]
    metrics: dict[str, float]
