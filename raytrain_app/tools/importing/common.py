"""Translates the keys that Axolotl and LLaMA-Factory share, and explains those that a job has no use for."""

import re
from pathlib import PurePosixPath

from raytrain_app.config.schema.train import BETAS
from raytrain_app.tools.importing.hiding import has_hidden
from raytrain_app.tools.importing.translation import (
    DIFFERENT,
    NOT_NEEDED,
    SECRET,
    UNSUPPORTED,
    KeyOutcome,
    Translation,
)

SAME_VALUE = {
    "trust_remote_code": "model.trust_remote_code",
    "seed": "seed",
    "learning_rate": "train.learning_rate",
    "weight_decay": "train.weight_decay",
    "max_grad_norm": "train.clip_norm",
    "adam_epsilon": "train.optimizer.eps",
    "torch_compile": "train.compile",
    "save_total_limit": "checkpoint.keep",
}
SPEED = "it only affects speed or memory"
LOGGING = "every step is logged, and report.html has charts"
LAYOUT = "the parallel section sets the layout, which does not change the result"
CACHED = "data is tokenised once, in parallel, and cached"
_OPTIMIZERS = {
    "adamw_torch": "adamw",
    "adamw_torch_fused": "adamw",
    "adamw_hf": "adamw",
    "adamw_apex_fused": "adamw",
    "paged_adamw_32bit": "adamw",
    "adamw_8bit": "adamw8bit",
    "adamw_bnb_8bit": "adamw8bit",
    "adamw_torch_8bit": "adamw8bit",
    "ao_adamw_8bit": "adamw8bit",
    "paged_adamw_8bit": "adamw8bit",
    "muon": "muon",
}

# Each table below holds regular expressions, separated by spaces. In both trainers, these keys are off by default.
_OFF_BY_DEFAULT = (
    r"fp16 fp8 fp8_enable_\w+ group_by_length streaming dataloader_drop_last neftune_noise_alpha loraplus_lr_ratio "
    r"resume_from_checkpoint load_best_model_at_end use_swanlab auto_find_batch_size activation_checkpointing"
)
_UNSUPPORTED = {
    r"resume_from_checkpoint": "that checkpoint is not read; export its model, and set model.init_from",
    r"neftune_noise_alpha": "no noise is added to the embeddings",
}
_DIFFERENT = {
    r"fp8\w*": "nothing is computed in 8 bits",
    r"group_by_length": "a step's rows are drawn at random, whatever their lengths",
    r"streaming": "the whole dataset is read and tokenised before training, and is shuffled as a whole",
    r"dataloader_drop_last": "the last, smaller batch of an epoch is trained on too",
    r"loraplus_\w+": "both matrices of an adapter have the same learning rate",
    r"optim_args(\..+)? lr_scheduler_kwargs\..+": "it is left out",
    r"auto_find_batch_size": "train.batch_size stays as it is, and only the micro-batches shrink to fit",
    r"(tensor|pipeline)(_model)?_parallel_size": "there is no such parallelism; FSDP shards the model instead",
    r"use_swanlab swanlab_\w+": "the trackers are tensorboard, mlflow and wandb",
    r"metric_for_best_model greater_is_better": "the lowest eval loss is best; for another metric, set eval.best",
}
_NOT_NEEDED = {
    r"gradient_checkpointing": "train.recompute is auto, which recomputes only as much as it has to",
    r"gradient_checkpointing_kwargs tf32 torch_compile_(mode|backend) torch_empty_cache_steps": SPEED,
    r"fsdp(_\w+)? fsdp_config\..+ ddp(_\w+)? low_cpu_mem_usage local_rank": LAYOUT,
    r"dataloader_(num_workers|pin_memory|prefetch_factor|persistent_workers) remove_unused_columns": CACHED,
    r"logging_\w+ include_\w*(tokens?|tkps)\w* debug": LOGGING,
    r"save_(only_model|safetensors) hub_strategy": "checkpoints and exports have one form",
    r"(per_device_)?eval_batch_size": "the eval loss does not depend on it",
    r"(hf_)?(hub_token|use_auth_token)": "set HF_TOKEN in the environment",
}


def translate_common(translation: Translation) -> None:
    """Translates the keys that both trainers take from `transformers`' training arguments."""
    translation.assume({"seed": 42})
    translation.carry_all(SAME_VALUE)
    if translation.number("max_steps"):
        translation.carry("max_steps", "train.steps")
    elif translation.get("max_steps") in (0, -1):
        translation.mark_not_needed("max_steps", "the epochs decide")
    _translate_optimizer(translation)
    _translate_output_dir(translation)
    _translate_memory(translation)


def _translate_memory(translation: Translation) -> None:
    deepspeed = translation.get("deepspeed")
    unread = "an optimizer or a schedule in DeepSpeed's config is not read"
    if isinstance(deepspeed, str) and "offload" in deepspeed:
        translation.carry("deepspeed", "parallel.offload", True, unread)
    else:
        translation.mark_not_needed("deepspeed", f"FSDP shards the model as ZeRO-3 does; {unread}")
    for key in ("activation_checkpointing", *translation.expand("fsdp_config")):
        if key.endswith("offload_params") and translation.is_on(key):
            translation.carry(key, "parallel.offload", True)
        elif key.endswith("activation_checkpointing") and translation.is_on(key):
            translation.carry(key, "train.recompute", "all")


