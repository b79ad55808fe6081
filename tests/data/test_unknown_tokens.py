"""An encoder-decoder is never taught to write the unknown token in place of the target's own text."""

import json
import re
from functools import cache

import pytest
from transformers import AutoTokenizer

from raytrain_app.data.rows import BadRow
from raytrain_app.model.load.tokenizer import load_tokenizer
from raytrain_app.run.record import TOKENISATION
from tests.support.encoding import encode, encoder_for, under_earlier_rules


@cache
def t5_tokenizer():
    return AutoTokenizer.from_pretrained("google-t5/t5-small")


def test_the_error_names_the_characters_and_adding_them_mends_the_target(tmp_path):
    row = {"prompt": "Greet {them}.", "completion": '{"text": "你好"}'}
    with pytest.raises(BadRow, match=r"no token for .* in the target.* model\.add_tokens") as refusal:
        encode(row, t5_tokenizer(), pair=True)
    named = json.loads(re.search(r"\[.*\]", str(refusal.value))[0])
    assert named == ["{", "你", "好", "}"]
    t5_tokenizer().save_pretrained(tmp_path)
    _, (target,) = encode(row, load_tokenizer(tmp_path, named, False, TOKENISATION), pair=True)
    assert target.replace(" ", "") == '{"text":"你好"}</s>'


def test_sentinels_a_typed_unknown_token_and_an_unknown_character_in_the_source_are_trained():
    row = {"prompt": "The {ferry} <extra_id_0>", "completion": "<extra_id_0> is <unk> late <extra_id_1>"}
    assert "<unk>" in encode(row, t5_tokenizer(), pair=True)[1][0]
    with pytest.raises(BadRow, match=r'no token for \["\{"\] in'):
        encode(row | {"completion": "<unk> {"}, t5_tokenizer(), pair=True)


def test_a_stored_run_keeps_its_unknown_tokens():
    encoder = under_earlier_rules(encoder_for(t5_tokenizer(), pair=True))
    (example,) = encoder.encode({"prompt": "a", "completion": "{"}).examples
    assert t5_tokenizer().unk_token_id in example.labels
