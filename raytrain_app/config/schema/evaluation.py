"""The keys of the job file's `eval` and `sampling` sections."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from raytrain_app.config.schema.fields import COUNT, INTERVAL, Amount, Auto, Count, Interval, Section, Text, field
from raytrain_app.config.schema.rewards import REWARDS, FunctionName, RewardList
from raytrain_app.config.schema.server import ServerUrl

MetricName = Literal["exact_match", "rouge", "bleu", "tool_calls", "reward"]
PassAtK = Annotated[str, Field(pattern=r"^pass@[1-9][0-9]{0,3}$")]
# The built-in scores, and what `eval.metrics` must list for each.
BUILT_IN_SCORES = {
    name: name.rstrip("12L") for name in ("loss", "exact_match", "bleu", "rouge1", "rouge2", "rougeL", "tool_calls")
}


class EvalSection(Section):
    every: Interval = field(None, INTERVAL)
    metrics: list[MetricName | PassAtK | FunctionName] = field(
        [],
        "a list out of [exact_match, rouge, bleu, tool_calls, reward, pass@K], "
        "or of your own functions as module:function",
    )
    max_new_tokens: Auto | Count = field("auto", f"auto or {COUNT}")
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

    @property
    def pass_at(self) -> dict[str, int]:
        """The k of each pass@k metric, by the metric's name."""
        return {name: int(name.removeprefix("pass@")) for name in self.metrics if name.startswith("pass@")}

    @property
    def reward_metrics(self) -> list[str]:
        """The metrics that `sampling.rewards` decides, if the job has any."""
        return [name for name in self.metrics if name == "reward" or name in self.pass_at]


class SamplingSection(Section):
    n: Count = field(1, COUNT)
    max_new_tokens: Auto | Count = field("auto", f"auto or {COUNT}")
    temperature: Auto | Amount = field("auto", "auto, 0 for greedy decoding, or a number such as 0.7")
    top_p: Annotated[float, Field(gt=0, le=1)] = field(1.0, "a number above 0, up to 1")
    top_k: Count | None = field(None, f"{COUNT}, or null")
    rewards: RewardList = field([], REWARDS)
    keep: Literal["all", "best", "pair"] = field("all", "all, best or pair")
    min_reward: float | None = field(None, "a number, or null")
    server: ServerUrl | None = field(None, "the URL of a vLLM server, such as http://vllm:8000, or null")
    server_folder: Text | None = field(None, "a folder that the workers and the server share, or null")

    @model_validator(mode="after")
    def _has_a_temperature(self) -> "SamplingSection":
        if self.temperature == 0 and (self.top_k or self.top_p < 1):
            raise ValueError("sampling.temperature: top_p and top_k have no effect at 0; set a number such as 1.")
        if self.temperature == 0 and self.n > 1:
            raise ValueError(f"sampling.temperature: at 0, all {self.n} replies are the same; set a number such as 1.")
        if self.top_k == 1 and self.n > 1:
            raise ValueError(f"sampling.top_k: at 1, all {self.n} replies are the same; raise it, or set null.")
        return self

    @model_validator(mode="after")
    def _can_choose(self) -> "SamplingSection":
        if self.keep == "all" and self.min_reward is not None:
            raise ValueError(
                "sampling.min_reward: keep: all keeps every reply; set keep to best or pair, or remove it."
            )
        if self.keep == "pair" and self.n < 2:
            raise ValueError("sampling.n: a pair needs two replies or more; set a number such as 8.")
        return self

    def resolved_temperature(self, must_vary: bool = False) -> float:
        """Resolves `auto`, which is greedy unless the replies have to differ or another key asks for sampling."""
        if self.temperature != "auto":
            return self.temperature
        samples = must_vary or self.n > 1 or self.top_k or self.top_p < 1
        return 1.0 if samples else 0.0
