"""Translates a LLaMA-Factory config. What its keys mean is taken from LLaMA-Factory 0.9.5."""

from raytrain_app.tools.importing import common, objectives, schedules
from raytrain_app.tools.importing.llama_factory.datasets import names_in, translate_data
from raytrain_app.tools.importing.llama_factory.other_keys import mark_other_keys
from raytrain_app.tools.importing.llama_factory.tuning import translate_tuning
from raytrain_app.tools.importing.llama_factory.vision import translate_vision
from raytrain_app.tools.importing.translation import Translation

SAME_VALUE = {
    "model_name_or_path": "model.path",
    "model_revision": "model.revision",
    "cutoff_len": "data.max_length",
    "num_train_epochs": "train.epochs",
    "moe_aux_loss_coef": "train.balancing_loss",
    "expert_model_parallel_size": "parallel.experts",
}
# LLaMA-Factory's defaults, where raytrain has others.
_DEFAULTS = {
    "finetuning_type": "lora",
    "cutoff_len": 2048,
    "per_device_train_batch_size": 8,
    "num_train_epochs": 3,
    "learning_rate": 5e-5,
    "lr_scheduler_type": "linear",
    "save_strategy": "steps",
    "save_steps": 500,
}
_TRACKERS = ("tensorboard", "mlflow", "wandb")


def translate(translation: Translation) -> None:
    """Fills the translation's settings and outcomes from a LLaMA-Factory config."""
    translation.assume(_DEFAULTS)
    translation.carry_all(SAME_VALUE)
    common.translate_common(translation)
    objectives.translate_llama_factory(translation)
    _check_that_it_trains(translation)
    if translation.is_on("use_muon"):
        translation.carry("use_muon", "train.optimizer.kind", "muon")
    if translation.number("moe_aux_loss_coef"):
        translation.mark_different("moe_aux_loss_coef", "train.balancing_loss balances experts, but not by micro-batch")
    translate_tuning(translation)
    has_images = translate_data(translation)
    translate_vision(translation, has_images)
    _translate_batch(translation)
    _translate_precision(translation)
    _translate_schedule(translation)
    _translate_intervals(translation)
    _translate_upload(translation)
    _translate_trackers(translation)
    mark_other_keys(translation)
    common.mark_remaining_keys(translation)


def _check_that_it_trains(translation: Translation) -> None:
    if translation.is_on("do_eval") or translation.is_on("do_predict"):
        translation.assume({"do_train": False})
    if translation.is_off("do_train"):
        translation.mark_unsupported("do_train", "the config trains nothing; see raytrain evaluate and predict")
    translation.mark_not_needed("do_train", "a job trains")


def _translate_batch(translation: Translation) -> None:
    group = translation.count("tensor_model_parallel_size") * translation.count("pipeline_model_parallel_size")
    accumulated = translation.count("gradient_accumulation_steps")
    common.set_global_batch(translation, "per_device_train_batch_size", accumulated, group)
    if translation.get("stage") == "pt":
        translation.assume({"packing": True})
    if translation.get("stage", "sft") not in ("sft", "pt"):
        translation.mark_not_needed("packing", "it has no effect there, with this stage")
        return
    common.mark_packing(translation, "packing")
    common.mark_packing(translation, "neat_packing")
    if translation.is_on("packing") and not translation.is_on("neat_packing"):
        translation.mark_different("packing", "a row never attends to another, as it does there")


def _translate_precision(translation: Translation) -> None:
    if not any(translation.is_given(key) for key in ("bf16", "pure_bf16", "fp16")):
        translation.assume({"bf16": False})
    if translation.is_on("bf16") or translation.is_on("pure_bf16"):
        precision = "bf16"
    elif translation.is_on("fp16"):
        precision = "fp16"
    elif translation.get("finetuning_type") == "lora":  # the frozen base keeps the checkpoint's own type
        precision = "auto"
    else:
        precision = "fp32"
    for key in ("bf16", "pure_bf16", "fp16"):
        translation.carry(key, "train.precision", precision)
    if translation.is_on("pure_bf16"):
        translation.mark_different("pure_bf16", "it computes in bf16, but keeps the trained weights in fp32")


def _translate_schedule(translation: Translation) -> None:
    schedules.translate_schedule(translation, "lr_scheduler_type")
    has_steps = translation.is_given("warmup_steps") and not translation.is_zero("warmup_steps")
    key = "warmup_ratio" if translation.is_given("warmup_ratio") and not has_steps else "warmup_steps"
    translation.assume({key: 0})
    schedules.carry_warmup(translation, key, "lr_scheduler_type")
    if has_steps:
        translation.mark_different("warmup_ratio", "warmup_steps decides, as in transformers 4; in 5 the ratio does")


def _translate_intervals(translation: Translation) -> None:
    schedules.translate_interval(translation, "save", "checkpoint.every")
    if translation.get("eval_strategy") == "steps":
        translation.assume({"eval_steps": translation.get("logging_steps", 500)})
    schedules.translate_interval(translation, "eval", "eval.every")
    translation.carry("early_stopping_steps", "eval.patience")
    if translation.is_given("early_stopping_steps"):
        translation.assume({"load_best_model_at_end": False})
    if "eval.every" in translation.settings and common.has_eval_data(translation):
        checkpoint = "best" if translation.is_on("load_best_model_at_end") else "last"
        translation.carry("load_best_model_at_end", "export.checkpoint", checkpoint)
    translation.mark_not_needed("load_best_model_at_end", "it needs evaluations on the way")


def _translate_trackers(translation: Translation) -> None:
    requested = names_in(translation.get("report_to", []))
    trackers = [name for name in requested if name in _TRACKERS]
    if trackers:
        translation.carry("report_to", "report.trackers", trackers)
    if requested in ([], ["none"]):
        translation.mark_not_needed("report_to", "there are no trackers by default")
    elif trackers != requested:
        translation.mark_different("report_to", f"the trackers are {', '.join(_TRACKERS)}")


def _translate_upload(translation: Translation) -> None:
    """Translates the Hub settings.

    LLaMA-Factory's trainer uploads only with `push_to_hub`. Its export command uploads whenever a repository is named.
    """
    if translation.is_on("push_to_hub") and translation.get("hub_model_id"):
        common.upload(translation, "hub_model_id")
        translation.mark_different("export_hub_model_id", "a job uploads to one repository, which is hub_model_id")
    else:
        common.upload(translation, "export_hub_model_id")
        translation.mark_not_needed("hub_model_id", "push_to_hub is not on, so nothing is uploaded there")
    if translation.is_on("push_to_hub") and "export.hub" in translation.settings:
        translation.carry("hub_private_repo", "export.private")
    else:
        translation.mark_not_needed(
            "hub_private_repo", "it applies only with push_to_hub, and a repository is private by default"
        )
