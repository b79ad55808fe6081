"""The items of a job's list of rewards."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from raytrain_app.config.schema.fields import FLAG, Section, Text, field

FunctionName = Annotated[str, Field(pattern=r"^\w+(\.\w+)*:\w+(\.\w+)*$")]
BuiltInReward = Literal["exact_match", "number", "rouge", "bleu", "tool_calls", "format", "length"]
_FUNCTION = "exact_match, number, rouge, bleu, tool_calls, format, length, or your own function as module:function"
REWARDS = (
    f"a list of rewards, each {_FUNCTION}, or a mapping such as {{function: length, weight: 0.2}} or {{model: RUN}}"
)


class RewardEntry(Section):
    function: BuiltInReward | FunctionName | None = field(None, _FUNCTION)
    model: Text | None = field(None, "the folder of a finished run with objective: reward")
    weight: float = field(1.0, "a number")
    arguments: dict[str, Any] = field({}, "a mapping of keyword arguments for the function")
    messages: bool = field(False, FLAG)
    timeout: Annotated[float, Field(gt=0, le=86400)] = field(300.0, "a number of seconds, up to 86400")

    @model_validator(mode="after")
    def _is_one_thing(self) -> "RewardEntry":
        if bool(self.function) == bool(self.model):
            raise ValueError(
                "rewards: each needs either a function or a model; write {function: NAME} or {model: RUN}."
            )
        if self.model and self.arguments:
            raise ValueError("rewards: a reward model takes no arguments; remove them.")
        if self.messages and not self.is_users:
            raise ValueError("rewards: only a function of your own is given messages; remove that key.")
        return self

    @property
    def is_users(self) -> bool:
        return ":" in (self.function or "")


RewardList = list[BuiltInReward | FunctionName | RewardEntry]


def reward_entries(rewards: Sequence[str | RewardEntry]) -> list[RewardEntry]:
    """Returns each item as a mapping, whether the job gives one or only a name."""
    return [RewardEntry(function=each) if isinstance(each, str) else each for each in rewards]
