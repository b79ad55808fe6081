"""The settings of DPO, SimPO, ORPO and KTO."""

from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field, model_validator

from raytrain_app.config.schema.fields import Text, field
from raytrain_app.config.schema.objective import (
    MODEL_LOCATION,
    ObjectiveSettings,
    OtherModelSettings,
    Positive,
    RowKind,
    Weight,
)

if TYPE_CHECKING:
    from raytrain_app.config.schema.job import Job

Smoothing = Annotated[float, Field(ge=0, lt=0.5)]
_BETA = "a number above 0, such as 0.1"
_SMOOTHING = "a number from 0 to below 0.5"
_WEIGHT = "a number from 0 up"
_BY_SIDE = ("rewards/chosen", "rewards/rejected", "logps/chosen", "logps/rejected")


class PreferenceSettings(ObjectiveSettings):
    """The settings of an objective that compares whole replies. By default, its rows are pairs."""

    rows: ClassVar[RowKind] = "pairs"
    row_name = "pair"
    labelling_keys: ClassVar[tuple[str, ...]] = ("chosen", "rejected")
    unread_keys: ClassVar[tuple[str, ...]] = ("completion", "text")
    keys_to_use = "data.prompt with data.chosen and data.rejected"
    metrics: ClassVar[tuple[str, ...]] = ("rewards/accuracies", "rewards/margins", *_BY_SIDE)
    lower_is_better = ("rewards/rejected", "logps/rejected", "nll_loss", "kl")
    default_learning_rate = 1e-6
    uses_dropout = False  # its noise would swamp the small difference between two replies

    def check_job(self, job: "Job") -> None:
        super().check_job(job)
        if job.data.targets == "all":
            raise ValueError(
                f"data.targets: {self.kind} compares replies, and the prompt has no part in that; use replies."
            )


class DpoSettings(PreferenceSettings, OtherModelSettings):
    implementation = "raytrain_app.objectives.preference.dpo:Dpo"
    title = "DPO"
    uses_reference = True

    beta: Positive = field(0.1, _BETA)
    loss: Literal["sigmoid", "ipo", "hinge"] = field("sigmoid", "sigmoid, ipo or hinge")
    label_smoothing: Smoothing = field(0.0, _SMOOTHING)
    sft_weight: Weight = field(0.0, _WEIGHT)
    reference: Text | None = field(None, MODEL_LOCATION)

    @model_validator(mode="after")
    def _can_be_smoothed(self) -> "DpoSettings":
        if self.label_smoothing and self.loss != "sigmoid":
            raise ValueError(f"objective.label_smoothing: the {self.loss} loss has none; use 0, or the sigmoid loss.")
        return self


class SimpoSettings(PreferenceSettings):
    implementation = "raytrain_app.objectives.preference.simpo:Simpo"
    title = "SimPO"

    beta: Positive = field(2.0, _BETA)
    margin: Weight = field(0.5, _WEIGHT)
    label_smoothing: Smoothing = field(0.0, _SMOOTHING)
    sft_weight: Weight = field(0.0, _WEIGHT)


class OrpoSettings(PreferenceSettings):
    implementation = "raytrain_app.objectives.preference.orpo:Orpo"
    title = "ORPO"
    metrics = (*PreferenceSettings.metrics, "nll_loss", "log_odds_ratio", "log_odds_chosen")

    beta: Positive = field(0.1, _BETA)


class KtoSettings(PreferenceSettings, OtherModelSettings):
    implementation = "raytrain_app.objectives.preference.kto:Kto"
    title = "KTO"
    rows = "unpaired_preferences"
    row_name = "example"
    labelling_keys = ("label",)
    unread_keys = ("text",)
    keys_to_use = "data.prompt with data.completion"
    metrics = ("rewards/margins", *_BY_SIDE, "kl")
    uses_reference = True
    extra_passes = 1

    beta: Positive = field(0.1, _BETA)
    desirable_weight: Positive = field(1.0, "a number above 0")
    undesirable_weight: Positive = field(1.0, "a number above 0")
    reference: Text | None = field(None, MODEL_LOCATION)

    def check_job(self, job: "Job") -> None:
        super().check_job(job)
        if job.train.batch_size == 1:
            raise ValueError("train.batch_size: kto compares the rows of a step with each other; use 2 or more.")
