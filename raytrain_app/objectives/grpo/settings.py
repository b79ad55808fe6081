"""The settings of GRPO."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from raytrain_app.config.schema.fields import field
from raytrain_app.config.schema.objective import Weight
from raytrain_app.config.schema.online import OnlineSettings

_TITLES = {"dapo": "DAPO", "grpo": "GRPO", "dr_grpo": "Dr. GRPO", "gspo": "GSPO", "cispo": "CISPO"}


class GrpoSettings(OnlineSettings):
    implementation = "raytrain_app.objectives.grpo.objective:Grpo"
    title = "GRPO"
    default_learning_rate = 1e-6

    loss: Literal["dapo", "grpo", "dr_grpo", "gspo", "cispo"] = field("dapo", "dapo, grpo, dr_grpo, gspo or cispo")
    scale_rewards: Literal["group", "batch", "none"] = field("group", "group, batch or none")
    beta: Weight = field(0.0, "a number from 0 up, such as 0.04")
    clip: Annotated[list[Weight], Field(min_length=2, max_length=2)] = field(
        [0.2, 0.2], "how far the ratio may fall below 1 and rise above it, such as [0.2, 0.28]"
    )

    @model_validator(mode="after")
    def _ratio_stays_positive(self) -> "GrpoSettings":
        if self.clip[0] > 1:
            raise ValueError("objective.clip: the first number is how far the ratio may fall below 1; use 0 to 1.")
        return self

    @property
    def keeps_starting_weights(self) -> bool:
        return self.beta > 0

    def describe(self) -> str:
        parts = [f"{_TITLES[self.loss]} loss", f"groups of {self.group_size}"]
        if self.beta:
            parts.append(f"beta {self.beta:g}")
        if self.updates > 1:
            parts.append(f"{self.updates} updates a step")
        if self.has_episodes:
            parts.append(f"episodes of up to {self.max_turns} turns")
        return f"{self.title} ({', '.join(parts)})"
