"""`predict` and `evaluate` of any model and of a run's base, in the caller's process, against plain `transformers`."""

import json
import os
import shutil
import signal
from pathlib import Path
from unittest.mock import patch

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as tf

from raytrain_app import JobError, RunError, evaluate, predict
from raytrain_app.backends.tasks import start_worker
from raytrain_app.generation.workers import WorkersGenerator
from raytrain_app.launch.ray.local.session import LocalRay
from raytrain_app.parallel.sharding import local_shard
from raytrain_app.prepare.run import prepare_run
from raytrain_app.prepare.used_model.named import open_used_model
from tests.support import images, reference
from tests.support.commands import raytrain
from tests.support.jobs import LORA, read_lines, token_rows, train_on, write_rows
from tests.support.ranks import on_ranks

QUESTIONS = ["sky?", "the grass at night?", "who asks?"]
SHORT = "eval.max_new_tokens=6"
TEXTS = [{"text": text} for text in QUESTIONS]


@pytest.fixture(autouse=True)
def _no_ray():
    with patch.object(LocalRay, "_start_child", side_effect=AssertionError("Ray was started")):
        yield


@pytest.fixture
def predicted(tmp_path):
    def run(model, rows, *overrides, **options):
        settings = ["train.precision=fp32", *overrides]
        if not Path(model, "job.yaml").exists():
            settings.append(f"storage={tmp_path}/storage")
        assert predict(model, rows, tmp_path / "out.jsonl", settings, **options) == len(rows)
        return read_lines(tmp_path / "out.jsonl")

    return run


def predictions(rows):
    return [row["prediction"] for row in rows]


def plain_replies(model, folder, template="{}", system=()):
    tokenizer, replies = tf.AutoTokenizer.from_pretrained(folder), []
    for question in QUESTIONS:
        chat = [*system, {"role": "user", "content": template.format(question)}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**prompt, max_new_tokens=6, do_sample=False)[0, prompt.input_ids.shape[1] :]
        replies.append(tokenizer.decode(output, skip_special_tokens=True).strip())
    assert len(set(replies)) > 1
    return replies


