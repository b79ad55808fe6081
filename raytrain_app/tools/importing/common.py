"""The keys that both trainers take from `transformers`, and those that have no part in a raytrain job."""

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
_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant", "constant_with_warmup": "constant"}
_SCHEDULES |= {"cosine_with_min_lr": "cosine", "warmup_stable_decay": "wsd"}
_OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit"), "adamw"),
    **dict.fromkeys(
        ("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "ao_adamw_8bit", "paged_adamw_8bit"), "adamw8bit"
    ),
    "muon": "muon",
}
_FORMAT = "the format is NF4 with 16-bit scales, and train.precision sets the rest"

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


def translate_common(t: Translation) -> None:
    t.carry_all(SAME_VALUE)
    if t.number("max_steps"):
        t.carry("max_steps", "train.steps")
    else:
        t.not_needed("max_steps", "the epochs decide")
    _optimizer(t)
    _schedule(t)
    for key, precision in (("fp16", "fp16"), ("bf16", "bf16"), ("pure_bf16", "bf16"), ("bfloat16", "bf16")):
        if t.get(key):
            t.carry(key, "train.precision", "auto" if t.get(key) == "auto" else precision)
    for key in ("gradient_checkpointing", "disable_gradient_checkpointing"):
        t.not_needed(key, "train.recompute is auto, which recomputes only as much as it has to")
    folder = t.get("output_dir")
    if has_hidden(folder):
        t.unsupported("output_dir", SECRET)
    elif isinstance(folder, str):
        path = PurePosixPath(folder)
        t.settings["storage"] = folder.rstrip("/").rpartition("/")[0] or ("/" if path.is_absolute() else ".")
        t.carry("output_dir", "name", re.sub(r"^\W+|[^\w .+=@,()-]", "_", path.name) or "run", "with storage")
    if isinstance(deepspeed := t.get("deepspeed"), str) and "offload" in deepspeed:
        t.carry("deepspeed", "parallel.offload", True)
    else:
        t.not_needed("deepspeed", "FSDP shards the model as ZeRO-3 does")
    for kind, section in (("eval", "eval"), ("save", "checkpoint")):
        if t.number(f"{kind}_steps") >= 1:
            t.carry(f"{kind}_steps", f"{section}.every")
        if t.get(f"{kind}_strategy") == "epoch":
            t.carry(f"{kind}_strategy", f"{section}.every", "epoch")
        else:
            t.not_needed(f"{kind}_strategy", f"{section}.every says it")
    t.carry("early_stopping_patience", "eval.patience")
    t.choose("load_best_model_at_end", "export.checkpoint", {True: "best", False: "last"}, "the last step is exported")


def _optimizer(t: Translation) -> None:
    t.settings["train.optimizer.betas"] = betas = [t.number("adam_beta1", BETAS[0]), t.number("adam_beta2", BETAS[1])]
    if tuple(betas) == BETAS:
        del t.settings["train.optimizer.betas"]
    for key in ("adam_beta1", "adam_beta2"):
        if t.number(key):
            t.used(key, "train.optimizer.betas")
    for key in ("optimizer", "optim"):
        t.choose(key, "train.optimizer.kind", _OPTIMIZERS, "the optimizer is AdamW with fp32 state")


def _schedule(t: Translation) -> None:
    for key in ("lr_scheduler", "lr_scheduler_type"):
        t.choose(key, "train.schedule", _SCHEDULES, "the schedule is cosine")
    t.expand("lr_scheduler_kwargs")
    t.carry("lr_scheduler_kwargs.min_lr", "train.min_learning_rate")
    t.carry("lr_scheduler_kwargs.num_decay_steps", "train.decay", note="the decay is linear")
    for key in ("cosine_min_lr_ratio", "lr_scheduler_kwargs.min_lr_rate", "lr_scheduler_kwargs.min_lr_ratio"):
        if t.number(key) and t.number("learning_rate"):
            t.carry(key, "train.min_learning_rate", float(f"{t.number(key) * t.number('learning_rate'):.12g}"))


def upload(t: Translation, key: str) -> None:
    """Makes the job upload to the repository that `key` names, unless there is none or `push_to_hub` is off."""
    if t.get(key) and not t.is_off("push_to_hub"):
        t.carry(key, "export.hub")
        t.used("push_to_hub", "export.hub")
    elif t.is_on("push_to_hub"):
        t.unsupported("push_to_hub", "the config names no repository; set export.hub")
    else:
        for each in ("push_to_hub", "hub_model_id", "export_hub_model_id", "hub_private_repo"):
            t.not_needed(each, "the config does not push to the Hub, so nothing is uploaded")


def quantize(t: Translation, *keys: str) -> None:
    """Makes the job QLoRA, on account of these keys."""
    t.settings["model.quantize"] = "nf4"
    for key in keys:
        t.used(key, "model.quantize")
    t.judge_by_name(
        NOT_NEEDED, {r"double_quantization bnb_4bit_(use_double_quant|compute_dtype|quant_storage)": _FORMAT}
    )


def set_global_batch(t: Translation, micro_key: str, default: int, context: int = 1) -> None:
    workers = t.workers or int(t.number("ray_num_workers", 1))
    micro, accumulated = int(t.number(micro_key, default)), int(t.number("gradient_accumulation_steps", 1))
    replicas = max(workers // context, 1)
    t.settings["train.batch_size"] = size = micro * accumulated * replicas
    for key in (micro_key, "gradient_accumulation_steps"):
        t.used(key, "train.batch_size")
    t.carry("ray_num_workers", "parallel.workers")
    advice = "" if t.workers or t.get("ray_num_workers") else " If it ran on more GPUs, import it again with --workers."
    t.notes.append(f"The global batch is {size}: {micro} per GPU x {accumulated} accumulated x {replicas}.{advice}")
    if any(t.get(key) for key in ("sample_packing", "packing", "neat_packing")):
        t.notes.append(
            "There it counted packed sequences, and here it counts rows. For as many tokens a step, multiply "
            "train.batch_size by the rows that fit in data.max_length; raytrain data shows their lengths."
        )


def judge_the_rest(t: Translation) -> None:
    if not (t.settings.get("data.eval") or t.settings.get("data.eval_fraction")):
        for key, verdict in list(t.verdicts.items()):
            if (verdict.target or "").startswith("eval."):
                t.settings.pop(verdict.target or "", None)
                t.not_needed(key, "there is no eval data")
    t.judge_by_name(UNSUPPORTED, _UNSUPPORTED)
    t.judge_by_name(NOT_NEEDED, _NOT_NEEDED)
