"""The keys that online objectives share: what scores a sampled reply, and what it may call."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import Field, model_validator

from raytrain_app.config.schema.data import DataSection
from raytrain_app.config.schema.evaluation import SamplingSection
from raytrain_app.config.schema.fields import COUNT, Count, field
from raytrain_app.config.schema.objective import ObjectiveSettings, RowKind
from raytrain_app.config.schema.rewards import REWARDS, FunctionName, RewardList, reward_entries

if TYPE_CHECKING:
    from raytrain_app.config.schema.job import Job

DEFAULT_NEW_TOKENS = 512  # TRL's
_EPISODE_KEYS = ("max_turns", "tool_timeout", "max_tool_output")
USERS_CODE_KEYS = ("rewards", "tools", "environment", *_EPISODE_KEYS)  # they name the user's code, or limit it


class OnlineSettings(ObjectiveSettings):
    """The settings of an objective that learns from replies which it samples in each step."""

    rows: ClassVar[RowKind] = "prompts"
    row_name = "prompt"
    batch_source = "sampled"
    main_metric = "reward"
    metrics: ClassVar[tuple[str, ...]] = ()
    uses_dropout = False  # the replies' probabilities must be those that they were drawn with
    sampling_keys = ("max_new_tokens", "temperature", "top_p", "top_k")

    rewards: RewardList = field([], REWARDS)
    group_size: Annotated[int, Field(ge=2, le=4096)] = field(8, "a whole number from 2 to 4096")
    updates: Annotated[int, Field(ge=1, le=1000)] = field(1, "a whole number from 1 to 1000")
    tools: list[FunctionName] = field([], "a list of your own functions, each as module:function")
    environment: FunctionName | None = field(None, "your own class as module:Class, or null")
    max_turns: Annotated[int, Field(ge=1, le=500)] = field(8, "a whole number from 1 to 500")
    tool_timeout: Annotated[float, Field(gt=0, le=86400)] = field(60.0, "a number of seconds, up to 86400")
    max_tool_output: Count = field(4000, f"a number of characters: {COUNT}")

    @model_validator(mode="after")
    def _uses_every_key(self) -> "OnlineSettings":
        for key in _EPISODE_KEYS:
            if not self.has_episodes and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"objective.{key}: without tools or an environment, a reply is one turn; remove it.")
        return self

    @staticmethod
    def reply_limit(sampling: SamplingSection) -> int:
        """Returns the most tokens in a reply, or in each turn of an episode. The rows have no replies to go by."""
        return DEFAULT_NEW_TOKENS if sampling.max_new_tokens == "auto" else sampling.max_new_tokens

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools or self.environment)

    @property
    def updates_per_step(self) -> int:
        return self.updates

    @property
    def keeps_starting_weights(self) -> bool:
        """Whether the loss needs the replies' log-probabilities under the model as the run began."""
        return False

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """Leaves out time limits and a reward model's location, so that a run continues when they change."""
        values = self.model_dump(exclude={"kind", "tool_timeout"})
        entries = reward_entries(self.rewards)
        values["rewards"] = [entry.model_dump(exclude={"model", "timeout"}, exclude_defaults=True) for entry in entries]
        return values

    def wanted_columns(self, data: DataSection) -> list[tuple[str, ...]]:
        return [("prompt",), ("question",), ("instruction",), ("query",)]

    def check_job(self, job: "Job") -> None:
        super().check_job(job)
        if job.data.targets != "replies":
            raise ValueError(f"data.targets: {self.kind} trains on the replies that it samples; leave this key out.")
        if self.environment and job.sampling.keep == "pair":
            raise ValueError("sampling.keep: an environment's episodes may differ in their prompts; use best.")
