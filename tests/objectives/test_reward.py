"""A reward model's export and predictions, against plain `transformers` on the text that a server would score."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from raytrain_app import JobError
from raytrain_app.backends.tasks import run_evaluation
from raytrain_app.prepare.run import prepare_run
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.tools.inference.local_model import LocalModel
from raytrain_app.training.export.from_checkpoint import export_checkpoint
from tests.support.jobs import LORA, job_dict, spec_of, train_on, write_rows
from tests.support.models import save_model
from tests.support.ranks import on_ranks
from tests.tools.inference.test_predict import predicted

TEXTS = [("sky?", " blue", " green, or red"), ("who asks?", " the user", " the sky"), ("night?", " red at night", " a")]
ROWS = [{"prompt": prompt, "chosen": chosen, "rejected": rejected} for prompt, chosen, rejected in TEXTS]
SETTINGS = ["objective=reward", "train.steps=4", "train.learning_rate=0.01", "export.dtype=fp32"]


@torch.no_grad()
def served(model, tokenizer, prompt, reply):
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        tokens = tokenizer.apply_chat_template(chat).input_ids
    elif model.config.is_encoder_decoder:
        tokens = tokenizer(prompt).input_ids + tokenizer(reply).input_ids
    else:
        tokens = tokenizer(prompt + reply).input_ids
    return model.eval()(input_ids=torch.tensor([tokens])).logits.item()


@pytest.mark.cases(fast=1, ci=2)
@pytest.mark.parametrize(
    ("family", "method"),
    [("llama-untied", []), ("gpt2", [LORA]), ("t5", [LORA]), ("llama", [LORA, "export.merge=false"])],
)
def test_predictions_are_the_scores_that_transformers_and_peft_give(tiny, tmp_path, family, method):
    from peft import AutoPeftModelForSequenceClassification

    job = job_dict(tmp_path, tiny(family), ROWS)
    run = train_on(3, job, *SETTINGS, f"data.eval={job['data']['train']}", *method)
    rows = [*ROWS, {"prompt": "sky?", "completion": " red"}, {"prompt": "a", "chosen": " b", "rejected": " b"}]
    found = predicted(run.folder, write_rows(tmp_path / "new.jsonl", rows), tmp_path / "out.jsonl", workers=3)
    assert run.metrics["eval_accuracy"] == 1 and found[-1]["prediction"] == 0 and found[3]["prediction_chosen"] is None
    assert sum(row["prediction"] for row in found[:3]) / 3 == pytest.approx(run.metrics["eval_margin"], rel=1e-4)

    for name, auto in (
        ("model", AutoModelForSequenceClassification),
        ("adapter", AutoPeftModelForSequenceClassification),
    ):
        if (folder := run.folder / name).exists():
            model, tokenizer = auto.from_pretrained(folder, num_labels=1), AutoTokenizer.from_pretrained(folder)
            scores = [served(model, tokenizer, prompt, reply) for prompt, *replies in TEXTS for reply in replies]
            ours = [row[f"prediction_{side}"] for row in found[:3] for side in ("chosen", "rejected")]
            assert ours == pytest.approx(scores, abs=1e-4)
            assert found[3]["prediction"] == pytest.approx(served(model, tokenizer, "sky?", " red"), abs=1e-4)
            assert "ModelForSequenceClassification" in (folder / "README.md").read_text()


def test_a_text_that_ends_in_the_pad_token_is_scored_before_it(tmp_path):
    base = save_model(tmp_path / "base", "llama-untied", pad_token_id=2)
    rows = [{"chosen": f"{row['chosen']}</s>", "rejected": f"{row['rejected']}</s>"} for row in ROWS]
    job = job_dict(tmp_path, base, rows)
    run = train_on(1, job, *SETTINGS, f"data.eval={job['data']['train']}")
    model = AutoModelForSequenceClassification.from_pretrained(run.folder / "model")
    tokenizer = AutoTokenizer.from_pretrained(run.folder / "model")
    scores = [model(**tokenizer(text, return_tensors="pt")).logits.item() for row in rows for text in row.values()]
    assert run.metrics["eval_mean_reward"] == pytest.approx(sum(scores) / 6, abs=1e-5)
    assert run.metrics["eval_margin"] == pytest.approx((sum(scores[::2]) - sum(scores[1::2])) / 3, rel=1e-4)


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize("method", [[], [LORA]], ids=["full", "adapter"])
def test_it_starts_from_a_supervised_run_is_exported_again_and_trains_on(job_for, tmp_path, method):
    job, pairs = job_for("llama-untied"), write_rows(tmp_path / "pairs.jsonl", ROWS)
    earlier = train_on(1, job, "name=sft", "train.steps=1", *method)
    settings = [*SETTINGS, f"data.train={pairs}", f"data.eval={pairs}", *method]
    run = train_on(1, job, *settings, f"model.init_from={earlier.folder}")
    weights = load_file(run.folder / "model/model.safetensors")
    assert "lm_head.weight" not in weights and weights["score.weight"].shape == (1, 48)
    assert json.loads((run.folder / "model/config.json").read_text())["architectures"] == [
        "LlamaForSequenceClassification"
    ]
    export_checkpoint(str(run.folder), [], None, str(tmp_path / "again"), print)
    torch.testing.assert_close(load_file(tmp_path / "again/model/model.safetensors"), weights)

    finished = FinishedRun.open(str(run.folder))
    spec = prepare_run(finished.job_of_export(["train.precision=fp32"]), finished.folder, print, training=False)
    trained = pytest.approx(run.metrics["eval_margin"], rel=1e-4)
    assert on_ranks(1, run_evaluation, spec)[0].metrics["eval_margin"] == trained
    more = train_on(1, job, *settings, "name=more", f"model.init_from={run.folder}")
    assert more.metrics["initial_eval_margin"] == trained
    with pytest.raises(JobError, match="a reward model can't chat; use raytrain generate or predict"):
        LocalModel(finished, command="chat")
    with pytest.raises(JobError, match=r"model\.init_from: this is a reward model"):
        spec_of(job, "name=other", f"model.init_from={run.folder}", *method)


def test_a_family_without_a_sequence_classifier_is_refused(tiny, tmp_path):
    with pytest.raises(JobError, match="no sequence classifier for mamba models"):
        spec_of(job_dict(tmp_path, tiny("mamba"), ROWS), "objective=reward")
