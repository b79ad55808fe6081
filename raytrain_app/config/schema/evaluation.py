"""The keys of the job file's `eval` and `sampling` sections."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from raytrain_app.config.schema.fields import COUNT, INTERVAL, Amount, Auto, Count, Interval, Section, Text, field

MetricName = Literal["exact_match", "rouge", "bleu", "tool_calls"]
FunctionName = Annotated[str, Field(pattern=r"^\w+(\.\w+)*:\w+(\.\w+)*$")]
# The built-in scores, and what `eval.metrics` must list for each.
BUILT_IN_SCORES = {
    name: name.rstrip("12L") for name in ("loss", "exact_match", "bleu", "rouge1", "rouge2", "rougeL", "tool_calls")
}


class EvalSection(Section):
    every: Interval = field(None, INTERVAL)
    metrics: list[MetricName | FunctionName] = field(
        [], "a list out of [exact_match, rouge, bleu, tool_calls], or of your own functions as module:function"
    )
    max_new_tokens: Count = field(128, COUNT)
    batch_size: Auto | Count = field("auto", f"auto or {COUNT}")
    best: Literal["auto", "loss", "exact_match", "bleu", "rouge1", "rouge2", "rougeL", "tool_calls"] | Text = field(
        "auto", "the name of a metric, such as loss or exact_match"
    )
    direction: Literal["auto", "min", "max"] = field("auto", "auto, min if lower is better, or max if higher is")
    patience: Count | None = field(None, "a number of evaluations, or null")

    @model_validator(mode="after")
    def _can_stop_early(self) -> "EvalSection":
        if self.patience and not self.every:
            raise ValueError("eval.patience: stopping early needs evaluations on the way; set eval.every.")
        return self


class SamplingSection(Section):
    temperature: Amount = field(0.0, "0 for greedy decoding, or a number such as 0.7")
    top_p: Annotated[float, Field(gt=0, le=1)] = field(1.0, "a number above 0, up to 1")
    top_k: Count | None = field(None, f"{COUNT}, or null")

    @model_validator(mode="after")
    def _has_a_temperature(self) -> "SamplingSection":
        if not self.temperature and (self.top_k or self.top_p < 1):
            raise ValueError("sampling.temperature: top_p and top_k have no effect at 0; set a number such as 1.")
        return self
