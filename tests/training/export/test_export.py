"""What is exported is what was trained, to plain transformers and peft."""

import json
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
import transformers as tf
import yaml
from peft import PeftModel
from safetensors.torch import load_file, save_file

from raytrain_app import JobError
from raytrain_app.training.export import safetensors_writer
from tests.support import reference
from tests.support.jobs import LORA, assert_step_is_exact, job_dict, read_lines, spec_of, token_rows, train_on
from tests.support.models import CHATML, VOCABULARY, auto_class, save_model

CHATS = [{"prompt": "what colour is the sky", "completion": "blue"}, {"prompt": "and at night", "completion": "red"}]


def trained_and_evaluated(job, *settings, workers=2):
    """The run's last eval loss is the trained model's own, measured on the workers."""
    return train_on(
        workers, job, f"data.eval={job['data']['train']}", "train.steps=3", "train.learning_rate=1e-2", *settings
    )


def load_whole(folder):
    kind = auto_class(tf.AutoConfig.from_pretrained(folder))
    model, report = kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


def read_json(path):
    return json.loads(Path(path).read_text())


@pytest.mark.cases(fast=2, ci=6)
@pytest.mark.parametrize("method", [[], [LORA]], ids=["full", "lora"])
@pytest.mark.parametrize(
    "family", ["llama", "gpt2", "t5", "flan-t5", "gpt-neox", "mixtral", "qwen2-moe", "mamba", "bart"]
)
def test_the_export_is_the_trained_model_under_the_bases_keys(job_for, family, method):
    job = job_for(family)
    if method and family == "mamba":
        method = [LORA, "model.lora.targets=[in_proj, x_proj]"]
    workers = 4 if family == "llama" else 1 if method else 2  # four have replicas, and an adapter is alike in all
    run = trained_and_evaluated(job, f"parallel.shard={min(workers, 2)}", *method, workers=workers)

    base, rows = job["model"]["path"], read_lines(job["data"]["train"])
    models = [load_whole(run.folder / "model")]
    if method:
        models.append(PeftModel.from_pretrained(reference.load(base), run.folder / "adapter"))
    assert run.metrics["eval_loss"] < run.metrics["initial_eval_loss"] - 1e-3
    for model in models:
        assert reference.loss(model, rows).item() == pytest.approx(run.metrics["eval_loss"], rel=1e-5)
    assert load_file(run.folder / "model/model.safetensors").keys() == load_file(f"{base}/model.safetensors").keys()
    assert read_json(run.folder / "model/config.json") == read_json(f"{base}/config.json")


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize(("family", "tied"), [("t5", True), ("flan-t5", False)])
def test_t5_keeps_its_tying_and_scaling_from_a_config_as_the_hub_has_it(tiny, tmp_path, family, tied):
    base = shutil.copytree(tiny(family), tmp_path / "base")
    config = read_json(base / "config.json")
    del config["scale_decoder_outputs"]
    (base / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": tied}))
    weights = load_file(base / "model.safetensors")
    copies = {f"{side}coder.embed_tokens.weight": weights["shared.weight"].clone() for side in ("en", "de")}
    save_file(weights | copies, base / "model.safetensors", {"format": "pt"})
    rows = token_rows(pair=True)
    run = trained_and_evaluated(job_dict(tmp_path, str(base), rows))

    model = load_whole(run.folder / "model")
    exported = load_file(run.folder / "model/model.safetensors")
    assert exported.keys() == (weights | copies).keys()
    assert all(torch.equal(exported[key], exported["shared.weight"]) for key in copies)
    assert (model.lm_head.weight is model.shared.weight) == model.config.scale_decoder_outputs == tied
    assert run.metrics["initial_eval_loss"] == pytest.approx(
        reference.loss(reference.load(base), rows).item(), rel=1e-5
    )
    assert run.metrics["eval_loss"] == pytest.approx(reference.loss(model, rows).item(), rel=1e-5)


_OPEN_ELSEWHERE = """
import sys, torch, transformers as tf
model, report = tf.AutoModelForCausalLM.from_pretrained(sys.argv[1], output_loading_info=True)
tokenizer = tf.AutoTokenizer.from_pretrained(sys.argv[1])
assert not any(report.values()) and model.dtype == torch.bfloat16
prompt = [{"role": "user", "content": "what colour is the sky"}]
inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt", return_dict=True)
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0, inputs.input_ids.shape[1]:]))
assert not any(name.startswith("raytrain") for name in sys.modules)
"""


@pytest.mark.release
def test_an_old_style_bf16_model_keeps_its_config_and_stops_in_a_process_without_raytrain(tmp_path):
    base = Path(save_model(tmp_path / "base", "llama", dtype=torch.bfloat16))
    config = {
        key: value for key, value in read_json(base / "config.json").items() if key not in ("rope_parameters", "dtype")
    }
    config |= {"torch_dtype": "bfloat16", "rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
    (base / "config.json").write_text(json.dumps(config))
    run = train_on(1, job_dict(tmp_path, str(base), CHATS), "train.steps=40", "train.learning_rate=1e-2")

    assert read_json(run.folder / "model/config.json") == config
    assert read_json(run.folder / "model/generation_config.json")["eos_token_id"] == [2, 4]
    assert tf.AutoTokenizer.from_pretrained(run.folder / "model").chat_template == CHATML
    said = subprocess.run(
        [sys.executable, "-I", "-c", _OPEN_ELSEWHERE, run.folder / "model"], capture_output=True, text=True
    )
    assert said.stdout == "blue<|im_end|>\n", said.stderr


@pytest.mark.cases(ci=3)
@pytest.mark.parametrize(
    ("family", "method"),
    [*product(["llama", "llama-untied", "t5", "phi"], [[], [LORA]]), ("marian", [])],
    ids=lambda value: value if isinstance(value, str) else "lora" if value else "full",
)
def test_added_tokens_are_trained_and_agree_in_every_export(job_for, family, method):
    job = job_for(family, rows=[{"prompt": "<a> is the sky", "completion": "blue <b>"}, *CHATS])
    run = trained_and_evaluated(job, 'model.add_tokens=["<a>", "<b>"]', *method, workers=4 if family == "llama" else 2)

    merged, base = load_whole(run.folder / "model"), reference.load(job["model"]["path"])
    tokenizer = tf.AutoTokenizer.from_pretrained(run.folder / "model")
    assert tokenizer("<a><b>", add_special_tokens=False).input_ids == [VOCABULARY, VOCABULARY + 1]
    start = base.get_input_embeddings().weight.mean(0)
    assert 1e-3 < (merged.get_input_embeddings().weight[VOCABULARY] - start).abs().max() < 0.05
    assert (merged.lm_head.weight is merged.get_input_embeddings().weight) == (family in ("llama", "t5", "marian"))
    rows = [{"input_ids": e.input_ids.tolist(), "labels": e.labels.tolist()} for e in _examples(job)]
    assert reference.loss(merged, rows).item() == pytest.approx(run.metrics["eval_loss"], rel=1e-5)
    if method:
        base.resize_token_embeddings(len(tokenizer))
        adapted = PeftModel.from_pretrained(base, run.folder / "adapter")
        torch.testing.assert_close(
            *(reference.logits_and_labels(m, rows[0])[0] for m in (adapted, merged)), atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize(("family", "cause"), [("flan-t5", "would tie"), ("marian", "can't load")])
def test_lora_with_added_tokens_is_refused_where_peft_would_get_them_wrong(job_for, family, cause):
    with pytest.raises(JobError, match=rf"model\.add_tokens: peft {cause}"):
        train_on(1, job_for(family), LORA, 'model.add_tokens=["<a>"]')


def _examples(job):
    return spec_of(job, 'model.add_tokens=["<a>", "<b>"]').train.take(range(3))


def test_a_merge_starts_from_the_checkpoint_not_from_the_workers_rounded_copy(job_for):
    job = job_for("gpt2")
    run = train_on(2, job, LORA, "train.precision=bf16", "train.learning_rate=1e-2")
    adapted = PeftModel.from_pretrained(reference.load(job["model"]["path"]), run.folder / "adapter")
    torch.testing.assert_close(load_whole(run.folder / "model").state_dict(), adapted.merge_and_unload().state_dict())


def test_export_settings(job_for):
    job = job_for("llama")
    settings = ["export.dtype=fp16", "model.config.rope_theta=77.0", "train.precision=auto", "name=half"]
    half = train_on(1, job, *settings).folder / "model"
    precision = yaml.safe_load((half.parent / "job.yaml").read_text())["train"]["precision"]
    assert precision != "auto" and f"| Precision | {precision} |" in (half / "README.md").read_text()
    assert {tensor.dtype for tensor in load_file(half / "model.safetensors").values()} == {torch.float16}
    config = tf.AutoConfig.from_pretrained(half)
    assert (config.dtype, config.rope_parameters["rope_theta"]) == (torch.float16, 77)
    unmerged = train_on(1, job, LORA, "export.merge=false", "name=unmerged").folder
    assert {path.name for path in unmerged.iterdir() if path.is_dir()} == {"adapter", "checkpoints", ".attempts"}


def test_a_large_export_is_split_into_files_that_transformers_and_raytrain_read(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_writer, "MAX_FILE_BYTES", 70_000)
    folder = shutil.copytree(tiny("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(f"{tiny('llama')}/model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"].bfloat16()
    safetensors_writer.write_model(folder, {k: v.to("meta") for k, v in tensors.items()}, iter(tensors.items()))

    assert len(list(folder.glob("model-*-of-*.safetensors"))) == 3
    loaded = load_whole(folder).state_dict()
    assert all(torch.equal(loaded[key], tensor.float()) for key, tensor in tensors.items())
    assert_step_is_exact(2, job_dict(tmp_path, str(folder), token_rows()))
