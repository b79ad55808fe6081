"""Translates the keys of a LLaMA-Factory config that decide which of the language model's parameters train."""

from raytrain_app.tools.importing import common, objectives
from raytrain_app.tools.importing.llama_factory.datasets import names_in
from raytrain_app.tools.importing.translation import NOT_NEEDED, Translation

LORA = {
    "lora_rank": "model.lora.rank",
    "lora_alpha": "model.lora.alpha",
    "lora_dropout": "model.lora.dropout",
    "use_dora": "model.lora.dora",
    "use_rslora": "model.lora.rslora",
    "adapter_name_or_path": "model.init_from",
}
_ENDS = ("embed_tokens", "lm_head")
_TOKEN_KEYS = ("add_tokens", "add_special_tokens")


def translate_tuning(translation: Translation) -> None:
    tokens = [token for key in _TOKEN_KEYS for token in names_in(translation.get(key, []))]
    for key in _TOKEN_KEYS:
        translation.carry(key, "model.add_tokens", tokens)
    if translation.is_on("resize_vocab"):
        translation.mark_different("resize_vocab", "the embeddings grow only for model.add_tokens")
    if translation.is_on("train_from_scratch"):
        translation.carry("train_from_scratch", "model.weights", "random")
    method = translation.get("finetuning_type")
    if method == "lora":
        _translate_lora(translation)
        _translate_quantization(translation)
        _translate_earlier_adapter(translation)
        return
    translation.carry("finetuning_type", "model.lora", None)
    if method != "full":
        translation.mark_unsupported("finetuning_type", "every weight trains; set model.freeze or model.lora")
    else:
        translation.mark_matching(NOT_NEEDED, {r"freeze_(trainable|extra)_\w+": "every weight trains there too"})
    translation.mark_matching(NOT_NEEDED, {r"lora_\w+ use_(dora|rslora)": "there is no LoRA adapter"})


def _translate_lora(translation: Translation) -> None:
    translation.assume({"lora_rank": 8, "lora_target": "all"})
    translation.assume({"lora_alpha": 2 * translation.number("lora_rank", 8)})
    translation.mark_carried("finetuning_type", "model.lora")
    translation.carry_all(LORA)
    translation.settings["model.lora.train_tokens"] = []  # LLaMA-Factory trains no single embedding
    if objectives.kind_of(translation) == "reward" and translation.number("lora_dropout"):
        translation.mark_different("lora_dropout", "a reward model trains without dropout")

    names = names_in(translation.get("lora_target"))
    linear = [name for name in names if name not in _ENDS]
    translation.carry("lora_target", "model.lora.targets", "all-linear" if linear in (["all"], []) else linear)
    if linear != names:
        translation.mark_unsupported(
            "lora_target", "the embeddings and the head get no adapter; model.lora.also_train trains them whole"
        )

    adds_tokens = bool(translation.settings.get("model.add_tokens"))
    if adds_tokens or translation.is_on("resize_vocab"):
        translation.assume({"additional_target": list(_ENDS)})
    whole = names_in(translation.get("additional_target"))
    translation.carry("additional_target", "model.lora.also_train", whole)
    if adds_tokens and not set(whole).issuperset(_ENDS):
        translation.mark_unsupported("additional_target", "the added tokens' embeddings train too")


def _translate_quantization(translation: Translation) -> None:
    is_bnb = translation.get("quantization_method", "bnb") in ("bnb", "bitsandbytes")
    if translation.number("quantization_bit") == 4 and is_bnb and translation.get("quantization_type", "nf4") == "nf4":
        common.quantize(translation, "quantization_bit", "double_quantization")
        for key in ("quantization_method", "quantization_type"):
            translation.mark_carried(key, "model.quantize")


def _translate_earlier_adapter(translation: Translation) -> None:
    key = "adapter_name_or_path"
    if not translation.get(key):
        return
    objectives.refer_to_the_bare_base(translation, key)
    if len(names_in(translation.get(key))) > 1:
        translation.mark_unsupported(key, "model.init_from takes one adapter; merge the earlier ones into the base")
    if translation.is_on("create_new_adapter"):
        translation.mark_unsupported(
            "create_new_adapter", "the job continues the earlier adapter; for a new one, merge that into the base"
        )
