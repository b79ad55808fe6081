"""The ids of training, against what the `tokenizers` library makes of the model's tokenizer.json."""

import json
import pickle

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from raytrain_app.model.load.tokenizer import load_base_tokenizer, load_tokenizer
from tests.support.hub_tokenizers import SMOL, copy_tokenizer_files

TEXTS = ["   12.5\n\n  7", "It's  a café, 你好!\r\n\tDONE ", " a</s> b<|im_end|>\n 1"]


def ids_by_file(folder):
    return [Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids for text in TEXTS]


@pytest.mark.parametrize(
    "name", [SMOL, "google/flan-t5-small", "distilbert/distilgpt2", "distilbert/distilbert-base-uncased"]
)
def test_a_text_has_the_ids_that_tokenizer_json_gives_it(tmp_path, name):
    folder = copy_tokenizer_files(name, tmp_path)
    tokenizer, of_family = load_tokenizer(folder, [], False, 3), AutoTokenizer.from_pretrained(folder)
    assert pickle.loads(pickle.dumps(tokenizer))(TEXTS).input_ids == ids_by_file(folder)
    for setting in ("special_tokens_map", "model_input_names", "padding_side", "model_max_length", "chat_template"):
        assert getattr(tokenizer, setting) == getattr(of_family, setting)


def test_a_run_that_began_under_earlier_rules_keeps_its_ids(tmp_path):
    folder = copy_tokenizer_files(SMOL, tmp_path)
    earlier = load_tokenizer(folder, [], False, 2)(TEXTS).input_ids
    assert earlier == AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids
    assert earlier[0] != ids_by_file(folder)[0]


@pytest.mark.parametrize(
    ("name", "file", "changes"),
    [
        ("distilbert/distilgpt2", "config.json", {}),
        ("distilbert/distilgpt2", "tokenizer_config.json", {"add_prefix_space": True}),
        ("distilbert/distilbert-base-uncased", "tokenizer_config.json", {"do_lower_case": False}),
        (SMOL, "config.json", {"model_type": "qwen2"}),  # whose class `AutoTokenizer` imposes
    ],
)
def test_the_familys_class_stays_if_it_agrees_or_if_a_server_would_use_it_regardless(tmp_path, name, file, changes):
    folder = copy_tokenizer_files(name, tmp_path)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    tokenizer, changed_settings = load_base_tokenizer(folder, False, 3)
    assert changed_settings == {}
    assert tokenizer(TEXTS).input_ids == AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids
