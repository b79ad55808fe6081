"""Each row's loss and likelier label, against plain `transformers`, one row at a time."""

import shutil

import pytest
import torch
import transformers as tf

from raytrain_app import audit
from raytrain_app.tools.audit.losses import LossTask
from raytrain_app.tools.audit.preparing import prepare_audit
from raytrain_app.tools.audit.subject import Subject
from raytrain_app.tools.operating import cleaning
from tests.support import classifiers, preferences, reference
from tests.support.jobs import LORA, job_dict, read_lines, train_on, write_rows
from tests.support.models import save_model
from tests.support.ranks import on_ranks

EXACT = "export.dtype=fp32"


def judged_on(workers, subject, *overrides):
    opened = Subject.open(subject, [f"parallel.workers={workers}", "train.precision=fp32", *overrides])
    loss_pass = prepare_audit(opened, True, lambda _: None, map).loss_pass
    on_ranks(workers, LossTask(loss_pass.parts), loss_pass.spec)
    judged = [row for _, row in loss_pass.parts.read()]
    loss_pass.parts.folder.delete()  # or the next layout would reuse them
    return [row["loss"] for row in judged], [row["likelier_label"] for row in judged]


@pytest.mark.cases(fast=1, ci=2)
@pytest.mark.parametrize(
    ("family", "workers", "overrides"),
    [("llama", 3, [LORA]), ("llama", 1, []), ("llama", 4, ["parallel.context=2"]), ("t5", 3, []), ("t5", 1, [])],
)
def test_a_jobs_rows_have_the_loss_of_its_starting_model(job_for, family, workers, overrides):
    job = job_for(family)
    model = reference.load(job["model"]["path"])
    expected = [reference.loss(model, [row]).item() for row in read_lines(job["data"]["train"])]
    losses, labels = judged_on(workers, job, "train.micro_tokens=64", *overrides)
    assert losses == pytest.approx(expected, rel=1e-5) and not any(labels)


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize("kind", ["dpo", "simpo", "orpo", "reward"])
def test_a_runs_pairs_have_the_objectives_loss_and_swapped_ones_are_doubted(tiny, tmp_path, kind):
    rows = preferences.pair_rows()
    job = job_dict(tmp_path, tiny("llama"), rows) | {"objective": kind}
    run = train_on(1, job, EXACT, "train.steps=6", "train.learning_rate=0.01", "train.batch_size=7").folder
    rows[3] = rows[3] | {"chosen_ids": rows[3]["rejected_ids"], "rejected_ids": rows[3]["chosen_ids"]}
    files = [write_rows(tmp_path / name, part) for name, part in (("a.jsonl", rows[:2]), ("b.jsonl", rows[2:]))]
    auto = tf.AutoModelForSequenceClassification if kind == "reward" else tf.AutoModelForCausalLM
    model = auto.from_pretrained(run / "model", attn_implementation="eager").eval()
    start = reference.load(tiny("llama"))
    expected = [getattr(preferences, kind)(model, start, [row]).item() for row in rows]
    for workers in (1, 3):
        losses, labels = judged_on(workers, run, f"data.train={files}", f"data.eval={files[0]}")
        assert losses == pytest.approx(expected, rel=1e-3, abs=1e-5)
        assert labels == [None, None, None, "rejected", None, None, None]


