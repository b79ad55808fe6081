"""Each kind of export gives the same ids and logits in `transformers` 4.57, which llama.cpp's converter pins.

Every base has a published model's tokenizer and processor files, and tiny random weights that 4.57 saved.
"""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.support import library_outputs
from tests.support.hub_tokenizers import SMOL, copy_tokenizer_files
from tests.support.images import image_rows
from tests.support.jobs import LORA, job_dict, train_on
from tests.support.templates import TOOLS, assistant, user

pytestmark = pytest.mark.release

RELEASES = ["transformers==4.57.6", "huggingface_hub==0.36.2", "tokenizers==0.22.2", "peft==0.18.0"]
_LAYERS = {"hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 3}
_LLAMA = _LAYERS | {"num_key_value_heads": 3, "head_dim": 8}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_decoder_layers": 1, "num_heads": 2}
# By name: the published model, its auto class, and what makes it tiny.
BASES = {
    "smol": (SMOL, "CausalLM", _LLAMA),
    "gpt2": ("distilbert/distilgpt2", "CausalLM", {"n_embd": 24, "n_layer": 1, "n_head": 3}),
    "bert": ("distilbert/distilbert-base-uncased", "MaskedLM", {"dim": 24, "hidden_dim": 24, "n_layers": 1}),
    "t5": ("google-t5/t5-small", "Seq2SeqLM", _T5),
    "flan-t5": ("google/flan-t5-small", "Seq2SeqLM", _T5),
    "resnet": ("microsoft/resnet-50", "ImageClassification", {"depths": [1] * 4, "hidden_sizes": [16] * 4}),
    "smolvlm": (
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        "ImageTextToText",
        {"text_config": _LLAMA, "vision_config": _LAYERS},
    ),
}
_SAVE_BASES = """
import json, pathlib, sys, transformers as tf
for folder, (auto, changes) in json.loads(sys.argv[1]).items():
    file = pathlib.Path(folder, "config.json")
    settings = json.loads(file.read_text())
    for key, value in changes.items():
        settings[key] = settings[key] | value if isinstance(value, dict) else value
    file.write_text(json.dumps(settings))
    getattr(tf, "AutoModelFor" + auto).from_config(tf.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
"""

CHATS = [{"messages": [user("Deep?"), assistant("<a>", ports=["Cork"])], "tools": TOOLS}]
PAIRS = [{"prompt": "sky?", "completion": "blue <a>"}]
LABELLED = [{"text": "the sky", "label": "blue"}, {"text": "grass", "label": "green"}]
PREFERRED = [{"prompt": "sky?", "chosen": " blue", "rejected": " green"}]
SEEING = [{"messages": [user([{"type": "image", "image": "pictures/0.png"}]), assistant("red")]}]
ADDED, SYSTEM, CHATML = 'model.add_tokens=["<a>"]', "data.system=Be brief.", "data.chat_template=chatml"
# By name: the base, the rows, the auto class that loads the export, and the job's settings.
KINDS = {
    "full": ("smol", PAIRS, "CausalLM", []),
    "lora": ("smol", CHATS, "CausalLM", [LORA, CHATML, SYSTEM]),
    "added-tokens": ("smol", CHATS, "CausalLM", [ADDED, CHATML, SYSTEM]),
    "lora-added-tokens": ("smol", PAIRS, "CausalLM", [LORA, ADDED]),
    "gpt2-lora": ("gpt2", CHATS, "CausalLM", [LORA, ADDED, CHATML]),
    "classifier": ("bert", LABELLED, "SequenceClassification", ["objective=classify", ADDED]),
    "gpt2-classifier": ("gpt2", LABELLED, "SequenceClassification", ["objective=classify"]),
    "reward": ("smol", PREFERRED, "SequenceClassification", ["objective=reward"]),
    "gpt2-reward": ("gpt2", PREFERRED, "SequenceClassification", ["objective=reward"]),
    "image-classifier": ("resnet", None, "ImageClassification", ["objective=classify"]),
    "vision-language": (
        "smolvlm",
        SEEING,
        "ImageTextToText",
        [ADDED, SYSTEM, "model.vision=frozen", "model.processor={do_image_splitting: false}"],
    ),
    "t5": ("t5", PAIRS, "Seq2SeqLM", [ADDED]),
    "flan-t5": ("flan-t5", PAIRS, "Seq2SeqLM", [ADDED]),
}


def python(*arguments, libraries=None):
    paths = {"PYTHONPATH": str(libraries)} if libraries else {}
    subprocess.run([sys.executable, *map(str, arguments)], check=True, env=os.environ | paths)


def test_every_kind_of_export_computes_the_same_in_transformers_4(tmp_path):
    old = tmp_path / "libraries"
    python("-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", old, *RELEASES)
    bases = {name: str(copy_tokenizer_files(base[0], tmp_path / name)) for name, base in BASES.items()}
    python("-c", _SAVE_BASES, json.dumps({bases[name]: base[1:] for name, base in BASES.items()}), libraries=old)

    pictures, cases = image_rows(tmp_path, 3), {}
    for name, (base, rows, auto, settings) in KINDS.items():
        run = train_on(1, job_dict(tmp_path, bases[base], rows or pictures), f"name={name}", "train.steps=2", *settings)
        cases[name] = (str(run.folder / "model"), auto, None)
        if LORA in settings:
            cases[f"{name}/adapter"] = (str(run.folder / "adapter"), auto, bases[base])
    (tmp_path / "cases.json").write_text(json.dumps(cases))

    python(library_outputs.__file__, tmp_path / "cases.json", tmp_path / "outputs.pt", libraries=old)
    version, outputs = torch.load(tmp_path / "outputs.pt")
    assert version.startswith("4.57")
    expected = {name: library_outputs.outputs_of(*case) for name, case in cases.items()}
    torch.testing.assert_close(outputs, expected, rtol=1e-4, atol=1e-4)
