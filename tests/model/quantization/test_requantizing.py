"""QLoRA on a base that is published in 4 bits has that base's own values, or a new run is refused."""

import json
import shutil
from pathlib import Path

import huggingface_hub as hf
import pytest
import torch
from safetensors.torch import load_file, save_file

from raytrain_app import JobError, load_job
from raytrain_app.model.bitsandbytes_import import bitsandbytes
from raytrain_app.model.kinds.choice import source_of
from raytrain_app.model.load.files import Files
from raytrain_app.model.load.files.hub import HubFiles
from raytrain_app.model.load.whole import load_for_inference
from raytrain_app.model.transforms.quantization import headers
from raytrain_app.model.transforms.quantization.requantizing import quantized_base_note, refuse_changed_4bit_base
from raytrain_app.model.transforms.tuning import tuning_method_for
from tests.support import reference
from tests.support.faults import StopAfter
from tests.support.jobs import LORA, job_dict, spec_of, token_rows, train_on
from tests.support.methods import QLORA, load_in_4bit
from tests.support.models import save_model

LAYER = "model.layers.1.mlp.up_proj.weight"
BF16_ROUNDING = 2**-8


def publish(tmp_path, family="llama", **options):
    """Saves a model as `transformers` quantises it."""
    plain = save_model(tmp_path / "plain", family, torch.bfloat16)
    load_in_4bit(plain, **options).save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


def store_again(base, keys, **options):
    """Stores these weights as bitsandbytes quantises them with `options`, or else unquantised."""
    original = load_file(Path(base).with_name("plain") / "model.safetensors")
    tensors = load_file(Path(base, "model.safetensors"))
    for key in keys:
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(f"{key}.")}
        tensors[key] = original[key]
        if options:
            tensors[key], state = bitsandbytes().quantize_4bit(original[key], **options)
            tensors |= {f"{key}.{part}": tensor for part, tensor in state.as_dict(packed=True).items()}
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, Path(base, "model.safetensors"))
    return base


def published_values(base):
    """Returns the quantised weights as bitsandbytes reads them, in fp32."""
    tensors, values = load_file(Path(base, "model.safetensors")), {}
    for key in [key for key in tensors if f"{key}.absmax" in tensors]:
        parts = {name: tensor for name, tensor in tensors.items() if name.startswith(f"{key}.")}
        state = bitsandbytes().QuantState.from_dict(parts, torch.device("cpu"))
        state.dtype = torch.float32
        values[key] = bitsandbytes().dequantize_4bit(tensors[key], state)
    return values


def opened(base, *overrides, weights=True):
    job = load_job({"model": {"path": base}, "data": {"train": "unread.jsonl"}}, [LORA, *overrides])
    source, _ = source_of(job, weights)
    return source, tuning_method_for(job, source)


def largest_error(base, *overrides):
    """Returns the largest relative distance of a layer that trains from the same layer of the published base."""
    model = load_for_inference(*opened(base, *overrides), torch.float32, torch.device("cpu"))
    errors = []
    for key, expected in published_values(base).items():
        layer = model.get_submodule(key.removesuffix(".weight"))
        weight = getattr(layer, "base_layer", layer).weight
        weight = weight.T if model.config.model_type == "gpt2" else weight
        errors.append(((weight - expected).norm() / expected.norm()).item())
    return max(errors)


@pytest.mark.parametrize(
    ("family", "options", "tolerance"),
    [
        ("llama", {}, 0),
        ("gpt2", {"bnb_4bit_quant_storage": torch.bfloat16}, 0),
        ("llama", {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]}, 0),
        ("llama", {"llm_int8_skip_modules": ["model.layers.1.mlp"]}, BF16_ROUNDING),
        ("llama", {"bnb_4bit_use_double_quant": True}, BF16_ROUNDING),
    ],
    ids=["nf4", "conv1d", "skipped-layers", "quantised-head", "double-quantisation"],
)
def test_a_base_that_is_accepted_keeps_its_values(tmp_path, family, options, tolerance):
    base = publish(tmp_path, family, **options)
    refuse_changed_4bit_base(*opened(base, QLORA))
    assert largest_error(base, QLORA) <= tolerance


@pytest.mark.parametrize(
    ("make", "difference"),
    [
        (lambda path: publish(path, bnb_4bit_quant_type="fp4"), "is published in FP4"),
        (lambda path: store_again(publish(path), [LAYER], quant_type="fp4"), f"has {LAYER} in FP4"),
        (lambda path: store_again(publish(path), [LAYER], quant_type="nf4", blocksize=128), "in blocks of 128"),
        (
            lambda path: store_again(publish(path), [LAYER], quant_type="nf4", blocksize=256, compress_statistics=True),
            "in blocks of 256",
        ),
    ],
    ids=["fp4", "one-layer-in-fp4", "blocks-of-128", "double-quantised-blocks-of-256"],
)
def test_a_base_whose_values_would_change_is_refused_and_the_advice_works(tmp_path, make, difference):
    base = make(tmp_path)
    assert largest_error(base, QLORA) > 0.01
    with pytest.raises(JobError, match=f"model.quantize: .*{difference}, and .*; remove model.quantize"):
        refuse_changed_4bit_base(*opened(base, QLORA))

    refuse_changed_4bit_base(*opened(base))
    assert largest_error(base) <= BF16_ROUNDING
    refuse_changed_4bit_base(*opened(str(tmp_path / "plain"), QLORA))


