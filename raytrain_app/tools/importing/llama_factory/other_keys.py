"""Explains the keys of a LLaMA-Factory config that set nothing in the job.

The tables hold regular expressions, separated by spaces. A key that none of them names is unsupported.
"""

from raytrain_app.tools.importing.common import CACHED, LAYOUT, LOGGING, SPEED
from raytrain_app.tools.importing.translation import DIFFERENT, NOT_NEEDED, UNSUPPORTED, Translation

_OFF_BY_DEFAULT = (
    r"use_(galore|apollo|badam|adam_mini|muon|llama_pro|dft_loss|asft_loss|eaft_loss|kt|mca) pissa_(init|convert) "
    r"shift_attn train_from_scratch resize_vocab create_new_adapter pref_bco_weight label_smoothing_factor "
    r"train_on_prompt mask_history neat_packing disable_shuffling preserve_thinking eval_on_each_dataset do_predict "
    r"compute_accuracy predict_with_generate split_special_tokens image_do_pan_and_scan crop_to_patches upcast_\w+"
)
_UNSUPPORTED = {
    r"use_(dft|asft|eaft)_loss (asft|eaft|ld)_alpha pref_bco_weight label_smoothing_factor": (
        "the loss has no such term"
    ),
    r"use_(galore|apollo|badam) (galore|apollo|badam)_\w+": "every step updates every weight at full rank, with AdamW",
    r"use_llama_pro freeze_(trainable|extra)_\w+": "list the weights that should not train in model.freeze",
    r"pissa_\w+ oft_\w+": "the only adapter is LoRA, which starts from zero",
    r"mixture_of_depths shift_attn rope_scaling": "the model is used as its config describes it; see model.config",
    r"ref_model_(adapters|quantization_bit)": "the reference is loaded without an adapter, and is not quantised",
    r"interleave_probs": "every row is seen once an epoch; for other shares, set each source's repeat",
}
_DIFFERENT = {
    r"quantization_(bit|method|type) double_quantization": (
        "the only quantisation is model.quantize: nf4, with LoRA; check the job's memory with raytrain plan"
    ),
    r"use_adam_mini": "the optimizer is AdamW",
    r"use_kt kt_\w+": "the whole model is on the workers' devices; see parallel.offload",
    r"tokenized_path": "the datasets are tokenised again, and any tokens that are saved there are not read",
    r"tool_format preserve_thinking": "the chat template decides how tools and earlier reasoning are written",
    r"do_predict predict_with_generate compute_accuracy": "only the eval loss is measured; set eval.metrics",
    r"eval_on_each_dataset": "the eval datasets are reported together; to report one alone, give it a name",
    r"upcast_\w+": "train.precision decides which layers compute in fp32",
    r"export_\w+": "the run exports its model when it ends; see the export section",
}
_NOT_NEEDED = {
    r"flash_attn": "the attention kernel is chosen and checked at start-up",
    r"disable_gradient_checkpointing": "train.recompute is auto, which recomputes only as much as it has to",
    r"enable_liger_kernel use_v1_kernels use_unsloth(_gc)? use_reentrant_gc (apply_rope|bias_activation)_fusion "
    r"moe_grouped_gemm recompute_granularity": SPEED,
    r"use_distributed_optimizer overlap_(grad_reduce|param_gather) sequence_parallel moe_token_dispatcher_type": LAYOUT,
    r"preprocessing_\w+ overwrite_cache cache_dir data_shared_file_system": CACHED,
    r"plot_loss print_param_status": LOGGING,
    r"run_name": "the run's name is used",
    r"overwrite_output_dir": "the same command resumes a run, and --fresh starts it again",
    r"do_eval": "a job with eval data is evaluated",
    r"infer_(backend|dtype)": "it has no effect on training",
}


def mark_other_keys(translation: Translation) -> None:
    translation.mark_off(_OFF_BY_DEFAULT)
    translation.mark_matching(UNSUPPORTED, _UNSUPPORTED)
    translation.mark_matching(DIFFERENT, _DIFFERENT)
    translation.mark_matching(NOT_NEEDED, _NOT_NEEDED)
