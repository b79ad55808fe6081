"""An export holds all that the base held, under the base's names."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from raytrain_app.training.export.from_checkpoint import export_checkpoint
from tests.support import reference
from tests.support.faults import weights_of
from tests.support.jobs import LORA, job_dict, read_lines, token_rows, train_on
from tests.support.models import CHATML, VOCABULARY, tiny_tokenizer
from tests.training.export.test_export import CHATS, load_whole, read_json, trained_and_evaluated

UNBUILT = {
    "mtp.fc.weight": torch.arange(6.0).reshape(2, 3).bfloat16(),
    "model.layers.2.eh_proj.weight": torch.tensor([0.5, -2.0]).to(torch.float8_e4m3fn),
    "model.layers.0.self_attn.masked_bias": torch.tensor(-torch.inf),
}


def with_tensors(model, folder, extra):
    shutil.copytree(model, folder)
    weights = load_file(Path(model, "model.safetensors")) | extra
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return weights


@pytest.mark.parametrize("method", [[], [LORA]], ids=["full", "lora"])
def test_tensors_that_transformers_does_not_build_and_tied_copies_are_exported(tiny, tmp_path, method):
    head = load_file(f"{tiny('llama')}/model.safetensors")["model.embed_tokens.weight"]
    base = with_tensors(tiny("llama"), tmp_path / "base", UNBUILT | {"lm_head.weight": head})
    job = job_dict(tmp_path, str(tmp_path / "base"), token_rows())
    exported = weights_of(train_on(2, job, 'model.add_tokens=["<a>"]', *method).folder)

    assert exported.keys() == base.keys()
    for key, tensor in UNBUILT.items():
        assert exported[key].dtype == tensor.dtype and torch.equal(exported[key].float(), tensor.float())
    assert len(exported["lm_head.weight"]) == VOCABULARY + 1
    assert torch.equal(exported["lm_head.weight"], exported["model.embed_tokens.weight"])


def test_layers_that_the_job_removes_are_not_exported(tiny, tmp_path):
    base = with_tensors(tiny("llama"), tmp_path / "base", UNBUILT)
    job = job_dict(tmp_path, str(tmp_path / "base"), token_rows())
    exported = weights_of(train_on(1, job, "model.config.num_hidden_layers=1").folder)
    assert exported.keys() == {key for key in base if not key.startswith("model.layers.1.")}


def test_fused_experts_go_back_under_keys_that_lack_the_models_prefix(tiny, tmp_path):
    folder = shutil.copytree(tiny("mixtral"), tmp_path / "base")
    base = {key.removeprefix("model."): tensor for key, tensor in load_file(folder / "model.safetensors").items()}
    save_file(base, folder / "model.safetensors", {"format": "pt"})
    run = train_on(1, job_dict(tmp_path, str(folder), token_rows()), "train.learning_rate=0")
    torch.testing.assert_close(weights_of(run.folder), base, rtol=0, atol=0)


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize(
    ("family", "method"), [("pegasus", []), ("marian", []), ("marian", [LORA, 'model.add_tokens=["</s>"]'])]
)
def test_a_model_with_frozen_positions_trains_and_exports_from_a_checkpoint(job_for, tmp_path, family, method):
    job = job_for(family, [(3, 20), (1, 1), (17, 2)])
    run = trained_and_evaluated(job, *method)
    export_checkpoint(str(run.folder), [], None, str(tmp_path / "out"), print)

    base, rows = job["model"]["path"], read_lines(job["data"]["train"])
    for model, metric in (
        (reference.load(base), "initial_eval_loss"),
        (load_whole(tmp_path / "out/model"), "eval_loss"),
    ):
        assert reference.loss(model, rows).item() == pytest.approx(run.metrics[metric], rel=1e-5)
    assert weights_of(run.folder).keys() == load_file(f"{base}/model.safetensors").keys()
    torch.testing.assert_close(weights_of(tmp_path / "out"), weights_of(run.folder), rtol=0, atol=0)


@pytest.mark.cases(fast=1)
@pytest.mark.parametrize("as_uri", [False, True], ids=["folder", "uri"])
def test_named_chat_templates_are_kept(tiny, tmp_path, as_uri):
    base = shutil.copytree(tiny("llama"), tmp_path / "base")
    templates = {"default": CHATML, "tool_use": "tools: " + CHATML, "rag": "documents: " + CHATML}
    tiny_tokenizer(templates).save_pretrained(base)
    job = job_dict(tmp_path, base.as_uri() if as_uri else str(base), CHATS)
    kept = train_on(1, job, "name=kept").folder
    assert tf.AutoTokenizer.from_pretrained(kept / "model").chat_template == templates

    job["data"]["chat_template"] = own = "own: " + CHATML
    replaced = train_on(1, job, "name=replaced").folder
    assert tf.AutoTokenizer.from_pretrained(replaced / "model").chat_template == {
        "default": own,
        "rag": templates["rag"],
    }


def test_added_tokens_are_listed_in_the_files_that_llama_cpp_reads(tiny, tmp_path):
    base = shutil.copytree(tiny("llama"), tmp_path / "base")
    (base / "added_tokens.json").write_text(json.dumps({"<|im_end|>": 4}))
    folder = train_on(1, job_dict(tmp_path, str(base), CHATS), 'model.add_tokens=["<a>"]').folder / "model"

    assert read_json(folder / "added_tokens.json") == {"<|im_end|>": 4, "<a>": VOCABULARY}
    assert read_json(folder / "tokenizer.json")["added_tokens"][-1]["content"] == "<a>"
    assert tf.AutoTokenizer.from_pretrained(folder)("<a><|im_end|>").input_ids == [VOCABULARY, 4]
