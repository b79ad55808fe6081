"""The probe judges full-size configs by what their models do."""

from pathlib import Path

import pytest
import torch
import transformers as tf

from raytrain_app import JobError
from raytrain_app.model.load.building import meta_model
from raytrain_app.model.packed import hooks as packing
from raytrain_app.model.parts import mixers
from raytrain_app.model.transforms.experts import fused_experts
from raytrain_app.model.transforms.experts.verification import why_not_balanced
from raytrain_app.model.verify import narrowing
from raytrain_app.model.verify.packing import why_not_packable
from tests.support.models import config_of

LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "eos_token_id": [128001, 128009]}
T5_XL = {"d_model": 2048, "d_ff": 5120, "num_layers": 24, "num_heads": 32, "decoder_start_token_id": 0}
FEW = {"num_hidden_layers": 4}


@pytest.mark.cases(fast=3)
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("llama", LLAMA_70B), ("t5", T5_XL), ("mt5", {}), ("gpt2", {}), ("gemma3_text", {"num_hidden_layers": 6})]
    + [
        (name, FEW)
        for name in ("mistral", "qwen2", "qwen3", "gemma2", "phi3", "gpt_neox", "mixtral", "qwen3_moe", "olmo2")
    ]
    + [(name, FEW) for name in ("llama4_text", "gpt_oss", "mamba", "qwen3_next", "falcon_h1", "granitemoehybrid")]
    + [("qwen3_5", {}), ("nemotron_h", {}), ("t5gemma", {"encoder": FEW, "decoder": FEW})],
)
def test_models_that_pack_exactly_pass(model_type, settings):
    assert why_not_packable(tf.AutoConfig.for_model(model_type, **settings), False) is None


@pytest.mark.parametrize(
    ("model_type", "settings", "remedy"),
    [
        ("qwen2_moe", {**FEW, "use_sliding_window": True, "sliding_window": 4096}, "mark_windows"),  # in the mask alone
        ("llama4_text", FEW, "mark_windows"),  # chunks of 8,192
        ("llama4_text", FEW, "give_positions"),  # a temperature that rises every 8,192 positions
        ("lfm2", {**FEW, "layer_types": ["full_attention"] * 3 + ["conv"]}, "mixers"),
    ],
)
def test_a_model_is_caught_if_what_makes_it_pack_is_taken_away(monkeypatch, model_type, settings, remedy):
    config = tf.AutoConfig.for_model(model_type, **settings)
    assert why_not_packable(config, False) is None
    monkeypatch.setattr(packing, remedy, lambda *_, **__: [])
    obstacle = why_not_packable(config, False)
    assert "is not the model's own" in str(obstacle) and not obstacle.is_untested


def test_a_fault_of_the_probe_is_told_from_one_of_the_model(monkeypatch):
    assert not why_not_packable(tf.BloomConfig(), False).is_untested
    monkeypatch.setattr(narrowing, "_CEILINGS", narrowing._CEILINGS | {"^head_dim$": 3})  # RoPE needs an even size
    obstacle = why_not_packable(tf.LlamaConfig(**FEW), False)
    assert obstacle.is_untested and "could not test it, since a small copy of it fails even unpacked" in str(obstacle)


def test_a_model_that_reads_ahead_is_refused():
    with pytest.raises(JobError, match="would read its own targets"):
        why_not_packable(tf.BertConfig(**FEW), False)


def test_the_callers_config_and_random_state_are_left_alone():
    config, state = tf.LlamaConfig(num_hidden_layers=1), torch.get_rng_state()
    why_not_packable(config, False)
    assert config == tf.LlamaConfig(num_hidden_layers=1) and torch.equal(state, torch.get_rng_state())


def test_the_manuals_table_of_families_says_what_the_probe_finds():
    """tests/training/test_families.py and test_experts.py train these families."""
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    rows = page.partition("| Families |")[2].partition("\n\n")[0].splitlines()[2:]
    assert len(rows) > 5
    for names, *cells in (row.strip("|").split("|") for row in rows):
        for name in names.strip().split(", "):
            family = name.lower().replace(" ", "").replace("gpt-2", "gpt2").replace("phi-3", "phi3")
            config = config_of(family)
            model = meta_model(config_of(family), False)
            is_packed = not why_not_packable(config, False)
            has_experts = bool(fused_experts(model))
            found = [is_packed, is_packed and bool(mixers(model)), has_experts]
            found.append(has_experts and not why_not_balanced(config, False))
            assert found == [cell.strip() == "yes" for cell in cells], name