def _translate_output_dir(translation: Translation) -> None:
    """Splits `output_dir` into the job's storage and the run's name."""
    folder = translation.get("output_dir")
    if has_hidden(folder):
        translation.mark_different("output_dir", SECRET)
    elif isinstance(folder, str):
        path = PurePosixPath(folder)
        parent = folder.rstrip("/").rpartition("/")[0]  # not path.parent, which would break a URI's //
        if not parent:
            parent = "/" if path.is_absolute() else "."
        translation.settings["storage"] = parent
        name = re.sub(r"^\W+|[^\w .+=@,()-]", "_", path.name) or "run"
        translation.carry("output_dir", "name", name, "with storage")


def _translate_optimizer(translation: Translation) -> None:
    betas = [translation.get("adam_beta1", BETAS[0]), translation.get("adam_beta2", BETAS[1])]
    for key in ("adam_beta1", "adam_beta2"):
        translation.carry(key, "train.optimizer.betas", betas)
    for key in ("optimizer", "optim"):
        translation.carry_choice(key, "train.optimizer.kind", _OPTIMIZERS, "the optimizer is AdamW with fp32 state")


def upload(translation: Translation, key: str) -> None:
    """Makes the job upload to the repository that `key` names, unless there is none or `push_to_hub` is off."""
    if translation.get(key) and not translation.is_off("push_to_hub"):
        translation.carry(key, "export.hub")
        translation.mark_carried("push_to_hub", "export.hub")
    elif translation.is_on("push_to_hub"):
        translation.mark_different("push_to_hub", "the config names no repository; set export.hub")
    else:
        for unused in ("push_to_hub", "hub_model_id", "export_hub_model_id", "hub_private_repo"):
            translation.mark_not_needed(unused, "the config does not push to the Hub, so nothing is uploaded")


def quantize(translation: Translation, key: str, double_key: str) -> None:
    """Turns on QLoRA, which `key` asks for. `double_key` says whether the scales are quantised too."""
    translation.carry(key, "model.quantize", "nf4")
    translation.assume({double_key: True})
    if translation.is_on(double_key):
        translation.mark_different(double_key, "NF4's scales stay in 16 bits, and are not quantised again")
    else:
        translation.mark_carried(double_key, "model.quantize")


def set_global_batch(translation: Translation, micro_key: str, accumulated: int, group: int) -> None:
    """Sets the global batch size. `group` is the number of GPUs that work on the same rows."""
    ray_workers = translation.count("ray_num_workers")
    workers = translation.workers or ray_workers
    micro = translation.count(micro_key)
    replicas = max(workers // group, 1)
    size = micro * accumulated * replicas
    translation.settings["train.batch_size"] = size
    for key in (micro_key, "gradient_accumulation_steps"):
        translation.mark_carried(key, "train.batch_size")
    translation.carry("ray_num_workers", "parallel.workers", workers)
    note = f"The global batch is {size}: {micro} per GPU x {accumulated} accumulated x {replicas}."
    if not translation.workers and not translation.get("ray_num_workers"):
        note += " If it ran on more GPUs, import it again with --workers."
    translation.notes.append(note)


def mark_packing(translation: Translation, key: str) -> None:
    """Explains a switch that makes the other trainer's batches count packed sequences."""
    if translation.is_on(key):
        translation.mark_different(
            key,
            "there a batch counts packed sequences, and here it counts rows; for as many tokens a step, multiply "
            "train.batch_size by the rows that fit in data.max_length, whose lengths raytrain data shows",
        )
    else:
        translation.mark_not_needed(key, "a batch counts rows in both, and packing does not change the result")


def has_eval_data(translation: Translation) -> bool:
    return bool(translation.settings.get("data.eval") or translation.settings.get("data.eval_fraction"))


def mark_remaining_keys(translation: Translation) -> None:
    """Drops the eval settings of a job without eval data, and marks the known keys that are left."""
    if not has_eval_data(translation):
        for key, outcome in list(translation.outcomes.items()):
            if outcome.target and outcome.target.startswith("eval."):
                translation.settings.pop(outcome.target, None)
                translation.outcomes[key] = KeyOutcome(NOT_NEEDED, "there is no eval data")
    for key in translation.matching(r"(tensor|pipeline)(_model)?_parallel_size"):
        if translation.number(key) == 1:
            translation.mark_not_needed(key, "1 turns it off")
    translation.mark_off(_OFF_BY_DEFAULT)
    translation.mark_matching(UNSUPPORTED, _UNSUPPORTED)
    translation.mark_matching(DIFFERENT, _DIFFERENT)
    translation.mark_matching(NOT_NEEDED, _NOT_NEEDED)
