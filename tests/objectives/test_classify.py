"""Classifiers of texts and of images, against plain `transformers`."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

from raytrain_app import JobError, plan
from raytrain_app.api import preview
from raytrain_app.backends.tasks import run_evaluation, run_training
from raytrain_app.prepare.run import prepare_run
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.reporting.events import StepDone
from raytrain_app.training.export.from_checkpoint import export_checkpoint
from tests.support import images, reference
from tests.support.images import CLASSES, class_logits, class_loss, image_rows, load_classifier
from tests.support.jobs import LORA, job_dict, read_lines, spec_of, step_on, train_on, write_rows
from tests.support.ranks import on_ranks
from tests.tools.inference.test_predict import predicted

WORDS = ["the user asks what colour the sky is", "blue", "the user asks who", "green, or red at night, and blue by day"]
WORDS += ["a", "the answer is red", "THE SKY"]
TEXTS = [{"text": text, "label": CLASSES[number % 3]} for number, text in enumerate(WORDS)]
BATCH = "model.batch_norm=batch"


@pytest.fixture
def job_of(tiny_base, tmp_path):
    def job_of(family, count=7):
        rows = image_rows(tmp_path, count) if family in ("resnet", "vit") else TEXTS[:count]
        return job_dict(tmp_path, tiny_base(family), rows) | {"objective": "classify"}

    return job_of


def starting_model(job, *settings, workers=1):
    """The model with its new head, which plain `transformers` loads from a run that has learned nothing."""
    run = train_on(workers, job, "name=start", "train.steps=1", "train.learning_rate=0", *settings)
    return load_classifier(run.folder / "model")


def loss_for(job, settings=()):
    files, folder = job["model"]["path"], Path(job["data"]["train"]).parent
    return partial(class_loss, files=files, images_in=folder, as_one_batch=BATCH in settings)


@pytest.mark.cases(fast=2, ci=10)
@pytest.mark.parametrize(
    ("family", "workers", "settings"),
    [
        ("bert", 1, ["train.micro_tokens=20"]),
        ("bert", 3, [LORA, "parallel.wrap=500"]),
        ("bert", 4, ["parallel.context=2", "train.recompute=all"]),
        ("roberta", 4, ["parallel.context=4"]),
        ("distilbert", 3, []),
        ("modernbert", 4, ["parallel.context=2"]),
        ("deberta-v2", 3, []),
        ("llama", 4, ["parallel.context=2", LORA]),
        ("gpt2", 1, []),
        ("qwen3", 1, ["train.recompute=all", LORA]),
        ("resnet", 1, ["train.micro_tokens=8"]),
        ("resnet", 3, ["parallel.wrap=100"]),
        ("resnet", 4, ["parallel.shard=2", "parallel.wrap=[ResNetBottleNeckLayer]", "train.micro_tokens=4"]),
        ("resnet", 1, [BATCH]),
        ("resnet", 3, [BATCH, "train.recompute=all"]),
        ("resnet", 4, [BATCH, "parallel.shard=none"]),
        ("vit", 1, []),
        ("vit", 3, [LORA]),
        ("vit", 4, ["parallel.shard=node", "train.recompute=all"]),
    ],
)
def test_a_step_equals_the_reference(job_of, family, workers, settings):
    job = job_of(family, count=3 if (family, workers) == ("resnet", 4) else 7)  # which leaves a rank without images
    assert spec_of(job, *settings).packed == (family != "deberta-v2")
    steps, model = step_on(workers, job, *settings), starting_model(job)
    if LORA in settings:
        reference.with_lora(model, 3, 5, steps[0].adapter)
        for name, parameter in model.named_parameters():
            parameter.requires_grad |= bool(re.match(r"classifier|score|bert.pooler", name))
    expected = reference.gradients(model, read_lines(job["data"]["train"]), loss=loss_for(job, settings))
    for step in steps:
        reference.assert_equal(step, *expected)


def stop_after_two_steps(spec, host):
    from raytrain_app.training.checkpoints import checkpointer

    def on_event(event):
        if isinstance(event, StepDone) and event.metrics["step"] == 2:
            host.reason = "asked"

    host.on_event, usual = on_event, checkpointer._SECONDS_BETWEEN_ASKING
    checkpointer._SECONDS_BETWEEN_ASKING = 0
    run_training(spec, host)
    checkpointer._SECONDS_BETWEEN_ASKING = usual
    return host.events


@pytest.mark.cases(ci=2)
@pytest.mark.parametrize(("family", "settings"), [("bert", []), ("resnet", []), ("resnet", [BATCH]), ("vit", [])])
def test_a_run_resumed_at_another_size_equals_the_reference_and_is_exported_whole(job_of, tmp_path, family, settings):
    job = job_of(family)
    rows, model = read_lines(job["data"]["train"]), starting_model(job)
    own = [
        "train.batch_size=4",
        "train.steps=4",
        "train.optimizer={eps: 1e-4}",
        f"data.eval={job['data']['train']}",
        *settings,
    ]
    assert len(train_on(4, job, *own, task=stop_after_two_steps).lines) == 2
    run = train_on(3, job, *own)

    expected = reference.train(model, [rows[:4], rows[4:]] * 2, [1e-3] * 4, loss=loss_for(job, settings), eps=1e-4)
    assert "Resuming after step 2" in run.notices
    assert run.losses == pytest.approx([loss for loss, _ in expected], rel=2e-5)
    exported = load_classifier(run.folder / "model")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=1e-4, atol=2e-5)
    assert run.metrics["eval_loss"] == pytest.approx(loss_for(job)(model, rows).item(), rel=2e-5)
    export_checkpoint(str(run.folder), [], None, str(tmp_path / "again"), print)
    weights = load_file(run.folder / "model/model.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "again/model/model.safetensors"), weights)
    assert {int(value) for name, value in weights.items() if "tracked" in name} <= {4 if settings else 0}


@pytest.mark.cases(fast=1)
@pytest.mark.parametrize(("family", "method"), [("distilbert", []), ("bert", [LORA]), ("llama", []), ("vit", [LORA])])
@pytest.mark.usefixtures("scoring_leaks")
def test_metrics_report_and_predictions_are_those_of_a_pipeline(job_of, tmp_path, family, method):
    from peft import PeftModel

    job = job_of(family)
    rows = read_lines(job["data"]["train"])
    asked = [row | {"label": "ant"} if number == 1 else row for number, row in enumerate(rows)]
    asked[2] = asked[2] | {"label": "ant"}
    settings = ["train.steps=25", "train.learning_rate=0.02", f"data.eval={write_rows(tmp_path / 'eval.jsonl', asked)}"]
    run = train_on(1, job, *settings, *method)
    assert run.lines[-1]["accuracy"] == 1 and run.metrics["eval_accuracy"] == pytest.approx(5 / 7)
    assert run.metrics["eval_macro_f1"] == pytest.approx((6 / 8 + 2 / 3 + 2 / 3) / 3)
    assert "<tr><td>ant</td><td>bee</td><td>1 of 5</td></tr>" in (run.folder / "report.html").read_text()

    unlabelled = write_rows(tmp_path / "new.jsonl", [{k: v for k, v in row.items() if k != "label"} for row in rows])
    found = predicted(run.folder, unlabelled, tmp_path / "out.jsonl", workers=3)
    pipeline = tf.pipeline(
        "image-classification" if family == "vit" else "text-classification", str(run.folder / "model")
    )
    for row, ours in zip(rows, found, strict=True):
        best = pipeline(row.get("text") or str(tmp_path / row["image"]))[0]
        assert ours["prediction"] == best["label"] == row["label"]
        assert ours["prediction_probability"] == pytest.approx(best["score"], abs=1e-4)
    if not method:
        return
    auto = tf.AutoModelForImageClassification if family == "vit" else tf.AutoModelForSequenceClassification
    base = auto.from_pretrained(job["model"]["path"], num_labels=3, ignore_mismatched_sizes=True)
    options = {"files": run.folder / "adapter", "images_in": tmp_path}
    adapted = class_logits(PeftModel.from_pretrained(base, run.folder / "adapter").eval(), rows, **options)
    torch.testing.assert_close(adapted, class_logits(pipeline.model, rows, **options), atol=1e-4, rtol=1e-4)
    shutil.rmtree(run.folder / "model")
    more = train_on(1, job, *settings, *method, "train.steps=1", "name=more", f"model.init_from={run.folder}")
    assert more.metrics["initial_eval_loss"] == pytest.approx(run.metrics["eval_loss"], rel=1e-4)


def test_labels_keep_the_checkpoints_order_if_it_knows_them_all(job_of, tmp_path):
    job = job_of("distilbert")
    first = train_on(1, job, "objective={kind: classify, labels: [cat, ant, bee]}", "name=first")
    head = load_classifier(first.folder / "model").classifier.weight

    def classes_and_head(*labels):
        rows = [row | {"label": labels[number % len(labels)]} for number, row in enumerate(TEXTS)]
        settings = [f"model.path={first.folder / 'model'}", f"data.train={write_rows(tmp_path / 'new.jsonl', rows)}"]
        model = starting_model(job, *settings, f"name={'-'.join(map(str, labels))}")
        assert torch.equal(model.pre_classifier.weight, load_classifier(first.folder / "model").pre_classifier.weight)
        return list(model.config.id2label.values()), torch.equal(model.classifier.weight, head)

    assert classes_and_head("Bee", "ant") == (["cat", "ant", "Bee"], True)
    assert classes_and_head(2, 0.0, "1") == (["0", "1", "2"], True)
    assert classes_and_head("dog", "cat", "ant") == (["ant", "cat", "dog"], False)
    assert classes_and_head(10, 9, -1) == (["-1", "9", "10"], False)
    found = predicted(tmp_path / "runs/10-9--1", tmp_path / "new.jsonl", tmp_path / "out.jsonl")
    assert {row["prediction"] for row in found} <= {10, 9, -1}
    finished = FinishedRun.open(str(first.folder))
    job = finished.job_of_export([f"data.eval={job['data']['train']}", "train.precision=fp32"])
    metrics = on_ranks(1, run_evaluation, prepare_run(job, finished.folder, print, training=False))[0].metrics
    expected = class_loss(load_classifier(first.folder / "model"), TEXTS, files=first.folder / "model")
    assert metrics["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_columns_are_named_by_the_job_and_a_long_text_keeps_its_end_token(job_of, tmp_path):
    (tmp_path / "table.csv").write_text("Question,Topic\nblue sky,b\nthe user asks what colour the sky is, a \n")
    settings = [f"data.train={tmp_path / 'table.csv'}", "data.text='{question}'", "data.label='{topic}'"]
    job = job_of("bert")
    described = preview(job, [*settings, "data.max_length=5", "data.overlong=truncate"])
    tokenizer = tf.AutoTokenizer.from_pretrained(job["model"]["path"])
    assert described["classes"] == {"a": 1, "b": 1} and described["samples"][1]["target_text"] == "a"
    assert described["samples"][1]["input_ids"] == tokenizer(WORDS[0], truncation=True, max_length=5).input_ids


def test_random_weights_need_only_a_config_and_are_the_same_in_every_layout(job_of, tmp_path):
    job = job_of("resnet")
    (tmp_path / "bare").mkdir()
    shutil.copy(Path(job["model"]["path"], "config.json"), tmp_path / "bare")
    settings = [f"model.path={tmp_path / 'bare'}", "model.weights=random", "model.processor.size={shortest_edge: 24}"]
    settings += [BATCH, "train.steps=3", "data.augment=[crop, flip]", "data.shuffle=true", "train.batch_size=5"]
    one, three = (train_on(workers, job, *settings, f"name=on-{workers}") for workers in (1, 3))
    assert one.losses == pytest.approx(three.losses, rel=1e-4)
    assert train_on(1, job, *settings, "name=plain", "data.augment=[]").losses[0] != pytest.approx(one.losses[0])
    starts = [starting_model(job, *settings, f"seed={seed}", f"name=seed-{seed}") for seed in (0, 1)]
    first, other = (model.resnet.embedder.embedder.convolution.weight for model in starts)
    assert not torch.equal(first, other) and first.std().item() == pytest.approx((2 / 5 / 49) ** 0.5, rel=0.1)
    pipeline = tf.pipeline("image-classification", str(one.folder / "model"))
    assert pipeline.image_processor.size["shortest_edge"] == 24 and len(pipeline(images.picture(0))) == 3


@pytest.mark.cases(fast=1)
@pytest.mark.parametrize(("family", "settings"), [("resnet", [BATCH]), ("resnet", []), ("vit", []), ("bert", [])])
def test_bf16_is_near_the_reference(job_of, family, settings):
    job = job_of(family)
    (step, *_), model = step_on(3, job, *settings, "train.precision=bf16", "parallel.wrap=100"), starting_model(job)
    loss, exact = reference.gradients(model, read_lines(job["data"]["train"]), loss=loss_for(job, settings))
    _, autocast = reference.gradients(model, read_lines(job["data"]["train"]), torch.bfloat16, loss_for(job, settings))
    assert step.loss == pytest.approx(loss, rel=1e-2)
    assert 1e-4 < reference.distance(step.gradients, exact) < 4 * reference.distance(autocast, exact)


def test_a_plan_counts_images(job_of):
    job = job_of("resnet", count=40)
    small, large = (
        plan(job, [BATCH, "train.recompute=none", "parallel.workers=2", f"train.batch_size={size}"]) for size in (8, 32)
    )
    assert (small.steps, small.micro_batches, large.settings["train.micro_tokens"]) == (5, 1, 16 * 4)
    assert large.memory_bytes["activations"] == pytest.approx(4 * small.memory_bytes["activations"], rel=0.1)
    assert small.parameters == starting_model(job).num_parameters()


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("bert", ["data.eval=EVAL"], r"eval\.jsonl, line 2: the label 'bea' is not one of the 3 classes .* mean bee"),
        ("bert", ["data.train=ONE"], "every row has the label 'ant'"),
        ("bert", ["data.train=BARE"], r"line 1: the columns \(text, topic\) have no label; name its column"),
        ("bert", ["data.prompt=x"], "data.prompt: classify does not read it; use data.text or data.image"),
        ("bert", ["data.augment=[flip]"], "data.augment: only an image classifier's"),
        ("bert", ["data.image=photo"], "data.image: classify does not train an encoder on images"),
        ("bert", ["eval.metrics=[exact_match]"], "a classifier generates nothing"),
        ("roberta", ["data.max_length=128"], "use 127 or less"),
        ("t5", [], "not train an encoder-decoder.* classifies by writing the label"),
        ("vit", [BATCH], "not an image classifier with batch normalisation"),
        (
            "vit",
            ["model.processor.size={height: 8, width: 8}"],
            "model.processor: .* the size that the model was built",
        ),
        ("vit", ["model.processor.do_resize=false"], "images come out in different sizes"),
        ("vit", ["model.processor.sise=3"], "model.processor.sise: .* did you mean size"),
        ("vit", ["objective=sft"], "this is a classifier; set objective: classify"),
        ("resnet", ["parallel.context=2"], "can't be split, since an image goes through the model whole"),
        ("resnet", [BATCH, "train.micro_tokens=8", "parallel.workers=2"], "in one pass, but .* too few for 8 examples"),
        ("resnet", [LORA], "no linear layers to adapt"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(job_of, tmp_path, family, settings, message):
    files = {"EVAL": [TEXTS[0], {"text": "a", "label": "bea"}], "ONE": TEXTS[:1], "BARE": [{"text": "a", "topic": "b"}]}
    for name, rows in files.items():
        settings = [each.replace(name, write_rows(tmp_path / f"{name.lower()}.jsonl", rows)) for each in settings]
    with pytest.raises(JobError, match=message):
        spec_of(job_of(family), *settings)


def test_the_card_counts_the_classes_and_names_none(job_of):
    run = train_on(1, job_of("bert"))
    card = (run.folder / "model/README.md").read_text()
    assert "Classification (classes 3)" in card and "pipeline_tag: text-classification" in card and "bee" not in card
    assert json.loads((run.folder / "model/config.json").read_text())["architectures"] == [
        "BertForSequenceClassification"
    ]


@pytest.mark.parametrize(
    ("family", "weights", "expected"),
    [("resnet", "random", "batch"), ("resnet", "pretrained", "frozen"), ("vit", "random", "frozen")],
)
def test_random_weights_use_batch_statistics_by_default(job_of, family, weights, expected):
    assert spec_of(job_of(family), f"model.weights={weights}").job.model.batch_norm == expected
