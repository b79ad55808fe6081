"""Translates the keys that Axolotl and LLaMA-Factory share, and explains those that a job has no use for."""

import re
from pathlib import PurePosixPath

from raytrain_app.config.schema.train import BETAS
from raytrain_app.tools.importing.hiding import has_hidden
from raytrain_app.tools.importing.translation import NOT_NEEDED, SECRET, UNSUPPORTED, Translation

SAME_VALUE = {
    "trust_remote_code": "model.trust_remote_code",
    "seed": "seed",
    "learning_rate": "train.learning_rate",
    "weight_decay": "train.weight_decay",
    "max_grad_norm": "train.clip_norm",
    "adam_epsilon": "train.optimizer.eps",
    "warmup_ratio": "train.warmup",
    "warmup_steps": "train.warmup",
    "torch_compile": "train.compile",
    "save_total_limit": "checkpoint.keep",
}
_SCHEDULES = {
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "linear": "linear",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "warmup_stable_decay": "wsd",
}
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
_NF4_REASON = "the format is NF4 with 16-bit scales, and train.precision sets the rest"

_NOT_NEEDED = {
    r"(eval_)?sample_packing\w* packing neat_packing pad_to_sequence_len group_by_length batch_flattening": (
        "examples are always packed, which does not change the result"
    ),
    r"\w*(flash|sdp|flex|xformers|sage)_att\w+ attn_implementation \w+_attn_impl fused_attn_kernel shift_attn": (
        "the attention kernel is chosen and checked at start-up"
    ),
    r"\w*liger\w* cut_cross_entropy chunked_cross_entropy lora_\w+_kernel use_(v1_)?kernels use_unsloth(_gc)? "
    r"use_(scatter|sonic)moe experts_implementation tiled_mlp tf32": "it only affects speed or memory",
    r"gradient_checkpointing_kwargs activation_offloading use_reentrant_gc": "it only affects speed or memory",
    r"fsdp(_version)? fsdp_config\..+ ddp(_\w+)? dp_\w+_size low_cpu_mem_usage experimental_skip_move_to_device": (
        "the parallel section sets the layout, which does not change the result"
    ),
    r"dataloader_\w+ dataset_(prepared_path|processes|num_proc) preprocessing_\w+ overwrite_cache tokenized_path "
    r"skip_prepare_dataset remove_unused_columns streaming": "data is tokenised once, in parallel, and cached",
    r"logging_\w+ plot_loss include_\w+ wandb_(watch|log_model)": "every step is logged, and report.html has charts",
    r"\w*resume_from_checkpoints? overwrite_output_dir": "the same command resumes a run, and --fresh starts it again",
    r"save_(only_model|safetensors|first_step) hub_strategy": "checkpoints and exports have one form",
    r"(per_device_)?eval_batch_size do_(train|eval)": "it follows from the job",
    r"(model|tokenizer|processor)_type strict use_ray resources_per_worker local_rank debug": "it follows from the job",
    r"(hf_)?(hub_token|use_auth_token)": "set HF_TOKEN in the environment",
    r"(image|video)_max_pixels": "it applies only to images and video",
}
_UNSUPPORTED = {
    r"load_in_[48]bit quantiz\w+ \w+_quantization\w* bnb_\w+ gptq qat fp8\w*": (
        "the only quantisation is model.quantize: nf4, with LoRA; check the job's memory with raytrain plan"
    ),
    r"trl pref_\w+ dpo_\w+ kto_\w+ kd_\w+ ref_model_\w+ reward_model\w* process_reward_model": (
        "no objective has this setting"
    ),
    r"unfrozen_parameters freeze_(trainable|extra)_\w+": "every weight trains; list the others in model.freeze",
    r"(tensor|pipeline|expert)(_model)?_parallel_size": "use parallel.shard, parallel.context and parallel.experts",
}


def translate_common(translation: Translation) -> None:
    """Translates the keys that both trainers take from `transformers`' training arguments."""
    translation.carry_all(SAME_VALUE)
    if translation.number("max_steps"):
        translation.carry("max_steps", "train.steps")
    else:
        translation.mark_not_needed("max_steps", "the epochs decide")
    _translate_optimizer(translation)
    _translate_schedule(translation)
    for key, precision in (("fp16", "fp16"), ("bf16", "bf16"), ("pure_bf16", "bf16"), ("bfloat16", "bf16")):
        if translation.get(key):
            translation.carry(key, "train.precision", "auto" if translation.get(key) == "auto" else precision)
    for key in ("gradient_checkpointing", "disable_gradient_checkpointing"):
        translation.mark_not_needed(key, "train.recompute is auto, which recomputes only as much as it has to")
    _translate_output_dir(translation)
    deepspeed = translation.get("deepspeed")
    if isinstance(deepspeed, str) and "offload" in deepspeed:
        translation.carry("deepspeed", "parallel.offload", True)
    else:
        translation.mark_not_needed("deepspeed", "FSDP shards the model as ZeRO-3 does")
    for kind, section in (("eval", "eval"), ("save", "checkpoint")):
        if translation.number(f"{kind}_steps") >= 1:
            translation.carry(f"{kind}_steps", f"{section}.every")
        if translation.get(f"{kind}_strategy") == "epoch":
            translation.carry(f"{kind}_strategy", f"{section}.every", "epoch")
        else:
            translation.mark_not_needed(f"{kind}_strategy", f"{section}.every says it")
    translation.carry("early_stopping_patience", "eval.patience")
    translation.carry_choice(
        "load_best_model_at_end", "export.checkpoint", {True: "best", False: "last"}, "the last step is exported"
    )


