"""Tiny random models of each family, and a tokenizer to go with them."""

import copy

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

VOCABULARY = 331  # prime, so no shard count divides it
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TEXT = "the user asks the assistant what colour the sky is and the answer is blue, or green, or red at night"

_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {
    **_TOKENS,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,  # no context but 3 divides it
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
}
_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_T5 = {
    **_TOKENS,
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 40,
    "num_layers": 2,
    "num_heads": 3,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 12,  # shorter than the rows
    "dropout_rate": 0.0,
    "decoder_start_token_id": 0,
}
_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_CAPS = {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 9}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 24}
_OSS = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 8, "num_local_experts": 3, "num_experts_per_tok": 2}

_BART = (
    {**_TOKENS, "d_model": 32, "dropout": 0.0, "max_position_embeddings": 128}
    | {f"{side}coder_{key}": 2 for side in ("en", "de") for key in ("layers", "attention_heads")}
    | {"encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
)
_QWEN3_5 = {
    **_DECODER,
    "head_dim": 24,
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{part}_head_dim": 8 for part in ("key", "value")},
    **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
}
_MAMBA_2 = {"mamba_n_heads": 6, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 2, "mamba_chunk_size": 8}
_GRANITE_4 = {**_DECODER, **_MAMBA_2, "layer_types": ["mamba", "attention"], "num_local_experts": 4}
_GRANITE_4 |= {"shared_intermediate_size": 24, "logits_scaling": 2.0}
_NEMOTRON_H = {key: value for key, value in _DECODER.items() if key != "num_hidden_layers"}
_NEMOTRON_H |= {"layers_block_type": ["mamba", "attention", "moe", "mamba"], "head_dim": 8, "chunk_size": 8}
_NEMOTRON_H |= {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 2, "n_routed_experts": 4}
_NEMOTRON_H |= {"moe_intermediate_size": 24, "moe_shared_expert_intermediate_size": 24}
_LATENT = {"num_key_value_heads": 3, "kv_lora_rank": 16, "q_lora_rank": 16}
_LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_ROBERTA = {"is_decoder": True, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_DEEPSEEK_V3 = {**_DECODER, **_LATENT, "moe_intermediate_size": 24, "num_hidden_layers": 3, "first_k_dense_replace": 1}
_DEEPSEEK_V3 |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
_T5GEMMA = {**_DECODER, **_WINDOWS, **_CAPS, "head_dim": 8}

FAMILIES = {
    "llama": ("llama", {**_DECODER, "tie_word_embeddings": True}),
    "llama-untied": ("llama", {**_DECODER, "num_attention_heads": 6, "num_key_value_heads": 3}),
    "gpt2": ("gpt2", {**_TOKENS, **_NO_DROPOUT, "n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": 128}),
    "t5": ("t5", _T5),
    "flan-t5": ("t5", {**_T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "qwen2": ("qwen2", {**_DECODER, **_WINDOWS, "use_sliding_window": True}),
    "qwen3": ("qwen3", {**_DECODER, "head_dim": 8}),
    "mistral": ("mistral", {**_DECODER, "sliding_window": 4}),
    "gemma2": ("gemma2", {**_DECODER, **_WINDOWS, **_CAPS, "head_dim": 8}),
    "gemma3": ("gemma3_text", {**_DECODER, **_WINDOWS, "head_dim": 8, "final_logit_softcapping": 2.0}),
    "phi3": ("phi3", {**_DECODER, "sliding_window": 6}),
    "phi": ("phi", _DECODER),  # its head has a bias
    "gpt-neox": ("gpt_neox", _DECODER),
    "granite": ("granite", {**_DECODER, "logits_scaling": 4.0, "attention_multiplier": 0.5}),
    "cohere": ("cohere", {**_DECODER, "logit_scale": 0.3}),
    "mixtral": ("mixtral", {**_DECODER, "num_local_experts": 3, "output_router_logits": True}),
    "qwen2-moe": ("qwen2_moe", {**_DECODER, **_WINDOWS, **_EXPERTS, "use_sliding_window": True, "num_experts": 4}),
    "llama4": (
        "llama4_text",
        {**_DECODER, "head_dim": 8, "intermediate_size_mlp": 24, "num_local_experts": 2, "attention_chunk_size": 8}
        | {"no_rope_layers": [1, 0], "floor_scale": 6, "attn_scale": 0.5},
    ),
    "mamba": ("mamba", {**_TOKENS, "hidden_size": 24, "num_hidden_layers": 2, "state_size": 4}),
    "bart": ("bart", _BART),
    # These can't be packed.
    "bloom": ("bloom", {**_TOKENS, "hidden_size": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.1}),
    "mvp": ("mvp", _BART),
}
# These are built by name, and left out of the tests that go through every family.
_EXPORT_FAMILIES = {
    "pegasus": ("pegasus", {**_BART, "decoder_start_token_id": 0}),  # its positions are a frozen parameter
    "marian": ("marian", {**_BART, "decoder_start_token_id": 0}),  # and its checkpoint leaves them out
    "llama-wide": ("llama", {**_DECODER, "intermediate_size": 150}),  # a shard starts past the 64th row
    "xglm": ("xglm", {**_TOKENS, "d_model": 32, "ffn_dim": 24, "num_layers": 1, "attention_heads": 2, "dropout": 0.0}),
    "gpt-oss": ("gpt_oss", {**_DECODER, **_WINDOWS, **_OSS}),
    "qwen3.5": ("qwen3_5_text", _QWEN3_5),
    "qwen3.5-moe": ("qwen3_5_moe_text", {**_QWEN3_5, **_EXPERTS, "num_experts": 12}),
    "qwen3-next": ("qwen3_next", {**_QWEN3_5, **_EXPERTS, "num_experts": 4}),
    "nemotron-h": ("nemotron_h", _NEMOTRON_H),
    "granite4": ("granitemoehybrid", _GRANITE_4),
    "falcon-h1": ("falcon_h1", {**_DECODER, **_MAMBA_2, "head_dim": 8, "mamba_d_ssm": 96, "lm_head_multiplier": 0.5}),
    "lfm2": ("lfm2", {**_DECODER, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "qwen3-moe": ("qwen3_moe", {**_DECODER, **_EXPERTS, "head_dim": 8, "num_experts": 8}),
    "gpt-oss-8": ("gpt_oss", {**_DECODER, **_WINDOWS, **_OSS, "num_local_experts": 8}),
    "deepseek-v3": ("deepseek_v3", _DEEPSEEK_V3),
    "roberta": ("roberta", {**_DECODER, **_ROBERTA}),
    "stablelm": ("stablelm", _DECODER),  # its layers don't pass keyword arguments on
    "minicpm3": ("minicpm3", {**_DECODER, **_LATENT, "dim_model_base": 16}),  # it scales the head's input
    "t5gemma": ("t5gemma", {**_TOKENS, "encoder": _T5GEMMA, "decoder": _T5GEMMA}),
}
HYBRIDS = ["qwen3.5", "qwen3-next", "nemotron-h", "granite4", "falcon-h1", "lfm2"]

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 28, "patch_size": 14}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 48}
_QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 16}
_PROJECTOR = {"projector_input_dim": 16, "projector_output_dim": 16, "vision_output_dim": 16}
# By model type: the family of its language model, and the rest of its config.
WITH_TOWER = {
    "gemma3": ("gemma3", {"vision_config": _TOWER, "mm_tokens_per_image": 4}),
    "llama4": ("llama4", {"vision_config": _TOWER | _PROJECTOR}),
    "mistral3": ("mistral", {"vision_config": _TOWER | {"head_dim": 8}, "tie_word_embeddings": False}),
    "qwen3_5": ("qwen3.5", {"vision_config": _QWEN_TOWER}),
    "qwen3_5_moe": ("qwen3.5-moe", {"vision_config": _QWEN_TOWER}),
}


def is_pair(family):
    return family in ("t5", "flan-t5", "bart", "pegasus", "marian", "t5gemma", "mvp")


def config_of(family, **changes):
    model_type, settings = (FAMILIES | _EXPORT_FAMILIES)[family]
    return tf.AutoConfig.for_model(model_type, **copy.deepcopy({**settings, **changes}))


def auto_class(config):
    return tf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else tf.AutoModelForCausalLM


def tiny_tokenizer(chat_template=CHATML, adds=None, pad="<pad>"):
    """Byte-level BPE. `adds` is what it puts around any text, such as "<s> $A"."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<pad>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=special, initial_alphabet=alphabet)
    trainer.show_progress = False
    core.train_from_iterator([_TEXT, _TEXT.upper()], trainer)
    if adds:
        core.post_processor = processors.TemplateProcessing(adds, special_tokens=[("<s>", 1), ("</s>", 2)])
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token=pad, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = chat_template
    assert len(tokenizer) == VOCABULARY
    return tokenizer


def save_model(folder, family, dtype=torch.float32, seed=0, **changes):
    torch.manual_seed(seed)
    config = config_of(family, **changes)
    model = auto_class(config).from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # zeros and ones would hide a lost bias or gain
                parameter += 0.1 * torch.randn_like(parameter)
    if family == "flan-t5":  # as on the hub: a head of its own, in a config that transformers ties regardless
        model.lm_head.weight = torch.nn.Parameter(0.2 * torch.randn_like(model.lm_head.weight))
    model.to(dtype).save_pretrained(folder)
    if family in ("t5", "flan-t5"):
        tiny_tokenizer(None, adds="$A </s>").save_pretrained(folder)
    else:
        tiny_tokenizer(None if family == "gpt2" or is_pair(family) else CHATML).save_pretrained(folder)
    return str(folder)


def save_model_with_tower(folder, model_type):
    torch.manual_seed(0)
    family, settings = WITH_TOWER[model_type]
    config = tf.AutoConfig.for_model(model_type, text_config=config_of(family).to_dict(), **copy.deepcopy(settings))
    tf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)
