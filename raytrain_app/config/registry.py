"""The objectives and optimizers that a job can name.

The tables hold import paths and plain facts, so that a job file is checked and planned without importing torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

# One right reply; a better and a worse one; one that is good or bad; a text or an image with its class.
RowKind = Literal["replies", "pairs", "verdicts", "classes"]


@dataclass(frozen=True)
class ObjectiveKind:
    path: str
    title: str
    rows: RowKind = "replies"
    # The keys that it takes under `objective`, with their defaults. `reference` and `teacher` each add a frozen model.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    metrics: tuple[str, ...] = ()  # what each step and evaluation reports beside the loss
    eval_only_metrics: tuple[str, ...] = ()
    learning_rate: float | None = None  # the default for full tuning, if it is not that of supervised tuning
    head: Literal["tokens", "score", "classes"] = "tokens"
    needs_only_cross_entropy: bool = False
    reads_image_chats: bool = False
    extra_passes: int = 0  # forward passes without gradients that each step makes, over as many tokens as its own

    @property
    def eval_metrics(self) -> tuple[str, ...]:
        return (*self.metrics, *self.eval_only_metrics)

    @property
    def uses_dropout(self) -> bool:
        """Tells whether training has dropout on. Its noise would swamp the small difference between two replies."""
        return self.rows in ("replies", "classes")

    @property
    def model_name(self) -> str:
        return {"tokens": "a language model", "score": "a reward model", "classes": "a classifier"}[self.head]

    @property
    def row_name(self) -> str:
        return "pair" if self.rows == "pairs" else "example"

    @property
    def uses_reference(self) -> bool:
        return "reference" in self.defaults


_REWARDS = ("rewards/chosen", "rewards/rejected", "logps/chosen", "logps/rejected")
_PAIRWISE = ("rewards/accuracies", "rewards/margins", *_REWARDS)
# For every other built-in metric, higher is better.
LOWER_IS_BETTER = ("loss", "perplexity", "nll_loss", "kl", "rewards/rejected", "logps/rejected")

OBJECTIVES = {
    "sft": ObjectiveKind(
        "raytrain_app.objectives.sft.objective:Supervised",
        "Supervised fine-tuning",
        eval_only_metrics=("perplexity",),
        needs_only_cross_entropy=True,
        reads_image_chats=True,
    ),
    "dpo": ObjectiveKind(
        "raytrain_app.objectives.preference.dpo:Dpo",
        "DPO",
        rows="pairs",
        defaults={"beta": 0.1, "loss": "sigmoid", "label_smoothing": 0.0, "sft_weight": 0.0, "reference": None},
        metrics=_PAIRWISE,
        learning_rate=1e-6,
    ),
    "simpo": ObjectiveKind(
        "raytrain_app.objectives.preference.simpo:Simpo",
        "SimPO",
        rows="pairs",
        defaults={"beta": 2.0, "margin": 0.5, "label_smoothing": 0.0, "sft_weight": 0.0},
        metrics=_PAIRWISE,
        learning_rate=1e-6,
    ),
    "orpo": ObjectiveKind(
        "raytrain_app.objectives.preference.orpo:Orpo",
        "ORPO",
        rows="pairs",
        defaults={"beta": 0.1},
        metrics=(*_PAIRWISE, "nll_loss", "log_odds_ratio", "log_odds_chosen"),
        learning_rate=1e-6,
    ),
    "kto": ObjectiveKind(
        "raytrain_app.objectives.preference.kto:Kto",
        "KTO",
        rows="verdicts",
        defaults={"beta": 0.1, "desirable_weight": 1.0, "undesirable_weight": 1.0, "reference": None},
        metrics=("rewards/margins", *_REWARDS, "kl"),
        learning_rate=1e-6,
        extra_passes=1,
    ),
    "reward": ObjectiveKind(
        "raytrain_app.objectives.reward.objective:Reward",
        "Reward modelling",
        rows="pairs",
        metrics=("accuracy", "margin", "mean_reward"),
        learning_rate=1e-4,
        head="score",
    ),
    "distill": ObjectiveKind(
        "raytrain_app.objectives.distill.objective:Distill",
        "Distillation",
        defaults={"teacher": None, "temperature": 1.0, "sft_weight": 0.0},
        metrics=("kl", "nll_loss"),
    ),
    "classify": ObjectiveKind(
        "raytrain_app.objectives.classify.objective:Classify",
        "Classification",
        rows="classes",
        defaults={"labels": None},
        metrics=("accuracy", "macro_f1"),
        learning_rate=5e-5,
        head="classes",
        needs_only_cross_entropy=True,
    ),
}

OPTIMIZERS = {
    "adamw": "raytrain_app.training.optim.adamw:AdamW",
    "adamw8bit": "raytrain_app.training.optim.adamw8bit:AdamW8bit",
    "muon": "raytrain_app.training.optim.muon:Muon",
}


def objectives_for(*rows: RowKind) -> list[str]:
    return [name for name, kind in OBJECTIVES.items() if kind.rows in rows]
