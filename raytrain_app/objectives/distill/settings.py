"""The settings of distillation."""

from typing import TYPE_CHECKING, Annotated

from pydantic import Field, model_validator

from raytrain_app.config.schema.fields import Text, field
from raytrain_app.config.schema.objective import MODEL_LOCATION, OtherModelSettings, Weight

if TYPE_CHECKING:
    from raytrain_app.config.schema.job import Job


class DistillSettings(OtherModelSettings):
    implementation = "raytrain_app.objectives.distill.objective:Distill"
    title = "Distillation"
    metrics = ("kl", "nll_loss")
    lower_is_better = metrics

    teacher: Text | None = field(None, MODEL_LOCATION)
    temperature: Annotated[float, Field(ge=0.01, le=100)] = field(1.0, "a number from 0.01 to 100")
    sft_weight: Weight = field(0.0, "a number from 0 up")

    @model_validator(mode="after")
    def _weight_is_a_share(self) -> "DistillSettings":
        if self.sft_weight > 1:
            raise ValueError("objective.sft_weight: with a teacher, it is a share of the loss; use 0 to 1.")
        return self

    def check_job(self, job: "Job") -> None:
        if not self.teacher:
            raise ValueError("objective.teacher: missing; name the model that distill learns from.")
        super().check_job(job)
