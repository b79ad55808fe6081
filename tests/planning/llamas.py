"""Llama 3's shapes, as folders that hold nothing but a config."""

import json

_SHARED = {"model_type": "llama", "vocab_size": 128256, "max_position_embeddings": 8192, "num_key_value_heads": 8}
_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_SIZES = {"8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}


def llama_job(folder, size):
    config = _SHARED | dict(zip(_KEYS, _SIZES[size], strict=True)) | {"tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    return {
        "model": {"path": str(folder)},
        "data": {"train": str(folder / "absent.jsonl")},
        "train": {"precision": "bf16"},
    }
