"""The keys of the job file's `model` section."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, model_validator

from raytrain_app.config.schema.fields import COUNT, FLAG, Auto, Count, Names, Section, Text, field


class LoraSection(Section):
    rank: Count = field(16, COUNT)
    alpha: Annotated[float, Field(gt=0)] = field(32.0, "a number above 0")
    dropout: Annotated[float, Field(ge=0, lt=1)] = field(0.0, "a number from 0 to below 1")
    targets: Literal["all-linear"] | Names = field("all-linear", "all-linear or a list like [q_proj, v_proj]")
    experts: bool = field(False, FLAG)
    dora: bool = field(False, FLAG)
    rslora: bool = field(False, FLAG)
    also_train: list[Text] = field([], "a list of modules, such as [embed_tokens, lm_head]")
    train_tokens: Auto | list[Text] = field("auto", 'auto, or a list such as ["<|im_end|>"]')

    @model_validator(mode="after")
    def _peft_can_load_it(self) -> "LoraSection":
        if self.experts and self.dora:
            raise ValueError(
                "model.lora.dora: peft has no DoRA for fused experts; turn this or model.lora.experts off."
            )
        return self


class ModelSection(Section):
    path: Text = field(..., "a hub name, a folder or a URI")
    revision: Text | None = field(None, "a branch, tag or commit of the hub model, in quotes")
    config: dict[str, JsonValue] = field({}, "a mapping such as {attention_dropout: 0.1}")
    weights: Literal["pretrained", "random"] = field("pretrained", "pretrained or random")
    processor: dict[str, JsonValue] = field({}, "a mapping such as {size: {shortest_edge: 128}}")
    vision: Literal["auto", "none", "frozen", "train"] = field("auto", "auto, none, frozen or train")
    batch_norm: Literal["auto", "frozen", "batch"] = field("auto", "auto, frozen or batch")
    lora: LoraSection | None = field(None, "a mapping such as {rank: 16, alpha: 32}, or null")
    quantize: Literal["nf4"] | None = field(None, "nf4 or null")
    freeze: list[Text] = field([], 'a list of names or patterns, such as [embed_tokens, "layers.[0-7]"]')
    add_tokens: list[Text] = field([], 'a list such as ["<tool>", "</tool>"]')
    init_from: Text | None = field(None, "the folder or URI of an earlier run")
    trust_remote_code: bool = field(False, FLAG)

    @model_validator(mode="after")
    def _is_one_method(self) -> "ModelSection":
        if self.quantize and not self.lora:
            raise ValueError(
                "model.quantize: 4-bit weights can't be trained, so an adapter has to be; "
                "add model.lora: {}, or use null."
            )
        if self.freeze and self.lora:
            raise ValueError(
                "model.freeze: LoRA freezes the base already; "
                "choose what trains with model.lora.targets and model.lora.also_train."
            )
        if self.weights == "random" and (self.lora or self.init_from):
            key = "lora" if self.lora else "init_from"
            raise ValueError(f"model.weights: model.{key} builds on trained weights; remove it, or use pretrained.")
        if self.batch_norm == "batch" and self.lora:
            raise ValueError("model.batch_norm: an adapter holds no running statistics; use frozen, or no model.lora.")
        return self


def describe_method(model: ModelSection) -> str:
    """Describes which weights train, for the report and the model card."""
    lora = model.lora
    if model.weights == "random":
        return "Training from random weights"
    if lora is None:
        return f"Fine-tuning with {', '.join(model.freeze)} frozen" if model.freeze else "Full fine-tuning"
    name = "DoRA" if lora.dora else "LoRA"
    if model.quantize:
        name = f"Q{name}"
    if lora.rslora:
        name = f"Rank-stabilised {name}"
    text = f"{name} of rank {lora.rank} and alpha {lora.alpha:g}"
    if model.quantize:
        text += f" on a 4-bit {model.quantize.upper()} base"
    if lora.experts:
        text += ", experts included"
    if lora.also_train:
        text += f", with {', '.join(lora.also_train)} trained whole"
    return text
