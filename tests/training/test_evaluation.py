"""Generated replies, and what can be done with a finished run."""

import json
from pathlib import Path

import pytest
import torch
import transformers as tf
from peft import PeftModel

from raytrain_app import JobError
from raytrain_app.backends.tasks import run_evaluation
from raytrain_app.prepare.run import prepare_run
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.tools.inference.local_model import LocalModel
from tests.support import reference
from tests.support.jobs import LORA, job_dict, read_lines, train_on, write_rows
from tests.support.models import save_model
from tests.support.ranks import on_ranks

PAIRS = [
    ("sky?", "blue"),
    ("what colour is the sky at night?", "red, or green, or blue, or red at night"),
    ("and the grass?", "green"),
    ("who asks?", "the user asks the assistant"),
    ("the answer?", "is red"),
]
ROWS = [{"q": question, "a": answer} for question, answer in PAIRS]


@pytest.fixture
def job_with_eval(scoring_leaks, job_for, tmp_path):
    def job_with_eval(family):
        job = job_for(family, rows=ROWS)
        held_out = write_rows(tmp_path / "eval.jsonl", [{"q": "sky?", "a": "azure"}, *ROWS])
        job["data"] |= {"eval": held_out, "prompt": "Q: {q}\n", "completion": "{a}"}
        job["eval"] = {"metrics": ["exact_match", "rouge", "bleu"], "max_new_tokens": 24, "batch_size": 2}
        return job

    return job_with_eval


def evaluated_on(workers, finished, *overrides):
    job = finished.job_of_export(["train.precision=fp32", f"parallel.workers={workers}", *overrides])
    return on_ranks(workers, run_evaluation, prepare_run(job, finished.folder, print, training=False))[0]


def plain_reply(model, tokenizer, prompt, new_tokens):
    inputs = tokenizer(prompt, return_tensors="pt", add_special_tokens=False)
    with torch.no_grad():
        output = model.generate(
            inputs.input_ids, attention_mask=inputs.attention_mask, max_new_tokens=new_tokens, do_sample=False
        )
    reply = output[0, 1 if model.config.is_encoder_decoder else inputs.input_ids.shape[1] :]
    return tokenizer.decode(reply, skip_special_tokens=True).strip()


@pytest.mark.cases(ci=2)
@pytest.mark.parametrize(("family", "context"), [("llama", 2), ("gpt2", 1), ("t5", 2), ("gemma2", 1), ("mamba", 2)])
def test_replies_of_unequal_length_on_four_ranks_are_plain_transformers_own(job_with_eval, family, context):
    run = train_on(1, job_with_eval(family), "train.steps=25", "train.learning_rate=1e-2", "eval.metrics=[]")
    asked = [f"parallel.context={context}", "eval.metrics=[exact_match]"]
    generations = evaluated_on(4, FinishedRun.open(str(run.folder)), *asked).generations

    model, tokenizer = reference.load(run.folder / "model"), tf.AutoTokenizer.from_pretrained(run.folder / "model")
    assert [each.references for each in generations] == [["azure", "blue"], *([a] for _, a in PAIRS[1:])]
    assert all(q in each.prompt and a not in each.prompt for (q, a), each in zip(PAIRS, generations, strict=True))
    replies = [each.text for each in generations]
    assert any(replies) and replies == [plain_reply(model, tokenizer, each.prompt, 24) for each in generations]


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", ["data.system=be brief"]), ("gpt2", []), ("t5", [])],
)
def test_an_overfitted_model_stops_scores_100_and_answers_the_same_afterwards(job_with_eval, family, settings):
    run = train_on(1, job_with_eval(family), "train.steps=120", "train.learning_rate=5e-3", *settings)
    assert run.metrics["initial_eval_exact_match"] == 0
    assert [run.metrics[f"eval_{name}"] for name in ("exact_match", "rougeL", "bleu")] == pytest.approx([100] * 3)

    finished = FinishedRun.open(str(run.folder))
    assert [LocalModel(finished).answer(q, 24) for q, _ in PAIRS[:2]] == [a for _, a in PAIRS[:2]]
    assert LocalModel(finished, base=True).answer("sky?", 24) != "blue"


