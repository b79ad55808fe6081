"""Translates the keys of an Axolotl config that decide what the model is, and which of its parameters train."""

import re

from raytrain_app.tools.importing import common, objectives
from raytrain_app.tools.importing.translation import NOT_NEEDED, Translation

LORA = {
    "lora_r": "model.lora.rank",
    "lora_alpha": "model.lora.alpha",
    "lora_dropout": "model.lora.dropout",
    "peft_use_dora": "model.lora.dora",
    "peft_use_rslora": "model.lora.rslora",
    "lora_modules_to_save": "model.lora.also_train",
    "lora_model_dir": "model.init_from",
}
_ENDS = re.compile(r"(.*\.)?(\w*embed\w*|wte|wpe|lm_head)")  # the embeddings and the head, which get no adapter here
_LINEAR = re.compile(r"(.*\.)?(\w*(proj|dense|linear)\w*|\w*fc\d?|query_key_value|c_attn|w[123qkvo])")


def translate_tuning(translation: Translation) -> None:
    _translate_model(translation)
    _translate_tokens(translation)
    if translation.get("adapter") in ("lora", "qlora"):
        _translate_adapter(translation)
    elif translation.get("adapter"):
        translation.mark_unsupported("adapter", "the only adapter is LoRA, and this job trains every weight")
    else:
        translation.mark_matching(NOT_NEEDED, {r"lora_\w+ peft(_\w+)?": "there is no adapter"})
    _translate_vision(translation)


def _translate_model(translation: Translation) -> None:
    for key in ("overrides_of_model_config", "model_config"):
        overrides = translation.get(key)
        if not overrides or not isinstance(overrides, dict):
            continue
        others = dict(overrides)
        is_balanced = others.pop("output_router_logits", False)
        coefficient = others.pop("router_aux_loss_coef", "auto")
        if others:
            translation.carry(key, "model.config", others)
        if is_balanced:
            translation.carry(key, "train.balancing_loss", coefficient)
            translation.mark_different(key, "train.balancing_loss balances the experts, but not by micro-batch")
        elif coefficient != "auto":
            translation.mark_unsupported(key, "the experts are not balanced; set train.balancing_loss")
        translation.mark_not_needed(key, "there is no balancing loss by default")
    if translation.is_on("reinit_weights"):
        translation.carry("reinit_weights", "model.weights", "random")
    head = "SequenceClassification" if objectives.kind_of(translation) == "reward" else "CausalLM"
    for key in ("model_type", "type_of_model"):
        if str(translation.get(key)).endswith((head, "ConditionalGeneration", "ImageTextToText", "LMHeadModel")):
            translation.mark_not_needed(key, "it follows from the model's config and the objective")
    for key in ("tokenizer_config", "base_model_config"):
        if translation.get(key) == translation.get("base_model"):
            translation.mark_not_needed(key, "it is the base model's")


def _translate_tokens(translation: Translation) -> None:
    translation.expand("special_tokens")
    keys = ("tokens", "special_tokens.additional_special_tokens")
    lists = {key: translation.get(key) for key in keys if isinstance(translation.get(key), list)}
    saved = str(translation.get("lora_modules_to_save"))
    for key, tokens in lists.items():
        translation.carry(key, "model.add_tokens", [token for each in lists.values() for token in each])
        if tokens and translation.get("adapter") and "embed" not in saved:
            translation.mark_unsupported(key, "the added tokens' embeddings train, and there they stay frozen")
    translation.mark_not_needed("special_tokens.pad_token", "nothing is padded")
    for name in ("bos_token", "eos_token", "unk_token"):
        translation.mark_different(f"special_tokens.{name}", "the tokenizer's own is used, which may be another")


def _translate_adapter(translation: Translation) -> None:
    translation.carry("adapter", "model.lora", {})
    translation.settings["model.lora.train_tokens"] = []  # Axolotl trains no embedding unasked
    if translation.get("adapter") == "qlora":
        translation.expand("bnb_config_kwargs")
        translation.assume({"load_in_4bit": True})
        common.quantize(translation, "load_in_4bit", "bnb_config_kwargs.bnb_4bit_use_double_quant")
    elif translation.is_on("load_in_4bit"):
        translation.mark_not_needed("load_in_4bit", "Axolotl quantises to 4 bits only with adapter: qlora")
    translation.carry_all(LORA)
    objectives.refer_to_the_bare_base(translation, "lora_model_dir")
    if objectives.kind_of(translation) in ("dpo", "kto"):
        translation.mark_unsupported(
            "lora_model_dir", "the job continues this adapter, and Axolotl starts a new one for this objective"
        )
    _translate_targets(translation)
    _translate_experts(translation)


def _translate_targets(translation: Translation) -> None:
    key = "lora_target_modules"
    given = translation.get(key, [])
    names = [str(name) for name in given] if isinstance(given, list) else [str(given)]
    linear = [name for name in names if not _ENDS.fullmatch(name)]
    if linear != names:
        translation.mark_unsupported(
            key, "the embeddings and the head get no adapter; to train them whole, list them in model.lora.also_train"
        )
    if translation.is_on("lora_target_linear"):
        translation.carry("lora_target_linear", "model.lora.targets", "all-linear")
        if not all(map(_LINEAR.fullmatch, linear)):
            translation.mark_unsupported(key, "of these, only linear layers get an adapter")
        translation.mark_not_needed(key, "every linear layer is a target")
    elif isinstance(given, list) and linear:
        translation.carry(key, "model.lora.targets", linear)
    elif linear:
        translation.mark_unsupported(
            key, "it is a regular expression, and every linear layer is a target; list patterns in model.lora.targets"
        )
    elif translation.get("lora_target_parameters"):
        translation.mark_unsupported("lora_target_parameters", "every linear layer gets an adapter too")
    elif not names:
        translation.mark_different("adapter", "the config names no targets, so every linear layer is one")


def _translate_experts(translation: Translation) -> None:
    key = "lora_target_parameters"
    parameters = translation.get(key)
    if not parameters or not isinstance(parameters, list):
        return
    matrices = {re.sub(r"^([a-z_]+\.)?experts\.", "", str(name)) for name in parameters}
    if matrices == {"gate_up_proj", "down_proj"}:
        translation.carry(key, "model.lora.experts", True)
    else:
        translation.mark_unsupported(key, "they get no adapter; model.lora.experts adapts all of the experts' matrices")


def _translate_vision(translation: Translation) -> None:
    """Axolotl trains a vision tower like any other part of the model. A config for images names a processor."""
    if translation.is_on("freeze_mm_modules"):
        translation.mark_not_needed("freeze_mm_modules", "the vision tower and its projector are frozen by default")
    elif translation.get("processor_type") and not _is_for_the_language_model(translation):
        translation.carry("processor_type", "model.vision", "train", "Axolotl does not freeze the vision tower")


def _is_for_the_language_model(translation: Translation) -> bool:
    """Tells whether the config's own patterns keep the training inside the language model."""
    if translation.is_on("lora_target_linear"):
        return False
    given = translation.get("lora_target_modules" if translation.get("adapter") else "unfrozen_parameters")
    patterns = given if isinstance(given, list) else [given]
    return bool(given) and all(re.search("language_model|lm_head|embed_tokens", str(each)) for each in patterns)
