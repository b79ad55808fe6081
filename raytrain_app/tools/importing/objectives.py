"""The keys with which Axolotl and LLaMA-Factory choose preference tuning, reward modelling or distillation."""

from collections.abc import Mapping
from typing import Any

from raytrain_app.config.registry import OBJECTIVES
from raytrain_app.errors import either
from raytrain_app.tools.importing.translation import NOT_NEEDED, Translation

# By our key under `objective`, their names for it. A key is carried only if the objective takes it.
AXOLOTL = {
    "beta": ("rl_beta", "dpo_beta", "orpo_alpha"),
    "label_smoothing": ("dpo_label_smoothing",),
    "sft_weight": ("rpo_alpha", "cpo_alpha"),
    "margin": ("simpo_gamma",),
    "desirable_weight": ("kto_desirable_weight",),
    "undesirable_weight": ("kto_undesirable_weight",),
}
LLAMA_FACTORY = {
    "beta": ("pref_beta",),
    "label_smoothing": ("dpo_label_smoothing",),
    "sft_weight": ("pref_ftx",),
    "margin": ("simpo_gamma",),
    "desirable_weight": ("kto_chosen_weight",),
    "undesirable_weight": ("kto_rejected_weight",),
    "reference": ("ref_model",),
}
_DPO_LOSSES = ("sigmoid", "ipo", "hinge")
_IMPLIED: dict[str, dict[str, Any]] = {"ipo": {"objective.loss": "ipo"}, "simpo": {"objective.sft_weight": 1.0}}
_THEIR_SIMPO_BETA = 0.1  # the default of TRL, Axolotl and LLaMA-Factory
_STAGES = {"sft": "sft", "pt": "sft", "dpo": "dpo", "kto": "kto", "rm": "reward"}
_ONLINE = f"there is no online or reinforcement learning; the objectives are {either(OBJECTIVES)}"


def kind_of(t: Translation) -> str:
    return t.settings.get("objective.kind", "sft")


def translate_axolotl(t: Translation) -> None:
    method = str(t.get("rl"))
    if t.get("reward_model") is True:
        t.carry("reward_model", "objective.kind", "reward")
        t.judge_by_name(NOT_NEEDED, {"num_labels": "a reward model has one"})
    elif method in ("dpo", "ipo", "simpo", "orpo", "kto"):
        t.carry("rl", "objective.kind", "dpo" if method == "ipo" else method)
        t.settings |= _IMPLIED.get(method, {})
    else:
        t.unsupported("rl", _ONLINE)
    losses: Any = t.get("dpo_loss_type")
    loss = losses[0] if isinstance(losses, list) and len(losses) == 1 else losses
    if kind_of(t) == "dpo" and loss in _DPO_LOSSES:
        t.carry("dpo_loss_type", "objective.loss", loss)
    if t.get("kd_trainer"):
        t.unsupported("kd_trainer", "stored log-probabilities are not read; use the objective distill")
    _carry_settings(t, AXOLOTL)


def translate_llama_factory(t: Translation) -> None:
    stage, loss = str(t.get("stage", "sft")), t.get("pref_loss")
    if stage not in _STAGES:
        t.unsupported("stage", _ONLINE)
    elif stage == "dpo" and loss in ("orpo", "simpo"):
        t.carry("pref_loss", "objective.kind")
        t.used("stage", "objective.kind")
    elif _STAGES[stage] == "sft":
        t.carry("stage", "objective", "sft")
    else:
        t.carry("stage", "objective.kind", _STAGES[stage])
    if kind_of(t) == "dpo":
        t.choose("pref_loss", "objective.loss", {name: name for name in _DPO_LOSSES}, "the sigmoid loss is used")
    _carry_settings(t, LLAMA_FACTORY)


def _carry_settings(t: Translation, names: Mapping[str, tuple[str, ...]]) -> None:
    if kind_of(t) == "simpo":
        t.settings["objective.beta"] = _THEIR_SIMPO_BETA
    for ours, theirs in names.items():
        for key in theirs:
            if ours in OBJECTIVES[kind_of(t)].defaults:
                t.carry(key, f"objective.{ours}")
            else:
                t.not_needed(key, f"{kind_of(t)} has no such setting")
    t.not_needed("precompute_ref_log_probs", "the reference's log-probabilities are always computed beforehand")
