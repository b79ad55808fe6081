"""Published tokenizer files, as `transformers` 4 wrote them, and tiny models to go with them."""

import shutil

from huggingface_hub import snapshot_download

from tests.support.models import auto_class, config_of

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def copy_tokenizer_files(name, folder):
    """Copies a model's files, without its weights."""
    snapshot = snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model"], ignore_patterns=["*/*"])
    skipped = shutil.ignore_patterns("*.safetensors", "*.bin", "onnx")
    return shutil.copytree(snapshot, folder, ignore=skipped, dirs_exist_ok=True)


def save_model_with_tokenizer_of(name, folder, family, **changes):
    config = config_of(family, **changes)
    auto_class(config).from_config(config).save_pretrained(copy_tokenizer_files(name, folder))
    return str(folder)
