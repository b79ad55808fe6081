"""Translates the keys with which Axolotl and LLaMA-Factory choose and configure an objective."""

from raytrain_app.config.registry import OBJECTIVES
from raytrain_app.errors import either
from raytrain_app.tools.importing.translation import NOT_NEEDED, Translation

# For each objective, the other trainer's keys that it reads, and what they are in the job's `objective` section.
_AXOLOTL = {
    "dpo": {"rpo_alpha": "sft_weight"},
    "simpo": {"simpo_gamma": "margin", "cpo_alpha": "sft_weight"},
    "kto": {"kto_desirable_weight": "desirable_weight", "kto_undesirable_weight": "undesirable_weight"},
}
AXOLOTL_BETAS = ("trl.beta", "rl_beta", "dpo_beta", "orpo_alpha")  # the first that is set counts
_LLAMA_FACTORY = {
    "dpo": {
        "pref_beta": "beta",
        "dpo_label_smoothing": "label_smoothing",
        "pref_ftx": "sft_weight",
        "ref_model": "reference",
    },
    "simpo": {"pref_beta": "beta", "simpo_gamma": "margin", "pref_ftx": "sft_weight"},
    "orpo": {"pref_beta": "beta"},
    "kto": {
        "pref_beta": "beta",
        "kto_chosen_weight": "desirable_weight",
        "kto_rejected_weight": "undesirable_weight",
        "ref_model": "reference",
    },
}
_DPO_LOSSES = ("sigmoid", "ipo", "hinge")
_STAGES = {"sft": "sft", "pt": "sft", "dpo": "dpo", "kto": "kto", "rm": "reward"}
_NO_SUCH_OBJECTIVE = f"raytrain has no such objective; it has {either(OBJECTIVES)}"
_NO_SUCH_LOSS = f"raytrain has no such loss; DPO takes one of {either(_DPO_LOSSES)}"
_KTO_BASELINE = "the KL baseline is a mean over the whole step, and there over each micro-batch"


def kind_of(translation: Translation) -> str:
    """Returns the objective that the translation has chosen so far."""
    return translation.settings.get("objective.kind", "sft")


def translate_axolotl(translation: Translation) -> None:
    """Chooses the objective from Axolotl's `rl` and `reward_model`, and carries its settings over."""
    _choose_for_axolotl(translation)
    kind = kind_of(translation)
    if kind == "grpo":  # whose keys have a module of their own
        return
    if kind == "simpo":
        translation.assume({"cpo_alpha": 1.0})
    if kind in ("dpo", "simpo", "orpo", "kto"):
        translation.expand("trl")
        beta = next((key for key in AXOLOTL_BETAS if translation.is_given(key)), "rl_beta")
        translation.assume({beta: 0.1})
        translation.carry(beta, "objective.beta")
    for key, setting in _AXOLOTL.get(kind, {}).items():
        is_one = key.startswith("kto_") and translation.is_zero(key)  # Axolotl takes 0 for unset
        translation.carry(key, f"objective.{setting}", 1.0 if is_one else ...)
        if setting == "sft_weight" and translation.number(key):
            translation.mark_different(key, "objective.sft_weight weighs each pair alike, and TRL each token")
    if kind == "orpo":
        translation.mark_unsupported("rl", "ORPO's cross-entropy covers only the reply, and there the prompt too")
    elif kind == "kto":
        translation.mark_different("rl", _KTO_BASELINE)
    unused = r"trl\.beta (rl|dpo)_beta (orpo|rpo|cpo)_alpha simpo_gamma kto_\w+_weight dpo_(label_smoothing|loss_type)"
    translation.mark_matching(NOT_NEEDED, {unused: "it has no effect there, with this loss and these keys"})


def _choose_for_axolotl(translation: Translation) -> None:
    method = translation.get("rl")
    if translation.is_on("process_reward_model"):
        translation.refuse("process_reward_model", _NO_SUCH_OBJECTIVE)
    if translation.is_on("kd_trainer"):
        translation.refuse("kd_trainer", "stored log-probabilities are not read; write a job for the objective distill")
    for key in ("diffusion", "ebft"):
        if translation.get(key):
            translation.refuse(key, _NO_SUCH_OBJECTIVE)
    if method in ("dpo", "ipo", "simpo", "orpo", "kto", "grpo"):
        translation.carry("rl", "objective.kind", "dpo" if method == "ipo" else method)
    elif method:
        translation.refuse("rl", _NO_SUCH_OBJECTIVE)
    elif translation.is_on("reward_model"):
        translation.carry("reward_model", "objective.kind", "reward")
        if translation.number("num_labels") == 1:
            translation.mark_not_needed("num_labels", "a reward model has one")
    losses = translation.get("dpo_loss_type")
    loss = losses[0] if isinstance(losses, list) and len(losses) == 1 else losses
    if method == "ipo":
        translation.settings["objective.loss"] = "ipo"
    elif method == "dpo" and loss in _DPO_LOSSES:
        translation.carry("dpo_loss_type", "objective.loss", loss)
    elif method == "dpo" and loss:
        translation.refuse("dpo_loss_type", _NO_SUCH_LOSS)


def translate_llama_factory(translation: Translation) -> None:
    """Chooses the objective from LLaMA-Factory's `stage` and `pref_loss`, and carries its settings over."""
    _choose_for_llama_factory(translation)
    kind = kind_of(translation)
    if kind in _LLAMA_FACTORY:
        translation.assume({"pref_beta": 0.1})
    for key, setting in _LLAMA_FACTORY.get(kind, {}).items():
        translation.carry(key, f"objective.{setting}")
    if kind in ("orpo", "kto") and translation.number("pref_ftx"):
        translation.mark_unsupported("pref_ftx", f"it adds a cross-entropy term there, and {kind} here takes none")
    if kind == "kto":
        translation.mark_different("stage", _KTO_BASELINE)
    unused = r"pref_(beta|ftx|loss) dpo_label_smoothing simpo_gamma kto_\w+_weight ref_model"
    translation.mark_matching(NOT_NEEDED, {unused: "it has no effect there, with this loss and these keys"})


def _choose_for_llama_factory(translation: Translation) -> None:
    stage = str(translation.get("stage", "sft"))
    loss = translation.get("pref_loss", "sigmoid")
    if stage not in _STAGES:
        translation.refuse("stage", _NO_SUCH_OBJECTIVE)
    if _STAGES[stage] == "sft":
        translation.carry("stage", "objective", "sft")
    elif stage != "dpo":
        translation.carry("stage", "objective.kind", _STAGES[stage])
    elif loss in ("orpo", "simpo"):
        translation.carry("pref_loss", "objective.kind")
        translation.mark_carried("stage", "objective.kind")
    elif loss in _DPO_LOSSES:
        translation.carry("stage", "objective.kind")
        translation.carry("pref_loss", "objective.loss")
    else:
        translation.refuse("pref_loss", _NO_SUCH_LOSS)


def refer_to_the_bare_base(translation: Translation, adapter_key: str) -> None:
    """Makes the base the reference of a job that continues an adapter. raytrain's default would include the adapter."""
    settings = translation.settings
    if kind_of(translation) not in ("dpo", "kto") or "model.init_from" not in settings:
        return
    if "objective.reference" in settings:
        return
    settings["objective.reference"] = settings.get("model.path")
    if "model.revision" in settings:
        settings["objective.revision"] = settings["model.revision"]
    translation.mark_carried(adapter_key, "model.init_from", "objective.reference is the bare base, as it is there")
    if "model.quantize" in settings:
        translation.mark_different(adapter_key, "the reference is the bare base in 16 bits, and there in 4")