@pytest.mark.cases(fast=1, ci=2)
@pytest.mark.parametrize("settings", [[], [LORA], [LORA, "export.merge=false", 'model.add_tokens=["sky?"]']])
def test_a_finished_run_evaluates_and_answers_as_it_did_at_its_end(job_with_eval, settings):
    training = ["parallel.context=2", "train.steps=5", "train.learning_rate=1e-2", "eval.max_new_tokens=8"]
    run = train_on(2, job_with_eval("llama"), *training, *settings)
    finished = FinishedRun.open(str(run.folder))
    assert evaluated_on(1, finished).metrics == pytest.approx(
        {name: value for name, value in run.metrics.items() if name.startswith("eval_")}, rel=1e-5
    )
    assert LocalModel(finished).answer("sky?", 8) == read_lines(run.folder / "generations.jsonl")[0]["text"]


@pytest.mark.parametrize(("family", "settings"), [("llama", [LORA, "export.merge=false"]), ("bart", [])])
def test_replies_take_the_likeliest_token_whatever_the_generation_config_asks_for(tmp_path, family, settings):
    base = Path(save_model(tmp_path / "base", family))
    asked = {"min_length": 40, "no_repeat_ngram_size": 1, "forced_bos_token_id": 9, "forced_eos_token_id": 8}
    file = base / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | asked | {"_from_model_config": False}))
    job = job_dict(tmp_path, str(base), [{"prompt": "sky?", "completion": "blue blue blue blue"}])
    evaluation = [f"data.eval={job['data']['train']}", "eval={metrics: [exact_match], max_new_tokens: 3}"]
    run = train_on(1, job, *evaluation, "train.steps=10", "train.learning_rate=1e-2", *settings)

    (generation,) = read_lines(run.folder / "generations.jsonl")
    tokenizer = tf.AutoTokenizer.from_pretrained(base)
    model = PeftModel.from_pretrained(reference.load(base), run.folder / "adapter") if settings else None
    model = model or reference.load(run.folder / "model")
    prompt, reply = tokenizer(generation["prompt"]).input_ids, []
    for _ in range(3):
        row = {"input_ids": prompt, "labels": [*reply, 0]} if family == "bart" else {"input_ids": [*prompt, *reply, 0]}
        reply.append(reference.logits_and_labels(model, row)[0][-1].argmax().item())
    expected = tokenizer.decode(reply).strip()
    assert generation["text"] == LocalModel(FinishedRun.open(str(run.folder))).answer("sky?", 3) == expected
    exported = json.loads(next(run.folder.glob("*/generation_config.json")).read_text())
    assert asked.keys().isdisjoint(exported)


def test_replies_end_where_learned_positions_do(job_for):
    job = job_for("gpt2", [(125, 2), (5, 2)])
    run = train_on(2, job, f"data.eval={job['data']['train']}", "eval={metrics: [exact_match], max_new_tokens: 9}")
    model, tokenizer = reference.load(run.folder / "model"), tf.AutoTokenizer.from_pretrained(run.folder / "model")
    rows, generations = read_lines(job["data"]["train"]), read_lines(run.folder / "generations.jsonl")
    for row, generation, room in zip(rows, generations, (3, 9), strict=True):
        output = model.generate(torch.tensor([row["input_ids"][:-2]]), max_new_tokens=room, do_sample=False)
        assert generation["text"] == tokenizer.decode(output[0, -room:], skip_special_tokens=True).strip()


def test_a_prompt_of_several_columns_is_asked_as_json(job_for):
    rows = [{"q": "sky?", "when": "night", "a": "red"}, {"q": "sky?", "when": "day", "a": "blue"}]
    settings = ["data.prompt={q} {when}", "data.completion={a}", "train.steps=30", "train.learning_rate=1e-2"]
    generator = LocalModel(FinishedRun.open(str(train_on(1, job_for("llama", rows=rows), *settings).folder)))
    asked = [json.dumps({"when": row["when"], "q": row["q"]}) for row in rows]
    assert [generator.answer(prompt, 5) for prompt in asked] == ["red", "blue"]
    with pytest.raises(JobError, match=r'give a JSON object: \{"q": "...", "when": "..."\}'):
        generator.answer("sky?", 3)
