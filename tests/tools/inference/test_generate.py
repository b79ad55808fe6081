"""`raytrain generate`: overrides, batches, cut replies, and models that generate no text."""

import json
import os
from unittest.mock import patch

import pytest
import torch
import transformers as tf
from typer.testing import CliRunner

from raytrain_app import JobError
from raytrain_app.cli.main import app
from raytrain_app.data.readers.standard_input import piped_batches
from raytrain_app.generation.local import LocalGenerator
from tests.support.images import image_rows
from tests.support.jobs import job_dict, train_on
from tests.tools.inference.conftest import PAIRS
from tests.tools.inference.test_predict import asking, plain

TEXTS = ["blue sky", "the user asks what colour the sky is", "red"]


def invoked(*arguments, lines=()):
    piped = "".join(f"{line}\n" for line in lines)
    return CliRunner().invoke(app, list(map(str, arguments)), piped, catch_exceptions=False)


def rows_of(*arguments):
    return list(map(json.loads, invoked("generate", *arguments, "--json").stdout.splitlines()))


def test_prompts_go_in_one_batch_and_get_plain_generates_replies(fitted):
    questions = ["sky?", "red 3?", "the user asks " * 9 + "?", "sky?", "grass?"]
    expected = plain(fitted, [asking(f"Q: {question}") for question in questions])
    with patch.object(LocalGenerator, "generate", autospec=True, side_effect=LocalGenerator.generate) as generate:
        assert [row["prediction"] for row in rows_of(fitted, *questions)] == expected
        assert invoked("generate", fitted, lines=questions).stdout == "".join(f"{reply}\n" for reply in expected)
    assert [len(call.args[1]) for call in generate.call_args_list] == [5, 5]


def test_a_piped_line_does_not_wait_for_the_next(monkeypatch):
    reading, writing = os.pipe()
    with os.fdopen(reading) as stdin, os.fdopen(writing, "w", buffering=1) as pipe:
        monkeypatch.setattr("sys.stdin", stdin)
        batches = piped_batches()
        pipe.write("one\n\n")
        assert next(batches) == ["one"]
        pipe.write("two\n\nthree\n")
        pipe.close()
        assert list(batches) == [["two", "three"]]


def test_overrides_are_used_and_never_answered(fitted):
    with patch("torch.set_num_threads") as set_threads:
        sampled = rows_of(fitted, "sky?", "sampling.temperature=9", "sky?", "parallel.threads=3")
    assert len(sampled) == 2 and len({"blue", *(row["prediction"] for row in sampled)}) == 3
    assert set_threads.call_args_list[0].args == (3,)
    for arguments, message in {
        ("generate", "temperature=0.7"): r"temperature: unknown key",
        ("generate", "parallel.workers=2"): "generate does not use it; .* raytrain predict or evaluate",
        ("generate", "--base", "model.vision=none"): "--base loads the model as the run did",
        ("chat", "parallel.device=xla"): "chat does not run on xla",
        ("chat", "eval.max_new_tokens=3", "--max-new-tokens=4"): "keep one of the two",
    }.items():
        with pytest.raises(JobError, match=message):
            invoked(arguments[0], fitted, *arguments[1:], lines=["sky?"])


def test_a_cut_reply_is_named_on_stderr(fitted):
    done = invoked("generate", fitted, "sky?", "grass?", "--max-new-tokens=4")
    whole, cut = done.stdout.splitlines()
    assert whole == "blue" and PAIRS["grass?"].startswith(cut) and cut != PAIRS["grass?"]
    note = "The reply was cut after 4 tokens; raise --max-new-tokens for more.\n"
    assert done.stderr == f"PROMPT 2: {note}"
    assert invoked("chat", fitted, "eval.max_new_tokens=4", lines=["sky?", "/clear", "grass?"]).stderr.count(note) == 1


@pytest.mark.parametrize("family", ["bert", "vit"])
def test_a_classifier_gives_the_pipelines_class(tiny_base, tmp_path, monkeypatch, family):
    monkeypatch.chdir(tmp_path)
    labelled = [{"note": text, "label": label} for text, label in zip(TEXTS, "aba", strict=True)]
    rows = image_rows(tmp_path, 3) if family == "vit" else labelled
    job = job_dict(tmp_path, tiny_base(family), rows) | {"objective": "classify"}
    template = [] if family == "vit" else ["data.text='red {note}'"]
    run = train_on(1, job, "train.steps=2", "train.learning_rate=1e-2", *template).folder
    prompts = [row.get("image") or row["note"] for row in rows]
    pipeline = tf.pipeline("image-classification" if family == "vit" else "text-classification", str(run / "model"))
    expected = [pipeline(prompt if family == "vit" else f"red {prompt}")[0] for prompt in prompts]
    found = rows_of(run, *prompts[:2], json.dumps(rows[2]))
    assert [str(row["prediction"]) for row in found] == [best["label"] for best in expected]
    scores = [best["score"] for best in expected]
    assert [row["prediction_probability"] for row in found] == pytest.approx(scores, rel=1e-5) and len(set(scores)) == 3

    bad = ("gone.png", "there is no file") if family == "vit" else ("red " * 999, "add data.overlong=truncate")
    for arguments, message in {
        ("generate", prompts[0], bad[0]): f"PROMPT 2.*{bad[1]}",
        ("generate", prompts[0], "--base"): "the run began with a new head",
        ("generate", prompts[0], "--max-new-tokens=3"): "a classifier generates no text",
        ("chat",): "a classifier can't chat",
    }.items():
        with pytest.raises(JobError, match=message):
            invoked(arguments[0], run, *arguments[1:])
    if family == "bert":
        done = invoked("generate", run, bad[0], "data.overlong=truncate")
        assert done.stdout in ("a\n", "b\n") and "1 overlong row truncated" in done.stderr


def test_a_reward_model_gives_transformers_scores(tiny, tmp_path):
    pair = {"prompt": "sky?", "chosen": "blue", "rejected": "the user asks"}
    job = job_dict(tmp_path, tiny("llama"), [pair]) | {"objective": "reward"}
    run = train_on(1, job, "train.steps=2", "train.learning_rate=1e-2").folder
    model = tf.AutoModelForSequenceClassification.from_pretrained(run / "model")
    tokenizer = tf.AutoTokenizer.from_pretrained(run / "model")

    @torch.no_grad()
    def score(reply):
        return model(**tokenizer.apply_chat_template(asking("sky?", reply)[1:], return_tensors="pt")).logits.item()

    one = json.dumps({"prompt": "sky?", "completion": "blue"})
    printed = invoked("generate", run, one, json.dumps(pair)).stdout.split()
    assert list(map(float, printed)) == pytest.approx([score("blue"), score("blue") - score("the user asks")], rel=1e-4)
