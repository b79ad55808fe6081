"""Explains the keys of an Axolotl config that set nothing in the job.

The tables hold regular expressions, separated by spaces. A key that none of them names is unsupported.
"""

from raytrain_app.tools.importing.common import CACHED, LAYOUT, LOGGING, SPEED
from raytrain_app.tools.importing.translation import DIFFERENT, NOT_NEEDED, UNSUPPORTED, Translation

_OFF_BY_DEFAULT = (
    r"rl adapter load_in_[48]bit gptq qat relora reward_model process_reward_model kd_trainer use_eaft use_pose "
    r"use_(wandb|mlflow|tensorboard|comet|trackio|otel_metrics|onebitllms) reinit_weights freeze_mm_modules "
    r"lora_(target_linear|target_parameters|model_dir) unfrozen_parameters curriculum_sampling quantize_moe_experts "
    r"dataset_exact_deduplication dpo_use_weighting center_rewards_coefficient lr_quadratic_warmup min_sample_len "
    r"cosine_constant_lr_ratio jagged_restart_\w+ resize_token_embeddings_to_32x tokenizer_use_mistral_common "
    r"do_(causal_lm|bench)_eval early_stopping_patience plugins tokens special_tokens test_datasets merge_lora "
    r"model_config overrides_of_model_config chat_template_kwargs scaling_softmax generate_samples"
)
_UNSUPPORTED = {
    r"qat use_onebitllms": "there is no quantisation-aware training",
    r"gptq(_\w+)?": "a GPTQ model can't be loaded; use the 16-bit model with model.quantize: nf4",
    r"relora(_\w+)?": "the adapter is never merged and restarted during the run",
    r"unfrozen_parameters lisa_\w+": "every weight trains; list those that should not in model.freeze",
    r"use_eaft eaft_\w+ dpo_(use_weighting|loss_weights) center_rewards_coefficient": "the loss has no such term",
    r"dataset_exact_deduplication": "duplicate rows are kept",
    r"min_sample_len": "short rows are kept",
    r"image_size image_resize_algorithm": "only the processor resizes images; set model.processor",
    r"peft(_\w+)? lora_(rank|alpha)_pattern": "the adapter is plain LoRA, and is alike in every layer",
    r"tokenizer_config base_model_config cls_model_config": "the model's own config and tokenizer are used",
}
_DIFFERENT = {
    r"load_in_8bit quantize_moe_experts model_quantization_config(_kwargs)? bnb_config_kwargs\..+": (
        "the only quantisation is model.quantize: nf4, with LoRA; check the job's memory with raytrain plan"
    ),
    r"jagged_restart_\w+ lr_quadratic_warmup cosine_constant_lr_ratio lr_div_factor": "the schedule has no such phase",
    r"embedding_lr(_scale)? lr_groups": "every parameter has the same learning rate",
    r"tokenizer_(use_mistral_common|legacy|use_fast)": "the tokenizer is loaded as AutoTokenizer loads it by default",
    r"resize_token_embeddings_to_32x": "the embeddings are not padded to a multiple of 32",
    r"eval_sequence_len": "data.max_length applies to the eval rows too",
    r"loss_watchdog_\w+": "a run stops only if its loss is not finite",
    r"do_(causal_lm|bench)_eval eval_(causal_lm_metrics|table_size|max_new_tokens) generate_samples": (
        "nothing is generated; set eval.metrics"
    ),
    r"use_(comet|trackio|otel_metrics) (comet|trackio|otel)_\w+": "the trackers are tensorboard, mlflow and wandb",
}
_NOT_NEEDED = {
    r"eval_sample_packing sample_packing_\w+ pad_to_(sequence_len|multiple_of) batch_flattening dpo_padding_free": (
        "examples are packed without padding, which does not change the result"
    ),
    r"(flash|sdp|flex|xformers|sage|eager)_attention (flash|flex)_attn_\w+ flash_optimum attn_implementation "
    r"\w+_attn_impl fused_attn_kernel sdpa_varlen": "the attention kernel is chosen and checked at start-up",
    r"liger_\w+ dpo_use_liger_kernel (cut|chunked)_cross_entropy lora_\w+_kernel use_(\w+_)?kernels tiled_mlp\w* "
    r"use_(scatter|sonic)moe experts_implementation (activation|layer)_offloading ple_cpu_offload": SPEED,
    r"expert_parallel_num_\w+_bytes dp_\w+_size": LAYOUT,
    r"experimental_skip_move_to_device device_map use_ray resources_per_worker": LAYOUT,
    r"dataset_(prepared_path|processes|num_proc|keep_in_memory) skip_prepare_dataset": CACHED,
    r"wandb_(watch|log_model|mode)": LOGGING,
    r"wandb_name mlflow_run_name": "the run's name is used",
    r"auto_resume_from_checkpoints": "the same command resumes a run, and --fresh starts it again",
    r"save_first_step": "a checkpoint is saved every ten minutes",
    r"(tokenizer|processor)_type lora_fan_in_fan_out": "it follows from the model's files",
    r"precompute_ref_log_probs": "the reference's log-probabilities are always computed beforehand",
    r"strict": "it only affects how Axolotl checks its config",
}


def mark_other_keys(translation: Translation) -> None:
    translation.mark_off(_OFF_BY_DEFAULT)
    translation.mark_matching(UNSUPPORTED, _UNSUPPORTED)
    translation.mark_matching(DIFFERENT, _DIFFERENT)
    translation.mark_matching(NOT_NEEDED, _NOT_NEEDED)
