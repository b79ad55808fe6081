"""The settings of supervised fine-tuning, which has no keys of its own."""

from raytrain_app.config.schema.objective import ObjectiveSettings


class SftSettings(ObjectiveSettings):
    implementation = "raytrain_app.objectives.sft.objective:Supervised"
    title = "Supervised fine-tuning"
    eval_only_metrics = ("perplexity",)
    lower_is_better = ("perplexity",)
    is_cross_entropy = True