def test_an_unquantised_layer_that_the_config_does_not_list_is_refused(tmp_path):
    base = store_again(publish(tmp_path), [LAYER])
    with pytest.raises(JobError, match=f"has {LAYER} unquantised"):
        refuse_changed_4bit_base(*opened(base, QLORA))
    refuse_changed_4bit_base(*opened(base, QLORA, "model.lora.also_train=[up_proj]"))


def test_experts_are_held_in_4_bits_only_if_the_base_has_them_so(tmp_path):
    base = publish(tmp_path, "qwen3-moe")
    refuse_changed_4bit_base(*opened(base, QLORA))
    with pytest.raises(JobError, match=r"has model\.layers\.0\.mlp\.experts\S* unquantised"):
        refuse_changed_4bit_base(*opened(base, QLORA, "model.lora.experts=true"))

    # Releases of transformers before 5 stored each expert as three quantised linear layers.
    config = Path(base, "config.json").read_text()
    shutil.copytree(tmp_path / "plain", base, dirs_exist_ok=True)
    Path(base, "config.json").write_text(config)
    keys = [key for key in load_file(Path(base, "model.safetensors")) if key.endswith("proj.weight")]
    store_again(base, keys, quant_type="nf4", blocksize=64)
    refuse_changed_4bit_base(*opened(base, QLORA, "model.lora.experts=true"))


def test_fp4_is_refused_from_the_config_alone_where_it_is_the_default(tmp_path):
    base = publish(tmp_path)
    Path(base, "model.safetensors").unlink()
    refuse_changed_4bit_base(*opened(base, QLORA, weights=False))

    config = json.loads(Path(base, "config.json").read_text())
    del config["quantization_config"]["bnb_4bit_quant_type"]
    Path(base, "config.json").write_text(json.dumps(config))
    with pytest.raises(JobError, match="is published in FP4"):
        refuse_changed_4bit_base(*opened(base, QLORA, weights=False))


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_qlora_is_suggested_only_where_it_is_accepted(tmp_path, kind):
    source, _ = opened(publish(tmp_path, bnb_4bit_quant_type=kind))
    assert ("set model.quantize: nf4" in quantized_base_note(source, is_qlora=False)) == (kind == "nf4")


def test_a_new_run_is_refused_and_one_that_began_on_fp4_continues_and_exports(tmp_path, monkeypatch):
    rows = token_rows()
    job = job_dict(tmp_path, publish(tmp_path, bnb_4bit_quant_type="fp4"), rows)
    settings = [LORA, QLORA, "train.steps=2", f"data.eval={job['data']['train']}", "export.dtype=fp32"]
    with pytest.raises(JobError, match="is published in FP4"):
        spec_of(job, *settings)

    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("raytrain_app.prepare.run.refuse_changed_4bit_base", lambda *_: None)
        train_on(1, job, *settings, task=StopAfter(1))
    run = train_on(1, job, *settings)
    assert "Resuming after step 1" in run.notices and "which QLoRA rounds to NF4" in run.notices
    exported = reference.loss(reference.load(run.folder / "model"), rows).item()
    assert exported == pytest.approx(run.metrics["eval_loss"], rel=1e-5)


def test_the_sizes_of_a_hub_model_come_from_its_cache_or_from_a_part_of_the_file(tmp_path, monkeypatch):
    file = Path(publish(tmp_path), "model.safetensors")
    expected = {key: headers.TensorSize(each.numel(), each.nbytes) for key, each in load_file(file).items()}
    files = HubFiles("owner/model", (), (file.name,), "", "0" * 40)

    def serve_header(name, filename, revision):
        assert (name, filename, revision) == (files.location, file.name, files.revision)
        return hf.parse_local_safetensors_file_metadata(file)

    monkeypatch.setattr(hf, "parse_safetensors_file_metadata", serve_header)
    assert headers.tensor_sizes(files) == expected
    monkeypatch.setattr(hf, "parse_safetensors_file_metadata", None)
    monkeypatch.setattr(hf, "try_to_load_from_cache", lambda *_, revision: str(file))
    assert headers.tensor_sizes(files) == expected


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", b"\x10" + bytes(7) + b'{"cut'])
def test_a_damaged_header_is_a_job_error(tmp_path, content):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(JobError, match=r"model\.path: can't read model\.safetensors"):
        headers.tensor_sizes(Files(str(tmp_path), (), ("model.safetensors",), ""))
