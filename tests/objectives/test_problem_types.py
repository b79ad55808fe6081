"""Classifiers of pairs, of multi-label rows and of scores, against plain `transformers`."""

import json
import re
import shutil
from functools import cache, partial
from statistics import correlation

import numpy as np
import pytest
import transformers as tf

from raytrain_app import JobError, plan
from raytrain_app.api import preview
from tests.support import reference
from tests.support.classifiers import LABELS, MULTI, REGRESSION, SINGLE, labelled_job, own_loss, save_classifier
from tests.support.images import CLASSES, load_classifier
from tests.support.jobs import LORA, read_lines, spec_of, step_on, train_on, write_rows
from tests.tools.inference.test_predict import predicted, prepared_for


@pytest.fixture(scope="module")
def tiny_classifier(tiny_base, tmp_path_factory):
    return cache(lambda family, problem: save_classifier(tmp_path_factory.mktemp(family), tiny_base(family), problem))


@pytest.fixture
def job_of(tiny_classifier, tmp_path):
    return lambda family, problem: labelled_job(tmp_path, tiny_classifier(family, problem), problem)


def inputs_of(rows, folder):
    """The rows as a pipeline takes them."""
    if "image" in rows[0]:
        return [str(folder / row["image"]) for row in rows]
    return [{"text": row["sentence1"], "text_pair": row["sentence2"]} for row in rows]


def ranks(values):
    return [float((values < value).sum() + ((values == value).sum() + 1) / 2) for value in values]


def pipeline_scores(model, rows, folder):
    """Each row's score for each class, the highest first, by a pipeline with its default function."""
    is_image = "image" in rows[0]
    pipeline = tf.pipeline("image-classification" if is_image else "text-classification", str(model))
    results = [pipeline(each, top_k=5) for each in inputs_of(rows, folder)]
    return [{each["label"]: each["score"] for each in result} for result in results]