@pytest.mark.release
def test_a_kto_row_has_its_loss_at_a_baseline_of_zero(tiny, tmp_path):
    rows = preferences.verdict_rows()
    job = job_dict(tmp_path, tiny("llama"), rows) | {"objective": "kto"}
    run = train_on(1, job, EXACT, "train.steps=2", "train.batch_size=4").folder
    model, start = reference.load(run / "model"), reference.load(tiny("llama"))
    expected = []
    for row in rows:
        ours, theirs = (
            preferences.log_probability(each, row["prompt_ids"], row["completion_ids"]) for each in (model, start)
        )
        expected.append(torch.sigmoid(0.1 * (theirs - ours) * (1 if row["label"] else -1)).item())
    assert judged_on(3, run)[0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.cases(fast=1, ci=2)
@pytest.mark.parametrize("problem_type", [classifiers.SINGLE, classifiers.REGRESSION, classifiers.MULTI])
def test_a_classifiers_rows_have_its_loss_and_its_own_class(tiny_base, tmp_path, problem_type):
    path = classifiers.save_classifier(tmp_path / "model", tiny_base("bert"), problem_type)
    job = classifiers.labelled_job(tmp_path, path, problem_type)
    rows = read_lines(job["data"]["train"])
    model = tf.AutoModelForSequenceClassification.from_pretrained(path).eval()
    losses, labels = judged_on(3, job)
    assert losses == pytest.approx([classifiers.own_loss(model, [row], path, None).item() for row in rows], rel=1e-5)
    tokenizer = tf.AutoTokenizer.from_pretrained(path)
    for row, label in zip(rows, labels, strict=True):
        logits = model(**tokenizer(row["sentence1"], row["sentence2"], return_tensors="pt")).logits[0]
        names = model.config.id2label
        if problem_type == classifiers.SINGLE:
            best = names[logits.argmax().item()]
            assert label == (None if best == row["label"] else best)
        elif problem_type == classifiers.MULTI:
            against = {name: logits[at].item() * (-1 if name in row["label"] else 1) for at, name in names.items()}
            worst = max(against, key=against.get)
            assert label == (sorted({*row["label"]} ^ {worst}) if against[worst] > 0 else None)
        else:
            assert label is None


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_ifd_is_a_rows_loss_over_that_of_its_reply_without_the_prompt(job_for, tmp_path, family):
    job = job_for(family, [(9, 31), (17, 2), (40, 13)])
    audit(job, ["train.precision=fp32"], output=tmp_path / "out.jsonl")
    model, expected = reference.load(job["model"]["path"]), []
    rows = read_lines(job["data"]["train"])
    for row in rows:
        cut = row["labels"].count(-100) - 3
        alone = row | {"input_ids": row["input_ids"][-1:]} if family == "t5" else {key: row[key][cut:] for key in row}
        expected.append((reference.loss(model, [row]) / reference.loss(model, [alone])).item())
    assert [row["ifd"] for row in read_lines(tmp_path / "out.jsonl")] == pytest.approx(expected, rel=1e-5)
    audit(job, ["train.precision=fp32"], cleaned=tmp_path / "clean.jsonl", max_ifd=sum(sorted(expected)[1:]) / 2)
    assert read_lines(tmp_path / "clean.jsonl") == [
        row for row, ifd in zip(rows, expected, strict=True) if ifd < max(expected)
    ]


def test_a_document_in_windows_has_one_loss(tiny, tmp_path):
    text = "the sky is blue or green or red at night and the user asks what colour the answer is"
    job = job_dict(tmp_path, tiny("llama"), [{"text": "blue sky"}, {"text": text}])
    audit(job, ["data.max_length=6", "train.precision=fp32"], output=tmp_path / "out.jsonl")
    tokenizer = tf.AutoTokenizer.from_pretrained(tiny("llama"))
    tokens = [*tokenizer(text).input_ids, tokenizer.eos_token_id]
    windows = [{"input_ids": tokens[start : start + 6]} for start in range(0, len(tokens) - 1, 5)]
    expected = reference.loss(reference.load(tiny("llama")), windows).item()
    assert len(windows) > 2 and read_lines(tmp_path / "out.jsonl")[1]["loss"] == pytest.approx(expected, rel=1e-5)


def test_kept_losses_serve_a_second_audit_but_not_another_model(tiny, tmp_path, job_for, capfd):
    job = job_for("llama")
    job["model"]["path"] = str(shutil.copytree(tiny("llama"), tmp_path / "model"))
    first = audit(job)
    assert "cpu worker" in capfd.readouterr().err
    assert audit(job) == first and "cpu worker" not in capfd.readouterr().err
    save_model(tmp_path / "model", "llama", seed=1)
    assert audit(job).loss_percentiles != first.loss_percentiles
    cleaning.delete(cleaning.find_leftovers(job["storage"], print), print)
    assert not list((tmp_path / "runs/.raytrain-audits").iterdir())
