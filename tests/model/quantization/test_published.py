"""Bases that are published quantised train as `transformers` dequantises them, and export as ordinary models."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from transformers.integrations import mxfp4

from raytrain_app import JobError
from raytrain_app.config.schema.job import ModelSection
from raytrain_app.model.load.base import Base
from raytrain_app.model.load.source import resolve_source
from raytrain_app.model.transforms import transformed
from raytrain_app.model.transforms.base import Build, Purpose
from tests.support import reference
from tests.support.jobs import LORA, job_dict, spec_of, token_rows, train_on
from tests.support.methods import QLORA, dequantized, exported_weights, load_in_4bit
from tests.support.models import save_model, tiny_tokenizer


def rewrite(folder, quantization, tensors=None):
    config = json.loads(Path(folder, "config.json").read_text()) | {"quantization_config": quantization}
    Path(folder, "config.json").write_text(json.dumps(config))
    if tensors:
        save_file(
            {key: each.clone() for key, each in tensors.items()}, Path(folder, "model.safetensors"), {"format": "pt"}
        )


def in_bitsandbytes(folder, family, **options):
    plain = save_model(folder.with_name("plain"), family)
    model = load_in_4bit(plain, torch.float32, **options)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    expected = reference.load(plain)
    for name, parameter in model.dequantize(torch.float32).named_parameters():
        is_conv1d = family == "gpt2" and ".c_" in name and parameter.ndim == 2
        expected.get_parameter(name).data = parameter.data.T.contiguous() if is_conv1d else parameter.data
    return expected


def in_fp8(folder, family, block=(8, 4)):
    tensors = load_file(Path(save_model(folder, family), "model.safetensors"))
    plain = dict(tensors)
    for key in [key for key in tensors if key.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
        rows, columns = tensors[key].shape
        scales = 0.001 + 0.002 * torch.rand(-(-rows // block[0]), -(-columns // block[1]))
        each = torch.kron(scales, torch.ones(block))[:rows, :columns]
        tensors[key] = (tensors[key] / each).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale_inv"], plain[key] = scales, tensors[key].float() * each
    save_file(plain, shutil.copytree(folder, folder.with_name("plain")) / "model.safetensors", {"format": "pt"})
    rewrite(folder, {"quant_method": "fp8", "weight_block_size": block, "activation_scheme": "dynamic"}, tensors)
    if block != (8, 4):  # transformers refuses blocks that don't divide the weight, which DeepSeek-V3 has
        return reference.load(folder.with_name("plain"))
    return reference.load(folder, quantization_config=tf.FineGrainedFP8Config(weight_block_size=block, dequantize=True))


def in_mxfp4(folder, family):
    tensors = load_file(Path(save_model(folder, family), "model.safetensors"))
    for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    rewrite(folder, {"quant_method": "mxfp4"}, tensors)
    return reference.load(folder, quantization_config=tf.Mxfp4Config(dequantize=True)).float()


@pytest.mark.cases(fast=1)
@pytest.mark.parametrize(
    ("publish", "family", "options"),
    [
        (in_bitsandbytes, "llama", {"bnb_4bit_use_double_quant": True}),
        (in_bitsandbytes, "gpt2", {"bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": torch.bfloat16}),
        (in_fp8, "mixtral", {}),
        (in_fp8, "llama", {"block": (32, 20)}),
        (in_mxfp4, "gpt-oss", {}),
    ],
    ids=["nf4", "fp4", "fp8-experts", "fp8-ragged", "mxfp4"],
)
@pytest.mark.slow
def test_it_trains_from_the_dequantised_weights_and_exports_a_plain_model(tmp_path, publish, family, options):
    expected, rows = publish(tmp_path / "base", family, **options), token_rows()
    run = train_on(2, job_dict(tmp_path, str(tmp_path / "base"), rows), "train.learning_rate=0")

    assert run.losses == pytest.approx([reference.loss(expected, rows).item()], rel=1e-5)
    assert "is dequantised as it loads" in run.notices
    assert "quantization_config" not in (run.folder / "model/config.json").read_text()
    exported, info = type(expected).from_pretrained(run.folder / "model", output_loading_info=True)
    assert not any(info.values()) and {each.dtype for each in exported_weights(run).values()} == {exported.dtype}
    assert reference.distance(exported.state_dict(), expected.state_dict()) < 1e-7


def in_stacked_fp8(folder, family):
    tensors = load_file(Path(save_model(folder, family), "model.safetensors"))
    expected = reference.load(folder)
    for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, rows, columns = tensors[key].shape
        scales = 0.001 + 0.002 * torch.rand(experts, rows // 8, columns // 4)
        each = torch.kron(scales, torch.ones(1, 8, 4))
        tensors[key] = (tensors[key] / each).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale_inv"], expected.get_parameter(key).data = scales, tensors[key].float() * each
    rewrite(folder, {"quant_method": "fp8", "weight_block_size": (8, 4)}, tensors)
    return expected


def base_in(folder):
    return Base.of(resolve_source(ModelSection(path=str(folder)))[0])


@pytest.mark.parametrize(
    ("publish", "family", "options"),
    [
        (in_bitsandbytes, "llama-wide", {"bnb_4bit_use_double_quant": True}),
        (in_bitsandbytes, "llama", {"bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": torch.bfloat16}),
        (in_bitsandbytes, "gpt2", {}),
        (in_fp8, "llama", {"block": (32, 20)}),
        (in_stacked_fp8, "gpt-oss", {}),
        (in_mxfp4, "gpt-oss", {}),
    ],
    ids=["nf4", "fp4", "conv1d", "fp8", "fp8-stacked", "mxfp4"],
)
def test_any_rows_are_those_of_the_whole_dequantised_weight(tmp_path, publish, family, options):
    expected = publish(tmp_path / "base", family, **options)
    weights = base_in(tmp_path / "base").weights
    for name, whole in expected.named_parameters():
        for rows in (slice(None), slice(1, 2), slice(2, 35), slice(33, 900), slice(2, 2)):
            torch.testing.assert_close(weights.read(name, rows).float(), whole[rows], rtol=1e-6, atol=0)


@pytest.mark.parametrize("quantize", [False, True], ids=["lora", "qlora"])
def test_a_rank_dequantises_only_its_own_experts_and_each_of_them_once(tmp_path, monkeypatch, quantize):
    in_mxfp4(tmp_path / "base", "gpt-oss-8")
    settings = [LORA, "model.lora.experts=true", *[QLORA] * quantize]
    spec = spec_of(job_dict(tmp_path, str(tmp_path / "base"), token_rows()), *settings)
    real, converted = mxfp4.convert_moe_packed_tensors, []

    def counting(blocks, *rest, **options):
        converted.append(len(blocks))
        return real(blocks, *rest, **options)

    monkeypatch.setattr(mxfp4, "convert_moe_packed_tensors", counting)
    base = Base.of(spec.source)
    transformed(Build(Purpose.WHOLE, base.model, spec.source, spec.tuning_method, torch.float32))
    for name, parameter in base.model.named_parameters():
        spec.tuning_method.initial_value(base, name, parameter, slice(2, 4))
    assert sum(converted) == 2 * 2 * 2  # of the eight experts, in two matrices of two layers


def test_qlora_on_a_published_nf4_base_has_that_bases_own_values(tmp_path):
    plain, rows = save_model(tmp_path / "plain", "llama", torch.bfloat16), token_rows()
    skipped = {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]}
    load_in_4bit(plain, **skipped).save_pretrained(tmp_path / "base")
    run = train_on(1, job_dict(tmp_path, str(tmp_path / "base"), rows), LORA, QLORA)
    assert run.losses == pytest.approx([reference.loss(dequantized(plain, **skipped), rows).item()], rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes 8-bit"),
        ({"bits": 4, "group_size": 64}, "an unnamed format"),
    ],
)
def test_any_other_format_is_refused_by_name(tmp_path, settings, name):
    rewrite(path := save_model(tmp_path / "base", "llama"), settings)
    with pytest.raises(JobError, match=f"model.path: .* is quantised with {name}, and only"):
        spec_of(job_dict(tmp_path, path, token_rows()))


def test_codes_without_their_scales_are_never_taken_for_weights(tmp_path):
    in_fp8(folder := tmp_path / "base", "llama", (32, 20))
    tensors = load_file(folder / "model.safetensors")
    rewrite(folder, {"quant_method": "fp8"}, {key.removesuffix("_inv"): each for key, each in tensors.items()})
    with pytest.raises(JobError, match=r"q_proj\.weight is stored as float8_e4m3fn .* with no scales that can be read"):
        base_in(folder)