@pytest.mark.cases(fast=2, ci=6)
@pytest.mark.parametrize(
    ("family", "problem", "workers", "settings"),
    [
        ("bert", SINGLE, 1, ["train.micro_tokens=40"]),
        ("bert", SINGLE, 3, []),
        ("bert", MULTI, 1, ["train.micro_tokens=40"]),
        ("bert", MULTI, 3, [LORA]),
        ("bert", REGRESSION, 1, ["train.micro_tokens=40"]),
        ("bert", REGRESSION, 4, ["parallel.context=2", "train.recompute=all"]),
        ("roberta", MULTI, 4, ["parallel.context=4"]),
        ("deberta-v2", REGRESSION, 3, []),
        ("deberta-v2", SINGLE, 1, []),
        ("deberta-v2", SINGLE, 3, []),
        ("deberta-v2", MULTI, 1, []),
        ("deberta-v2", MULTI, 3, []),
        ("deberta-v2", REGRESSION, 1, []),
        ("distilbert", SINGLE, 1, []),
        ("gpt2", REGRESSION, 3, ["train.share_prefixes=true"]),
        ("llama", MULTI, 3, ["train.share_prefixes=true"]),
        ("resnet", MULTI, 1, []),
        ("resnet", MULTI, 3, []),
        ("vit", REGRESSION, 1, []),
        ("vit", REGRESSION, 3, []),
        ("bert", REGRESSION, 3, []),
    ],
)
def test_a_step_equals_the_reference(job_of, tmp_path, family, problem, workers, settings):
    job = job_of(family, problem)
    spec = spec_of(job, *settings)
    assert spec.packed == (family != "deberta-v2") and spec.job.objective.problem_type == problem
    has_types = spec.train.take([0])[0].token_type_ids is not None
    assert has_types == (family in ("bert", "roberta", "deberta-v2", "gpt2"))
    steps, model = step_on(workers, job, *settings), load_classifier(job["model"]["path"])
    if LORA in settings:
        reference.with_lora(model, 3, 5, steps[0].adapter)
        for name, parameter in model.named_parameters():
            parameter.requires_grad |= bool(re.match(r"classifier|bert.pooler", name))
    loss = partial(own_loss, files=job["model"]["path"], images_in=tmp_path)
    expected = reference.gradients(model, read_lines(job["data"]["train"]), loss=loss)
    for step in steps:
        reference.assert_equal(step, *expected)


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize("family", ["bert", "vit"])
@pytest.mark.usefixtures("scoring_leaks")
def test_multi_label_metrics_and_predictions_are_those_of_a_pipeline(job_of, tiny_base, tmp_path, family):
    job = job_of(family, MULTI)
    rows = read_lines(job["data"]["train"])
    asked = [row | {"label": ["bee"]} if number in (0, 3) else row for number, row in enumerate(rows)]
    settings = ["train.steps=12", "train.learning_rate=0.01", f"data.eval={write_rows(tmp_path / 'eval.jsonl', asked)}"]
    run = train_on(1, job, *settings, "eval={every: 6, best: micro_f1}")
    scores = pipeline_scores(run.folder / "model", rows, tmp_path)
    found = np.array([[each[name] > 0.5 for name in CLASSES] for each in scores])
    right = np.array([[name in row["label"] for name in CLASSES] for row in asked])
    assert 0 < run.metrics["eval_accuracy"] == pytest.approx((found == right).all(1).mean()) != 1
    assert run.metrics["eval_micro_f1"] == pytest.approx(2 * (found & right).sum() / (found.sum() + right.sum()))
    by_class = 2 * (found & right).sum(0) / (found.sum(0) + right.sum(0))
    assert run.metrics["eval_macro_f1"] == pytest.approx(by_class.mean())
    assert "direction: max" in (run.folder / "job.yaml").read_text()
    assert "Multi-label classification (classes 3)" in (run.folder / "model/README.md").read_text()
    assert "<figcaption>Training micro F1, %" in (run.folder / "report.html").read_text()

    written = predicted(run.folder, job["data"]["train"], tmp_path / "out.jsonl", "objective.top_k=2", workers=3)
    for ours, theirs in zip(written, scores, strict=True):
        assert ours["prediction"] == [name for name, score in theirs.items() if score > 0.5]
        assert ours["prediction_probability"] == pytest.approx([theirs[name] for name in ours["prediction"]], abs=1e-4)
        top = {each["label"]: each["probability"] for each in ours["prediction_top"]}
        assert top == pytest.approx(dict(list(theirs.items())[:2]), abs=1e-4)


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize(("family", "method"), [("bert", [LORA]), ("llama", []), ("vit", [])])
def test_regression_metrics_and_predictions_are_those_of_a_pipeline(job_of, tiny_base, tmp_path, family, method):
    job = job_of(family, REGRESSION)
    if family != "bert":  # these get a new head
        job["model"]["path"] = tiny_base(family)
    rows = read_lines(job["data"]["train"])
    settings = ["train.steps=4", f"data.eval={job['data']['train']}", "eval={every: 2, best: rmse}", *method]
    run = train_on(3, job, *settings)
    found = np.array([next(iter(each.values())) for each in pipeline_scores(run.folder / "model", rows, tmp_path)])
    right = np.array(LABELS[REGRESSION])
    expected = {
        "loss": ((found - right) ** 2).mean(),
        "rmse": ((found - right) ** 2).mean() ** 0.5,
        "mae": abs(found - right).mean(),
        "pearson": correlation(found.tolist(), right.tolist()),
        "spearman": correlation(ranks(found), ranks(right)),
    }
    assert {name: run.metrics[f"eval_{name}"] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert "direction: min" in (run.folder / "job.yaml").read_text()
    assert "<figcaption>Training mean absolute error" in (run.folder / "report.html").read_text()
    written = predicted(run.folder, job["data"]["train"], tmp_path / "out.jsonl")
    assert [row["prediction"] for row in written] == pytest.approx(found.tolist(), abs=1e-4)
    assert "prediction_probability" not in written[0]
    if not method:
        return
    card = (run.folder / "adapter/README.md").read_text()
    assert "| Objective | Regression |" in card and 'num_labels=1, problem_type="regression"' in card
    shutil.rmtree(run.folder / "model")
    more = train_on(1, job, *settings, "train.steps=1", "name=more", f"model.init_from={run.folder}")
    assert more.metrics["initial_eval_loss"] == pytest.approx(run.metrics["eval_loss"], rel=1e-4)


@pytest.mark.slow
def test_a_pair_classifier_gives_its_top_classes_and_needs_both_texts(job_of, tmp_path):
    job = job_of("bert", SINGLE)
    rows = read_lines(job["data"]["train"])
    run = train_on(1, job)
    renamed = [{"premise": row["sentence1"], "hypothesis": row["sentence2"]} for row in rows]
    source = write_rows(tmp_path / "new.jsonl", renamed)
    written = predicted(run.folder, source, tmp_path / "out.jsonl", "objective.top_k=9")
    for ours, theirs in zip(written, pipeline_scores(run.folder / "model", rows, tmp_path), strict=True):
        assert [each["label"] for each in ours["prediction_top"]] == list(theirs)
        assert [each["probability"] for each in ours["prediction_top"]] == pytest.approx([*theirs.values()], abs=1e-5)
        assert ours["prediction"] == next(iter(theirs))
    with pytest.raises(JobError, match="line 1: the row has one text, and the model was trained on pairs"):
        prepared_for(run.folder, write_rows(tmp_path / "one.jsonl", [{"text": "blue"}]))
    folders = {prepared_for(run.folder, source, *top).parts.folder for top in ([], ["objective.top_k=2"])}
    assert len(folders) == 2


@pytest.mark.release
def test_several_scores_are_trained_with_the_mean_of_their_squared_errors(job_of, tmp_path):
    job = job_of("bert", SINGLE)
    rows = [
        row | {"label": [number / 2, 1.0 - number, 0.25]} for number, row in enumerate(read_lines(job["data"]["train"]))
    ]
    data = write_rows(tmp_path / "three.jsonl", rows)
    run = train_on(1, job, f"data.train={data}", f"data.eval={data}", f"objective.problem_type={REGRESSION}")
    scores = pipeline_scores(run.folder / "model", rows, tmp_path)
    found = np.array([[each[f"score_{index}"] for index in range(3)] for each in scores])
    assert run.metrics["eval_loss"] == pytest.approx(np.square(found - [row["label"] for row in rows]).mean(), rel=1e-5)
    written = predicted(run.folder, data, tmp_path / "out.jsonl")
    np.testing.assert_allclose([row["prediction"] for row in written], found, atol=1e-5)


@pytest.mark.parametrize("limit", [5, 8])
def test_a_long_pair_is_cut_as_its_tokenizer_cuts_it(job_of, limit):
    job = job_of("bert", REGRESSION)
    samples = preview(job, [f"data.max_length={limit}", "data.overlong=truncate"])["samples"]
    tokenizer = tf.AutoTokenizer.from_pretrained(job["model"]["path"])
    for sample, row in zip(samples, read_lines(job["data"]["train"])[:5], strict=True):
        expected = tokenizer(row["sentence1"], row["sentence2"], truncation=True, max_length=limit)
        assert (sample["input_ids"], sample["token_type_ids"]) == (expected.input_ids, expected.token_type_ids)
        assert float(sample["target_text"]) == row["label"]


def test_tokenised_pairs_keep_their_types_and_lose_their_padding(job_of, tmp_path):
    job = job_of("bert", SINGLE)
    tokenizer = tf.AutoTokenizer.from_pretrained(job["model"]["path"])
    padded = [
        {**tokenizer(row["sentence1"], row["sentence2"], padding="max_length", max_length=60), **row}
        for row in read_lines(job["data"]["train"])
    ]
    tokenised = preview(job, [f"data.train={write_rows(tmp_path / 'padded.jsonl', padded)}"])
    assert tokenised["samples"] == preview(job)["samples"]


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize("problem", [REGRESSION, MULTI])
def test_a_plan_has_the_head_of_the_problem_type(job_of, tiny_base, problem):
    job = job_of("bert", problem)
    planned = plan(job, [f"model.path={tiny_base('bert')}"])
    assert planned.parameters == load_classifier(job["model"]["path"]).num_parameters()
    assert "not read" not in json.dumps(planned.notes)


@pytest.mark.slow
def test_a_regression_can_become_a_reward_model(job_of, tmp_path):
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "sky?", "chosen": "blue", "rejected": "red"}])
    assert spec_of(job_of("llama", REGRESSION), "objective=reward", f"data.train={pairs}").source.kind.head == "score"
