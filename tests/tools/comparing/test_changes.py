"""A run beside its base, with a paired interval for each difference."""

import json
import math
import shutil
from functools import partial
from statistics import fmean, stdev

import numpy as np
import pytest
from typer.testing import CliRunner

from raytrain_app import JobError, evaluate
from raytrain_app.backends.tasks import run_evaluation
from raytrain_app.cli.main import app
from raytrain_app.tools.comparing.changes import groups_of
from raytrain_app.training.evaluation.jackknife import dealt, margin_of_error, means_without_each
from tests.support import preferences, reference
from tests.support.jobs import job_dict, spec_of, token_rows, train_on, write_rows
from tests.support.models import save_model
from tests.support.ranks import on_ranks

HELD_OUT = token_rows([(3 + at, 6) for at in range(10)], seed=1)  # equally long replies make the loss a plain mean
T_OF_9_DEGREES = 2.262


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    job = job_dict(folder, str(shutil.copytree(tiny("llama"), folder / "base")), token_rows())
    job["data"]["eval"] = write_rows(folder / "eval.jsonl", HELD_OUT)
    return train_on(1, job, "train.steps=3", "train.learning_rate=0.02", "export.dtype=fp32").folder


def test_the_interval_of_a_mean_is_that_of_the_paired_t_test(run, tiny):
    base, trained = (
        [reference.loss(reference.load(path), [row]).item() for row in HELD_OUT]
        for path in (tiny("llama"), run / "model")
    )
    differences = np.subtract(trained, base).tolist()
    margin = T_OF_9_DEGREES * stdev(differences) / math.sqrt(10)
    done = CliRunner().invoke(app, ["evaluate", str(run), "train.precision=fp32"])
    printed = json.loads(done.stdout)
    assert (printed["eval_loss"], printed["base_eval_loss"]) == pytest.approx((fmean(trained), fmean(base)), rel=1e-5)
    interval = (printed["change_low_eval_loss"], printed["change_high_eval_loss"])
    assert interval == pytest.approx((fmean(differences) - margin, fmean(differences) + margin), abs=2e-3 * margin)
    assert "95% INTERVAL" in done.stderr and printed["change_low_eval_perplexity"] is not None


def test_about_95_intervals_in_100_hold_the_true_difference_of_a_ratio():
    chance = np.random.default_rng(0)
    groups = dealt(np.arange(300, dtype=np.uint64))
    covered = 0
    for _ in range(1000):
        tokens = chance.integers(1, 50, 300)
        gains = tokens * chance.normal(0.3, 1, 300)
        margin = margin_of_error([gains[groups != at].sum() / tokens[groups != at].sum() for at in range(20)])
        covered += abs(gains.sum() / tokens.sum() - 0.3) < margin
    assert 930 < covered < 970


def test_rows_that_ask_the_same_share_a_group_and_a_count_is_no_mean():
    assert dealt(np.array([9, 4, 9, 1], np.uint64)).tolist() == [0, 1, 0, 2]
    assert means_without_each(2.0, [1.0, 4.0], [2, 1]) == pytest.approx([4.0, 1.0])
    assert means_without_each(5.0, [1.0, 4.0], [2, 1]) is None
    assert margin_of_error([0.1]) is None


def reply_length(predictions, rows):
    return fmean(len(text) + len(row["prompt"]) for text, row in zip(predictions, rows, strict=True))


@pytest.mark.slow
def test_leaving_a_group_out_gives_the_scores_of_the_other_rows(tiny, tmp_path):
    rows = [{"prompt": "sky? " * (at + 1), "completion": "blue " * (at % 3 + 1)} for at in range(5)]
    job = job_dict(tmp_path, tiny("llama"), [{"prompt": "a", "completion": "b"}])
    job["eval"] = {"metrics": ["rouge", f"{__name__}:reply_length"], "max_new_tokens": 4}

    def evaluated(workers, first, second):
        files = [write_rows(tmp_path / name, each) for name, each in (("a.jsonl", first), ("b.jsonl", second))]
        spec = spec_of(job, f"data.eval=[{files[0]}, {{path: {files[1]}, name: b}}]", f"parallel.workers={workers}")
        return on_ranks(workers, partial(run_evaluation, groups=groups_of(spec.eval)), spec)[0]

    left_out = evaluated(3, rows[:2], rows[2:]).left_out
    assert len(left_out) == 5 and "eval_b_reply_length" in left_out[3]
    assert left_out[3] == pytest.approx(evaluated(1, rows[:2], [rows[2], rows[4]]).metrics, rel=1e-5)


@pytest.mark.cases(ci=0)
@pytest.mark.parametrize("kind", ["dpo", "kto"])
def test_a_preference_run_is_compared_with_its_reference(tiny, tmp_path, kind):
    rows = preferences.pair_rows() if kind == "dpo" else preferences.verdict_rows()
    job = job_dict(tmp_path, tiny("llama"), rows) | {"objective": kind}
    run = train_on(
        1, job, "train.steps=3", "train.batch_size=7", f"data.eval={job['data']['train']}", "export.dtype=fp32"
    )
    change = evaluate(run.folder, ["train.precision=fp32"], compare=True).changes["eval_loss"]
    assert (change.base, change.run) == pytest.approx(
        (run.metrics["initial_eval_loss"], run.metrics["eval_loss"]), rel=1e-4
    )
    assert change.margin > 0


def test_a_base_that_has_changed_is_left_out_and_options_for_tasks_need_tasks(run, tiny, capfd):
    base = run.parents[1] / "base"
    save_model(base, "llama", seed=1)
    try:
        scored = evaluate(run, compare=True)
    finally:
        shutil.copytree(tiny("llama"), base, dirs_exist_ok=True)
    assert (
        "eval_loss" in scored.metrics and not scored.changes and "not compared with its base" in capfd.readouterr().err
    )
    with pytest.raises(JobError, match="--limit: it only applies"):
        evaluate(run, limit=3)