def with_adapter(model, folder, **settings):
    """Saves an adapter as peft's own trainer would."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=7, target_modules=["q_proj", "v_proj"], **settings)
    adapted = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.3 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted


def test_a_folder_a_uri_and_another_trainers_adapter_give_their_own_replies_and_loss(tiny, predicted, tmp_path):
    base, rows = tiny("llama"), token_rows()
    asked = [{"prompt": question} for question in QUESTIONS]
    settings = {"data.eval": write_rows(tmp_path / "eval.jsonl", rows), "storage": tmp_path, "train.precision": "fp32"}
    model = reference.load(base).eval()
    before = (torch.get_num_threads(), torch.get_rng_state().tolist(), dict(os.environ))
    own = predictions(predicted(base, asked, SHORT, "parallel.threads=2"))
    assert before == (torch.get_num_threads(), torch.get_rng_state().tolist(), dict(os.environ))
    assert own == plain_replies(model, base) and not dist.is_initialized()
    loss = evaluate(f"file://{base}", settings | {"parallel.offload": True}).metrics["eval_loss"]
    assert loss == pytest.approx(reference.loss(model, rows).item(), rel=1e-5)

    adapted = with_adapter(model, tmp_path / "adapter", task_type="CAUSAL_LM", modules_to_save=["norm"], use_dora=True)
    assert predictions(predicted(tmp_path / "adapter", asked, SHORT)) == plain_replies(adapted, base) != own
    loss = evaluate(tmp_path / "adapter", settings | {"parallel.offload": True}).metrics["eval_loss"]
    assert loss == pytest.approx(reference.loss(adapted, rows).item(), rel=1e-5)


def test_the_base_is_asked_as_the_run_was_and_an_export_keeps_its_system_prompt(fitted, tiny, predicted):
    system = [{"role": "system", "content": "be brief"}]
    asked = [{"q": question} for question in QUESTIONS]
    of_base = plain_replies(reference.load(tiny("llama")), tiny("llama"), "Q: {}", system)
    assert predictions(predicted(fitted, asked, SHORT, base=True)) == of_base
    trained = plain_replies(reference.load(fitted / "model"), fitted / "model", "Q: {}", system)
    assert predictions(predicted(fitted / "model", asked, SHORT, "data.prompt=Q: {q}")) == trained != of_base


def held_by(spec, host):
    parameters = list(start_worker(spec, host).engine.root.parameters())
    return {(each.dtype, each.requires_grad) for each in parameters}, sum(
        local_shard(each).nbytes for each in parameters
    )


def test_a_lora_runs_models_are_scored_as_themselves_and_held_frozen_in_two_bytes(job_for, tmp_path):
    job = job_for("llama")
    rows = read_lines(job["data"]["train"])
    run = train_on(1, job, LORA, "train.steps=3", "train.learning_rate=0.02", "export.dtype=bf16").folder
    settings = [f"data.eval={job['data']['train']}", f"storage={tmp_path}", "train.precision=fp32"]
    base = reference.load(job["model"]["path"])
    parameters = base.num_parameters()
    expected = reference.loss(base, rows).item()
    assert evaluate(run, settings, base=True).metrics["eval_loss"] == pytest.approx(expected, rel=1e-5)
    expected = reference.loss(peft.PeftModel.from_pretrained(base, run / "adapter"), rows).item()
    assert evaluate(run / "adapter", settings).metrics["eval_loss"] == pytest.approx(expected, rel=1e-5)

    for name, expected in ((run, parameters), (run / "adapter", base.num_parameters())):
        model = open_used_model(str(name), overrides=settings)
        in_bf16 = model.job_of_export([*settings, "train.precision=bf16"])
        ((kinds, held),) = on_ranks(1, held_by, prepare_run(in_bf16, model.folder, print, training=False))
        assert kinds == {(torch.bfloat16, False)} and held == 2 * expected


def test_a_classifier_and_a_reward_model_are_known_by_their_heads(tiny, tiny_base, predicted, tmp_path):
    def saved(base, name, **settings):
        torch.manual_seed(0)
        model = tf.AutoModelForSequenceClassification.from_pretrained(base, pad_token_id=0, **settings).eval()
        model.save_pretrained(tmp_path / name)
        tf.AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path / name)
        return model

    names = ["sea", "air", "land"]
    model = saved(tiny_base("bert"), "classifier", id2label=dict(enumerate(names)))
    probabilities, classes = images.class_logits(model, TEXTS, tmp_path / "classifier").softmax(-1).max(-1)
    rows = predicted(tmp_path / "classifier", TEXTS)
    assert predictions(rows) == [names[index] for index in classes]
    assert [row["prediction_probability"] for row in rows] == pytest.approx(probabilities.tolist(), abs=1e-5)
    with pytest.raises(JobError, match="is a classifier, and this would give it another head"):
        predicted(tmp_path / "classifier", TEXTS, "objective.labels=[a, b]")

    model = saved(tiny_base("bert"), "regression", num_labels=1, problem_type="regression")
    expected = images.class_logits(model, TEXTS, tmp_path / "regression")[:, 0].tolist()
    assert predictions(predicted(tmp_path / "regression", TEXTS)) == pytest.approx(expected, abs=1e-5)

    model = saved(tiny("llama"), "reward", num_labels=1)
    pair = {"prompt_ids": [5, 6, 7], "chosen_ids": [8, 9], "rejected_ids": [10]}
    (row,) = predicted(tmp_path / "reward", [pair])
    assert row["prediction_chosen"] == pytest.approx(model(torch.tensor([[5, 6, 7, 8, 9]])).logits.item(), abs=1e-5)

    model = saved(tiny("llama"), "unused", num_labels=3)
    adapted = with_adapter(model, tmp_path / "adapter", task_type="SEQ_CLS")
    with pytest.raises(JobError, match=r"has 3 classes, and does not name them; add a labels.json"):
        predicted(tmp_path / "adapter", TEXTS)
    (tmp_path / "adapter/labels.json").write_text(json.dumps({"id2label": dict(enumerate(names))}))
    expected = images.class_logits(adapted, TEXTS, tiny("llama")).softmax(-1).amax(-1).tolist()
    rows = predicted(tmp_path / "adapter", TEXTS)
    assert [row["prediction_probability"] for row in rows] == pytest.approx(expected, abs=1e-5)


def test_what_cannot_be_used_is_refused_with_a_fix(tiny, predicted, tmp_path):
    with_adapter(reference.load(tiny("llama")), tmp_path / "partial", layers_to_transform=[0])
    for model, overrides, options, message in [
        (tmp_path / "absent", [], {}, "there is no run here. As a model, .* is not a folder"),
        (tmp_path, [], {}, "there is no run or model here"),
        (tiny("llama"), [], {"base": True}, "--base: there is no run in"),
        (tiny("llama"), ["objective=reward"], {}, "is a language model, and this would give it another head"),
        (tmp_path / "partial", [], {}, r"layers_to_transform is \[0\]; merge it"),
    ]:
        with pytest.raises(JobError, match=message):
            predicted(model, TEXTS, *overrides, **options)
    with pytest.raises(JobError, match=r"data.eval: there is no eval data"):
        evaluate(tiny("llama"))


def test_a_lone_worker_fails_retries_and_is_interrupted_as_rays_is(tiny, predicted, capsys):
    def failing(effect, *overrides):
        with patch.object(WorkersGenerator, "generate", side_effect=effect):
            predicted(tiny("llama"), TEXTS, *overrides)

    with pytest.raises(RunError, match=r"Worker 0 ran out of memory. To use less"):
        failing(MemoryError())
    with pytest.raises(RunError, match=r"Worker 0 failed: KeyError: 'odd'. See ") as failure:
        failing(KeyError("odd"))
    assert "Traceback" in Path(str(failure.value).rpartition("See ")[2]).read_text()
    with pytest.raises(RunError, match=r"parallel.retries \(1\) is used up"):
        failing(RuntimeError("CUDA error: unspecified launch failure"), "parallel.retries=1")
    assert "Retry 1 of 1" in capsys.readouterr().err
    with pytest.raises(KeyboardInterrupt):
        failing(lambda *_: signal.raise_signal(signal.SIGTERM))
    assert not dist.is_initialized()


@pytest.mark.release
def test_the_commands_import_no_ray_and_take_a_hub_name(fitted, tmp_path):
    def without_ray(*arguments):
        done = raytrain(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert done.returncode == 0 and "torch" in imported and "ray" not in imported, done.stderr[-2000:]
        return json.loads(done.stdout), done.stderr

    name, prompt = "google-t5/t5-small", "translate English to German: Thank you."
    tokenizer = tf.AutoTokenizer.from_pretrained(name)
    reply = tf.AutoModelForSeq2SeqLM.from_pretrained(name).generate(**tokenizer(prompt, return_tensors="pt"))[0]
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt}])
    output = tmp_path / "out.jsonl"
    _, said = without_ray("predict", name, rows, "--output", output, f"storage={tmp_path}")
    assert (
        predictions(read_lines(output)) == [tokenizer.decode(reply, skip_special_tokens=True)]
        and "predicted 1/1" in said
    )
    run = shutil.copytree(fitted, tmp_path / "run")
    scored = write_rows(tmp_path / "scored.jsonl", [{"q": "sky?", "a": "blue"}])
    trained, base = (without_ray("evaluate", run, f"data.eval={scored}", *flags)[0] for flags in ([], ["--base"]))
    assert trained["eval_loss"] < 0.2 * base["eval_loss"]


@pytest.mark.release
def test_several_workers_score_a_model_without_a_run_on_ray(tiny, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", token_rows())
    settings = [f"data.eval={rows}", f"storage={tmp_path}/runs", "train.precision=fp32", "parallel.workers=2"]
    done = raytrain("evaluate", tiny("llama"), *settings)
    expected = reference.loss(reference.load(tiny("llama")), token_rows()).item()
    assert "2 cpu workers" in done.stderr and json.loads(done.stdout)["eval_loss"] == pytest.approx(expected, rel=1e-5)
