"""Models of real sizes with random weights, and rows with GSM8K's lengths, for a host that has no network."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers as tf
from tokenizers import Tokenizer, models

from raytrain_app.model.load.building import meta_model
from raytrain_app.training.export.safetensors_writer import write_model

_LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
_LLAMA |= {"max_position_embeddings": 8192}
_T5 = {"model_type": "t5", "vocab_size": 32128, "decoder_start_token_id": 0}
# Llama 3.2 1B, Llama 3 8B and T5-base.
CONFIGS = {
    "1b": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8b": _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "t5": _T5 | {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12},
}
_SMALL = {
    "llama": {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    | {"num_attention_heads": 4, "num_key_value_heads": 2},
    "t5": {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 1, "num_heads": 4},
}
# The mean and standard deviation of the logarithm of a length, for GSM8K's training set in SmolLM2's tokens.
_QUESTION, _ANSWER = (4.03, 0.34), (4.72, 0.42)


def write_random_model(folder: Path, name: str, small: bool, device: torch.device) -> tf.PreTrainedConfig:
    """In bf16, a tensor at a time. `device` draws the numbers."""

    def drawn(key: str, like: torch.Tensor) -> torch.Tensor:
        if like.ndim == 1:
            return torch.ones(like.shape, dtype=like.dtype)
        parallel_map = 0.002 if ".q." in key else 0.02  # T5 does not scale its attention scores
        return torch.empty(like.shape, dtype=like.dtype, device=device).normal_(0, parallel_map)

    settings = CONFIGS[name] | (_SMALL[CONFIGS[name]["model_type"]] | {"vocab_size": 512} if small else {})
    config = tf.AutoConfig.for_model(**settings, pad_token_id=0, eos_token_id=1)
    config.save_pretrained(folder)
    shapes = {key: each.detach().bfloat16() for key, each in meta_model(config, False).named_parameters()}
    torch.manual_seed(0)
    write_model(folder, shapes, ((key, drawn(key, like)) for key, like in shapes.items()))
    words = Tokenizer(models.WordLevel({"<pad>": 0, "</s>": 1}, unk_token="<pad>"))  # the rivals pad with a tokenizer
    tf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>").save_pretrained(folder)
    return config


def write_rows(path: Path, config: tf.PreTrainedConfig, count: int) -> None:
    """They have no prefix in common, so nothing is gained by sharing one."""
    generator = np.random.default_rng(0)
    with path.open("w") as file:
        for _ in range(count):
            lengths = (round(generator.lognormal(*each)) for each in (_QUESTION, _ANSWER))
            question, answer = (generator.integers(2, config.vocab_size, length).tolist() for length in lengths)
            row = {"input_ids": question + answer, "labels": [-100] * len(question) + answer}
            print(
                json.dumps({"input_ids": question, "labels": answer} if config.is_encoder_decoder else row), file=file
            )
