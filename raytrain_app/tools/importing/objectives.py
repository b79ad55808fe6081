"""Translates the keys with which Axolotl and LLaMA-Factory choose and configure an objective."""

from collections.abc import Mapping

from raytrain_app.config.registry import OBJECTIVES
from raytrain_app.config.schema.objective import settings_class
from raytrain_app.errors import either
from raytrain_app.tools.importing.translation import NOT_NEEDED, Translation

# Each trainer's names for the keys of the job's `objective` section.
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
# The settings that a value of Axolotl's `rl` implies.
_IMPLIED: dict[str, dict[str, str | float]] = {"ipo": {"objective.loss": "ipo"}, "simpo": {"objective.sft_weight": 1.0}}
_TRL_SIMPO_BETA = 0.1  # the default of TRL, Axolotl and LLaMA-Factory
_STAGES = {"sft": "sft", "pt": "sft", "dpo": "dpo", "kto": "kto", "rm": "reward"}
_NO_ONLINE_RL = f"there is no online or reinforcement learning; the objectives are {either(OBJECTIVES)}"


def kind_of(translation: Translation) -> str:
    """Returns the objective that the translation has chosen so far."""
    return translation.settings.get("objective.kind", "sft")


def translate_axolotl(translation: Translation) -> None:
    """Chooses the objective from Axolotl's `rl` and `reward_model`, and carries its settings over."""
    method = str(translation.get("rl"))
    if translation.get("reward_model") is True:
        translation.carry("reward_model", "objective.kind", "reward")
        translation.mark_matching(NOT_NEEDED, {"num_labels": "a reward model has one"})
    elif method in ("dpo", "ipo", "simpo", "orpo", "kto"):
        translation.carry("rl", "objective.kind", "dpo" if method == "ipo" else method)
        translation.settings |= _IMPLIED.get(method, {})
    else:
        translation.mark_unsupported("rl", _NO_ONLINE_RL)
    losses = translation.get("dpo_loss_type")
    loss = losses[0] if isinstance(losses, list) and len(losses) == 1 else losses
    if kind_of(translation) == "dpo" and loss in _DPO_LOSSES:
        translation.carry("dpo_loss_type", "objective.loss", loss)
    if translation.get("kd_trainer"):
        translation.mark_unsupported("kd_trainer", "stored log-probabilities are not read; use the objective distill")
    _carry_settings(translation, AXOLOTL)


def translate_llama_factory(translation: Translation) -> None:
    """Chooses the objective from LLaMA-Factory's `stage` and `pref_loss`, and carries its settings over."""
    stage = str(translation.get("stage", "sft"))
    loss = translation.get("pref_loss")
    if stage not in _STAGES:
        translation.mark_unsupported("stage", _NO_ONLINE_RL)
    elif stage == "dpo" and loss in ("orpo", "simpo"):
        translation.carry("pref_loss", "objective.kind")
        translation.mark_carried("stage", "objective.kind")
    elif _STAGES[stage] == "sft":
        translation.carry("stage", "objective", "sft")
    else:
        translation.carry("stage", "objective.kind", _STAGES[stage])
    if kind_of(translation) == "dpo":
        translation.carry_choice(
            "pref_loss", "objective.loss", {name: name for name in _DPO_LOSSES}, "the sigmoid loss is used"
        )
    _carry_settings(translation, LLAMA_FACTORY)


def _carry_settings(translation: Translation, names: Mapping[str, tuple[str, ...]]) -> None:
    """Carries over the settings that the chosen objective takes, and marks the others as not needed."""
    kind = kind_of(translation)
    if kind == "simpo":
        translation.settings["objective.beta"] = _TRL_SIMPO_BETA
    for setting, keys in names.items():
        for key in keys:
            if setting in settings_class(kind).model_fields:
                translation.carry(key, f"objective.{setting}")
            else:
                translation.mark_not_needed(key, f"{kind} has no such setting")
    translation.mark_not_needed(
        "precompute_ref_log_probs", "the reference's log-probabilities are always computed beforehand"
    )
