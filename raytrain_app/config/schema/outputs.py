"""The keys of the job file's `checkpoint`, `export` and `report` sections."""

from typing import Annotated, Literal

from pydantic import Field

from raytrain_app.config.schema.fields import COUNT, FLAG, INTERVAL, Auto, Count, Interval, Section, Text, field
from raytrain_app.config.schema.train import Precision


class CheckpointSection(Section):
    minutes: Annotated[float, Field(gt=0)] | None = field(10.0, "a number above 0, or null")
    every: Interval = field(None, INTERVAL)
    keep: Count = field(2, COUNT)


class ExportSection(Section):
    checkpoint: Literal["auto", "last", "best"] = field("auto", "auto, last or best")
    dtype: Auto | Precision = field("auto", "auto, fp32, bf16 or fp16")
    merge: bool = field(True, FLAG)
    hub: Annotated[str, Field(pattern=r"^\w[\w.-]*/\w[\w.-]*$", max_length=192)] | None = field(
        None, "a repository on the Hugging Face Hub, as owner/name"
    )
    private: bool = field(True, FLAG)


class ReportSection(Section):
    trackers: list[Literal["tensorboard", "mlflow", "wandb"]] = field([], "a list out of [tensorboard, mlflow, wandb]")
    project: Text = field("raytrain", "the name of a project or experiment")
    entity: Text | None = field(None, "the name of a W&B team or user")
    tags: list[Annotated[str, Field(min_length=1, max_length=64)]] = field([], "a list of short texts, such as [lora]")
