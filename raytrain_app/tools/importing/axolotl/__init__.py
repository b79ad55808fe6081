"""Translates an Axolotl config. What its keys mean is taken from Axolotl 0.19.0 and the TRL 1.9.0 that it pins."""

import re

from raytrain_app.tools.importing import common, objectives, schedules
from raytrain_app.tools.importing.axolotl.datasets import translate_data
from raytrain_app.tools.importing.axolotl.grpo import translate_grpo
from raytrain_app.tools.importing.axolotl.other_keys import mark_other_keys
from raytrain_app.tools.importing.axolotl.tuning import translate_tuning
from raytrain_app.tools.importing.translation import Translation

SAME_VALUE = {
    "base_model": "model.path",
    "revision_of_model": "model.revision",
    "model_revision": "model.revision",
    "sequence_len": "data.max_length",
    "num_epochs": "train.epochs",
    "sequence_parallel_degree": "parallel.context",
    "context_parallel_size": "parallel.context",
    "expert_parallel_size": "parallel.experts",
    "mlflow_experiment_name": "report.project",
    "wandb_project": "report.project",
    "wandb_entity": "report.entity",
}
# Axolotl's defaults, where raytrain has others.
_DEFAULTS = {"sequence_len": 512, "micro_batch_size": 1, "save_total_limit": 4, "output_dir": "./model-out"}
_SPEED_PLUGINS = re.compile(r"axolotl\.integrations\.(liger|cut_cross_entropy|kernels|expert_parallel)\.\w+")
_MOST_WARMUP_STEPS = 100


def translate(translation: Translation) -> None:
    """Fills the translation's settings and outcomes from an Axolotl config."""
    translation.assume(_DEFAULTS)
    translation.carry_all(SAME_VALUE)
    common.translate_common(translation)
    objectives.translate_axolotl(translation)
    translate_tuning(translation)
    translate_data(translation)
    _translate_batch(translation)
    _translate_precision(translation)
    _translate_schedule(translation)
    _translate_interval(translation, "eval", "eval.every")
    _translate_interval(translation, "save", "checkpoint.every")
    if objectives.kind_of(translation) == "grpo":
        translate_grpo(translation)
    _translate_best(translation)
    _translate_upload(translation)
    _translate_trackers(translation)
    for key in translation.expand("plugins"):
        if _SPEED_PLUGINS.fullmatch(str(translation.get(key))):
            translation.mark_not_needed(key, common.SPEED)
        elif str(translation.get(key)).endswith(".SwanLabPlugin"):
            translation.mark_different(key, "nothing is sent to SwanLab")
    mark_other_keys(translation)
    common.mark_remaining_keys(translation)


