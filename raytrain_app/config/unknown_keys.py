"""Suggests a replacement for an unknown key: the key with the same meaning, or with a close spelling."""

import difflib
from collections.abc import Iterable, Mapping

from raytrain_app.config.keys import KeyPath, all_keys, dotted, fields_at
from raytrain_app.errors import either

# What other trainers call our keys. Their spelling is no guide: `micro_batch_size` is not a kind of `batch_size`.
OTHER_NAMES = {
    "objective": "rl stage",
    "objective.beta": "rl_beta dpo_beta pref_beta orpo_alpha",
    "objective.loss": "loss_type pref_loss",
    "objective.sft_weight": "rpo_alpha cpo_alpha pref_ftx",
    "objective.margin": "gamma simpo_gamma",
    "objective.reference": "ref_model",
    "objective.teacher": "teacher_model teacher_model_name_or_path",
    "model.path": "base_model model_name model_name_or_path",
    "model.lora.rank": "lora_r lora_rank",
    "model.lora.alpha": "lora_alpha",
    "model.lora.dropout": "lora_dropout",
    "model.lora.targets": "target_modules lora_target lora_target_modules",
    "model.lora.dora": "use_dora peft_use_dora",
    "model.lora.rslora": "use_rslora peft_use_rslora",
    "model.lora.also_train": "modules_to_save lora_modules_to_save additional_target",
    "model.lora.experts": "target_parameters lora_target_parameters",
    "model.quantize": "load_in_4bit qlora quantise quantization quantization_bit quantization_config",
    "model.freeze": "frozen frozen_parameters",
    "data.train": "dataset datasets train_file train_dataset",
    "data.train.limit": "max_samples num_samples",
    "data.targets": "train_on_inputs train_on_prompt mask_history",
    "data.eval": "eval_dataset validation validation_file",
    "data.eval_fraction": "val_size val_set_size test_size",
    "data.max_length": "max_seq_length max_seq_len sequence_len seq_length cutoff_len max_source_length",
    "train.batch_size": "global_batch_size",
    "train.epochs": "num_epochs num_train_epochs max_epochs",
    "train.steps": "max_steps num_steps",
    "train.optimizer.betas": "adam_beta1 adam_beta2 beta1 beta2",
    "train.optimizer.eps": "adam_epsilon epsilon",
    "train.learning_rate": "lr",
    "train.min_learning_rate": "min_lr",
    "train.schedule": "lr_scheduler lr_scheduler_type",
    "train.warmup": "warmup_steps warmup_ratio",
    "train.clip_norm": "max_grad_norm gradient_clipping",
    "train.balancing_loss": "router_aux_loss_coef moe_aux_loss_coef output_router_logits",
    "train.precision": "bf16 fp16 mixed_precision",
    "train.micro_tokens": "micro_batch_size per_device_train_batch_size gradient_accumulation_steps",
    "train.recompute": "gradient_checkpointing activation_checkpointing",
    "parallel.workers": "num_workers num_gpus world_size",
    "parallel.context": "context_parallel_size sequence_parallel_degree",
    "parallel.experts": "expert_parallel_size expert_model_parallel_size",
    "parallel.offload": "cpu_offload",
    "checkpoint.every": "save_steps",
    "checkpoint.keep": "save_total_limit",
    "eval.every": "eval_steps",
    "export.hub": "hub_model_id push_to_hub",
    "report.trackers": "report_to",
    "storage": "output_dir",
}
# These keys take different values from their counterparts in other trainers.
_HINTS = {
    "model.quantize": " Its value is nf4, beside model.lora.",
    "train.micro_tokens": " It counts tokens, not examples, and train.batch_size sets the examples in a step.",
    "train.recompute": " Its values are none, all, or N for every Nth layer.",
    "train.steps": " It ends the run after that many steps, of train.batch_size examples each.",
    "data.targets": " Its values are replies, last and all.",
}
_CLOSE = 0.8  # of difflib's ratio; at its usual 0.6, `limit` is a misspelt `delimiter`


def other_trainer(settings: Mapping[str, object]) -> str | None:
    """Returns the trainer whose config this is, going by its key for the model."""
    if "base_model" in settings:
        return "Axolotl"
    if "model_name_or_path" in settings:
        return "LLaMA-Factory"
    return None


def advice_on_unknown_key(path: KeyPath) -> str:
    name = str(path[-1]).lower().replace("-", "_")
    known = fields_at(path[:-1])
    # A key that is two levels too deep is more likely another program's word than a misplaced one.
    elsewhere = [dotted(key) for key in all_keys() if key[-1] == name and len(key) > len(path) - 2]
    if elsewhere and name != "kind":  # `kind` is too general a word to say which section was meant
        return f"did you mean {' or '.join(elsewhere)}?"
    ours = next((key for key, names in OTHER_NAMES.items() if name in names.split()), None)
    if ours:
        return f"did you mean {ours}?{_HINTS.get(ours, '')}"
    meant = _misspelt(name, known)
    if meant:
        return f"did you mean {meant}?"
    return f"use {either(known)}."


def _misspelt(name: str, known: Iterable[str]) -> str | None:
    """Returns the key that `name` misspells. A name with another word, such as `head_learning_rate`, is no typo."""
    candidates = [key for key in known if not _has_another_word(name.split("_"), key.split("_"))]
    transposed = [key for key in candidates if sorted(key) == sorted(name)]
    return next(iter(transposed or difflib.get_close_matches(name, candidates, 1, _CLOSE)), None)


def _has_another_word(name: list[str], key: list[str]) -> bool:
    given = "".join(word for word in name if word not in key)
    meant = "".join(word for word in key if word not in name)
    return bool(given) and difflib.SequenceMatcher(None, given, meant).ratio() < 0.6
