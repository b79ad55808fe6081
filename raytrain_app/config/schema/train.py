"""The keys of the job file's `train` section."""

from typing import Annotated, Literal

from pydantic import Field

from raytrain_app.config.registry import OPTIMIZERS
from raytrain_app.config.schema.fields import COUNT, Amount, Auto, Count, Section, field, where
from raytrain_app.errors import either

Precision = Literal["fp32", "bf16", "fp16"]
Recompute = Literal["auto", "none", "all"] | Count
Phase = Annotated[Amount, where(lambda length: length < 1 or length == int(length))]
_PHASE = "a fraction of the run below 1, or a whole number of steps"
BETAS = (0.9, 0.999)
EPS = 1e-8
OptimizerKind = Annotated[str, where(lambda name: name in OPTIMIZERS)]


class OptimizerSection(Section):
    kind: OptimizerKind = field("adamw", either(OPTIMIZERS))
    betas: Annotated[list[Annotated[float, Field(ge=0, lt=1)]], Field(min_length=2, max_length=2)] = field(
        list(BETAS), "two numbers from 0 to below 1, such as [0.9, 0.95]"
    )
    eps: Annotated[float, Field(ge=1e-30)] = field(EPS, "a number of at least 1e-30, such as 1e-8")


class TrainSection(Section):
    batch_size: Count = field(16, COUNT)
    epochs: Count | Annotated[float, Field(gt=0)] = field(1, "a number above 0")
    steps: Count | None = field(None, f"{COUNT}, or null")
    optimizer: OptimizerKind | OptimizerSection = field(
        "adamw", f"{either(OPTIMIZERS)}, or a mapping such as {{kind: adamw, betas: [0.9, 0.95]}}"
    )
    learning_rate: Auto | Amount = field("auto", "auto or a number such as 2e-5")
    min_learning_rate: Amount = field(0.0, "a number from 0 up, such as 2e-6")
    schedule: Literal["cosine", "linear", "constant", "wsd"] = field("cosine", "cosine, linear, constant or wsd")
    warmup: Phase = field(0.03, _PHASE)
    decay: Phase = field(0.1, _PHASE)
    weight_decay: Amount = field(0.0, "a number from 0 up")
    clip_norm: Amount | None = field(1.0, "a number above 0, or null for no clipping")
    balancing_loss: Auto | Amount = field(
        0.0, "0 for none, auto for the model's own coefficient, or a number like 0.01"
    )
    precision: Auto | Precision = field("auto", "auto, fp32, bf16 or fp16")
    micro_tokens: Auto | Count = field("auto", f"auto or {COUNT}")
    recompute: Recompute = field("auto", "auto, none, all, or N for every Nth block")
    share_prefixes: Auto | bool = field("auto", "auto, true or false")
    compile: Auto | bool = field("auto", "auto, true or false")


def optimizer_settings(optimizer: str | OptimizerSection) -> OptimizerSection:
    return OptimizerSection(kind=optimizer) if isinstance(optimizer, str) else optimizer
