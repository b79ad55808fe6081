"""Classifiers on four virtual devices, against the reference."""

from functools import partial

import pytest
import torch

from tests.objectives.test_classify import BATCH, job_of, loss_for, starting_model, stop_after_two_steps  # noqa: F401
from tests.support import reference
from tests.support.classifiers import MULTI, REGRESSION, labelled_job, own_loss, save_classifier
from tests.support.images import load_classifier
from tests.support.jobs import read_lines, train_on

pytestmark = pytest.mark.xla


@pytest.mark.cases(ci=2)
@pytest.mark.parametrize(
    ("family", "settings", "layout"),
    [
        ("resnet", [], "FSDPv2"),
        ("resnet", [BATCH, "parallel.shard=none"], "data parallel"),
        ("resnet", [BATCH, "parallel.wrap=[ResNetBottleNeckLayer]"], "FSDPv2"),
        ("bert", [], "FSDPv2"),
    ],
)
def test_a_resumed_run_equals_the_reference(job_of, family, settings, layout):  # noqa: F811
    job = job_of(family, count=7)
    # Three other processes make it, since torch_xla fails in one that has already run a backward pass.
    rows, model = read_lines(job["data"]["train"]), starting_model(job, workers=3)
    own = ["train.batch_size=5", "train.steps=4", "train.optimizer={eps: 1e-4}", f"data.eval={job['data']['train']}"]
    train_on(1, job, "parallel.device=xla", *own, *settings, task=stop_after_two_steps)
    run = train_on(1, job, "parallel.device=xla", *own, *settings)

    expected = reference.train(model, [rows[:5], rows[5:]] * 2, [1e-3] * 4, loss=loss_for(job, settings), eps=1e-4)
    assert "Resuming after step 2" in run.notices and f"4 CPU devices; {layout}" in run.notices
    found = [(line["loss"], line["grad_norm"]) for line in run.lines]
    torch.testing.assert_close(torch.tensor(found), torch.tensor(expected), rtol=5e-5, atol=0)
    exported = load_classifier(run.folder / "model")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=1e-4, atol=2e-5)
    assert run.metrics["eval_loss"] == pytest.approx(loss_for(job)(model, rows).item(), rel=2e-5)


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize(("family", "problem"), [("bert", MULTI), ("bert", REGRESSION), ("resnet", REGRESSION)])
def test_pairs_multi_label_rows_and_scores_equal_the_reference(tiny_base, tmp_path, family, problem):
    base = save_classifier(tmp_path / "base", tiny_base(family), problem)
    job = labelled_job(tmp_path, base, problem)
    rows = read_lines(job["data"]["train"])
    settings = [
        "train.batch_size=5",
        "train.steps=2",
        "train.optimizer={eps: 1e-4}",
        f"data.eval={job['data']['train']}",
    ]
    run = train_on(1, job, "parallel.device=xla", *settings)

    model, loss = load_classifier(base), partial(own_loss, files=base, images_in=tmp_path)
    expected = reference.train(model, [rows[:5], rows[5:]], [1e-3] * 2, loss=loss, eps=1e-4)
    found = [(line["loss"], line["grad_norm"]) for line in run.lines]
    torch.testing.assert_close(torch.tensor(found), torch.tensor(expected), rtol=5e-5, atol=0)
    assert run.metrics["eval_loss"] == pytest.approx(loss(model, rows).item(), rel=2e-5)
    if problem == REGRESSION:  # the rows that fill a batch up are in no metric
        assert run.metrics["eval_rmse"] ** 2 == pytest.approx(run.metrics["eval_loss"], rel=1e-5)