def _translate_output_dir(translation: Translation) -> None:
    """Splits `output_dir` into the job's storage and the run's name."""
    folder = translation.get("output_dir")
    if has_hidden(folder):
        translation.mark_unsupported("output_dir", SECRET)
    elif isinstance(folder, str):
        path = PurePosixPath(folder)
        parent = folder.rstrip("/").rpartition("/")[0]  # not path.parent, which would break a URI's //
        if not parent:
            parent = "/" if path.is_absolute() else "."
        translation.settings["storage"] = parent
        name = re.sub(r"^\W+|[^\w .+=@,()-]", "_", path.name) or "run"
        translation.carry("output_dir", "name", name, "with storage")


def _translate_optimizer(translation: Translation) -> None:
    betas = [translation.number("adam_beta1", BETAS[0]), translation.number("adam_beta2", BETAS[1])]
    if tuple(betas) != BETAS:
        translation.settings["train.optimizer.betas"] = betas
    for key in ("adam_beta1", "adam_beta2"):
        if translation.number(key):
            translation.mark_carried(key, "train.optimizer.betas")
    for key in ("optimizer", "optim"):
        translation.carry_choice(key, "train.optimizer.kind", _OPTIMIZERS, "the optimizer is AdamW with fp32 state")


def _translate_schedule(translation: Translation) -> None:
    for key in ("lr_scheduler", "lr_scheduler_type"):
        translation.carry_choice(key, "train.schedule", _SCHEDULES, "the schedule is cosine")
    translation.expand("lr_scheduler_kwargs")
    translation.carry("lr_scheduler_kwargs.min_lr", "train.min_learning_rate")
    translation.carry("lr_scheduler_kwargs.num_decay_steps", "train.decay", note="the decay is linear")
    learning_rate = translation.number("learning_rate")
    for key in ("cosine_min_lr_ratio", "lr_scheduler_kwargs.min_lr_rate", "lr_scheduler_kwargs.min_lr_ratio"):
        ratio = translation.number(key)
        if ratio and learning_rate:
            minimum = float(f"{ratio * learning_rate:.12g}")  # without the product's rounding error
            translation.carry(key, "train.min_learning_rate", minimum)


def placeholder(column: object) -> str:
    """Returns the template that stands for a column's value, such as `{question}`."""
    return f"{{{column}}}"


def upload(translation: Translation, key: str) -> None:
    """Makes the job upload to the repository that `key` names, unless there is none or `push_to_hub` is off."""
    if translation.get(key) and not translation.is_off("push_to_hub"):
        translation.carry(key, "export.hub")
        translation.mark_carried("push_to_hub", "export.hub")
    elif translation.is_on("push_to_hub"):
        translation.mark_unsupported("push_to_hub", "the config names no repository; set export.hub")
    else:
        for unused in ("push_to_hub", "hub_model_id", "export_hub_model_id", "hub_private_repo"):
            translation.mark_not_needed(unused, "the config does not push to the Hub, so nothing is uploaded")


def quantize(translation: Translation, *keys: str) -> None:
    """Turns on QLoRA, and marks `keys` as the config keys that asked for it."""
    translation.settings["model.quantize"] = "nf4"
    for key in keys:
        translation.mark_carried(key, "model.quantize")
    translation.mark_matching(
        NOT_NEEDED, {r"double_quantization bnb_4bit_(use_double_quant|compute_dtype|quant_storage)": _NF4_REASON}
    )


def set_global_batch(translation: Translation, micro_key: str, default: int, context: int = 1) -> None:
    """Sets the global batch size: micro-batch size x accumulation steps x data parallel replicas."""
    workers = translation.workers or int(translation.number("ray_num_workers", 1))
    micro = int(translation.number(micro_key, default))
    accumulated = int(translation.number("gradient_accumulation_steps", 1))
    replicas = max(workers // context, 1)
    size = micro * accumulated * replicas
    translation.settings["train.batch_size"] = size
    for key in (micro_key, "gradient_accumulation_steps"):
        translation.mark_carried(key, "train.batch_size")
    translation.carry("ray_num_workers", "parallel.workers")
    note = f"The global batch is {size}: {micro} per GPU x {accumulated} accumulated x {replicas}."
    if not translation.workers and not translation.get("ray_num_workers"):
        note += " If it ran on more GPUs, import it again with --workers."
    translation.notes.append(note)
    if any(translation.get(key) for key in ("sample_packing", "packing", "neat_packing")):
        translation.notes.append(
            "There it counted packed sequences, and here it counts rows. For as many tokens a step, multiply "
            "train.batch_size by the rows that fit in data.max_length; raytrain data shows their lengths."
        )


def mark_remaining_keys(translation: Translation) -> None:
    """Drops the eval settings of a job without eval data, and marks the known keys that are left."""
    if not (translation.settings.get("data.eval") or translation.settings.get("data.eval_fraction")):
        for key, outcome in list(translation.outcomes.items()):
            if outcome.target and outcome.target.startswith("eval."):
                translation.settings.pop(outcome.target, None)
                translation.mark_not_needed(key, "there is no eval data")
    translation.mark_matching(UNSUPPORTED, _UNSUPPORTED)
    translation.mark_matching(NOT_NEEDED, _NOT_NEEDED)