def _translate_batch(translation: Translation) -> None:
    context = translation.count("context_parallel_size", translation.count("sequence_parallel_degree"))
    accumulated = translation.count("gradient_accumulation_steps")
    if translation.is_given("batch_size") and not translation.is_given("gradient_accumulation_steps"):
        accumulated = max(translation.count("batch_size") // translation.count("micro_batch_size"), 1)
        translation.mark_different(
            "batch_size", "it is taken as each GPU's rows in a step; Axolotl only derives its number of steps from it"
        )
    group = context * translation.count("tensor_parallel_size")
    common.set_global_batch(translation, "micro_batch_size", accumulated, group)
    common.mark_packing(translation, "sample_packing")


def _translate_precision(translation: Translation) -> None:
    is_auto = translation.get("bf16", "auto") == "auto"
    if translation.is_on("bf16") or translation.is_on("bfloat16"):
        precision = "bf16"
    elif translation.is_on("fp16") or (translation.is_on("float16") and not is_auto):
        precision = "fp16"
    elif is_auto or translation.get("bf16") == "full":
        precision = "auto"
    else:
        precision = "fp32"
    for key in ("bf16", "bfloat16", "fp16", "float16"):
        translation.carry(key, "train.precision", precision)


def _translate_schedule(translation: Translation) -> None:
    schedules.translate_schedule(translation, "lr_scheduler")
    if translation.get("lr_scheduler", "cosine") in ("cosine", "rex"):
        schedules.carry_minimum_ratio(translation, "cosine_min_lr_ratio")
    else:
        translation.mark_not_needed("cosine_min_lr_ratio", "it has no effect there, with this schedule")

    key = "warmup_steps" if translation.is_given("warmup_steps") else "warmup_ratio"
    translation.assume({key: 0.03})
    schedules.carry_warmup(translation, key, "lr_scheduler")
    if not translation.settings["train.warmup"]:
        return
    if key == "warmup_steps" and translation.number(key) == 1:
        translation.carry(key, "train.warmup", 2, "Axolotl makes 2 steps of 1")
    elif not translation.is_given(key):
        translation.mark_different(key, f"train.warmup is 3% of the run, and there at most {_MOST_WARMUP_STEPS} steps")
    elif key == "warmup_ratio" and translation.number(key) < 1:
        translation.mark_carried(key, "train.warmup", "it is rounded up to whole steps, and there down")


def _translate_interval(translation: Translation, kind: str, target: str) -> None:
    """Translates `<kind>s_per_epoch`, or else `<kind>_steps`, or else `<kind>_strategy`."""
    key = f"{kind}s_per_epoch"
    times = translation.number(key) * translation.number("num_epochs", 1)
    if times > 1:
        is_each_epoch = translation.number(key) == 1 and not translation.number("max_steps")
        translation.carry(key, target, "epoch" if is_each_epoch else 1 / times)
        for unused in (f"{kind}_steps", f"{kind}_strategy"):
            translation.mark_not_needed(unused, f"{key} decides")
        return
    translation.mark_not_needed(key, "it asks for no more than one in the run, and every run ends with one")
    if translation.number(f"{kind}_steps"):
        translation.carry(f"{kind}_steps", target)
        translation.mark_not_needed(f"{kind}_strategy", f"{kind}_steps decides")
        return
    if kind == "save":
        translation.assume({"save_strategy": "epoch"})
    schedules.translate_interval(translation, kind, target)


def _translate_best(translation: Translation) -> None:
    """Translates early stopping, which implies `load_best_model_at_end`. Only Axolotl's supervised trainer has them."""
    keys = [key for key in ("early_stopping_patience", "load_best_model_at_end") if translation.get(key)]
    if translation.get("rl") or "eval.every" not in translation.settings or not common.has_eval_data(translation):
        for key in keys:
            translation.mark_not_needed(key, "it needs supervised training with evaluations on the way")
        return
    if translation.get("early_stopping_patience"):
        translation.carry("early_stopping_patience", "eval.patience")
    elif translation.is_on("load_best_model_at_end"):
        translation.carry("load_best_model_at_end", "export.checkpoint", "best")
    else:
        return
    for key in keys:
        translation.mark_different(
            key, "the best checkpoint is exported; Axolotl does so only if it saves at steps that it evaluates"
        )


def _translate_upload(translation: Translation) -> None:
    common.upload(translation, "hub_model_id")
    if "export.hub" in translation.settings and translation.is_off("hub_private_repo"):
        translation.mark_different(
            "hub_private_repo", "Axolotl uploads privately all the same; to publish, set export.private"
        )
    elif "export.hub" in translation.settings:
        translation.mark_not_needed("hub_private_repo", "a repository is private by default")


def _translate_trackers(translation: Translation) -> None:
    trackers = []
    is_offline = translation.get("wandb_mode") in ("disabled", "offline", "dryrun")
    for name, project in (("wandb", "wandb_project"), ("mlflow", "mlflow_experiment_name"), ("tensorboard", "")):
        key = f"use_{name}"
        if name == "wandb" and is_offline:
            advice = "nothing is sent to W&B; to log offline, add the tracker and set WANDB_MODE=offline"
            translation.mark_different("wandb_mode", advice)
            translation.mark_different(key, advice)
        elif translation.is_off(key) and translation.get(project):
            translation.mark_different(key, f"the tracker stays off, though Axolotl turns it on for {project}")
        elif translation.is_on(key) or translation.get(project):
            trackers.append(name)
            translation.mark_carried(key, "report.trackers")
    if trackers:
        translation.settings["report.trackers"] = trackers
