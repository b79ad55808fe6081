"""Whole GRPO runs: layouts, resuming, rewards that fail, and what a run keeps."""

import os
import random
import signal
from dataclasses import dataclass
from itertools import count

import pytest
import torch
import torch.distributed as dist

from raytrain_app import JobError, load_job
from raytrain_app.launch.commands.preview import preview_data
from raytrain_app.model.loss.root import ModelWithLoss
from tests.support.faults import StopAfter, kept_steps, weights_of
from tests.support.jobs import run_plainly, spec_of, train_on, write_rows
from tests.support.online import PROMPTS, grpo_job, rollouts_of, without_timings

ROWS = [*PROMPTS, {"prompt": "green or blue", "level": 2}, {"prompt": "THE SKY", "level": 1}]
REWARDS = ["tests.support.rewards:by_tokens", {"function": "tests.support.rewards:brief", "weight": 0.2}]


def longer_job(folder, model, **objective):
    folder.mkdir(exist_ok=True)
    job = grpo_job(folder, model, ROWS, **objective)
    job["train"] |= {"batch_size": 2, "steps": 4, "learning_rate": 1e-3}
    job["data"] |= {"shuffle": True, "eval": write_rows(folder / "eval.jsonl", ROWS[2:])}
    return job


def samples_of(run):
    return [{name: value for name, value in row.items() if name != "place"} for row in rollouts_of(run.folder)]


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    job = longer_job(tmp_path_factory.mktemp("grpo"), tiny("llama"), rewards=REWARDS, beta=0.1, updates=2)
    return job, train_on(1, job, "eval.every=2", "eval.metrics=[pass@2]")


def assert_same_run(run, expected):
    assert samples_of(run) == samples_of(expected)
    for line, other in zip(without_timings(run.lines), without_timings(expected.lines), strict=True):
        assert line == pytest.approx(other, rel=2e-3, abs=1e-5)


@pytest.mark.cases(fast=0, ci=1)
@pytest.mark.parametrize(("before", "after"), [((3,), (4, "parallel.context=2")), ((4, "parallel.context=2"), (3,))])
def test_a_run_that_resumes_in_another_layout_has_the_same_samples_and_metrics(unbroken, tmp_path, before, after):
    job, expected = unbroken
    same = ("eval.every=2", "eval.metrics=[pass@2]", f"storage={tmp_path}")
    assert train_on(before[0], job, *before[1:], *same, task=StopAfter(1)).metrics is None
    assert_same_run(train_on(after[0], job, *after[1:], *same), expected)


def test_a_run_keeps_its_samples_and_reports_trls_metrics(unbroken):
    _, run = unbroken
    rows = rollouts_of(run.folder)
    first_epoch = [row["prompt"] for row in rows if row["step"] <= 3][::4]
    assert sorted(first_epoch) == sorted(row["prompt"] for row in ROWS)
    for line in run.lines:
        own = [row for row in rows if row["step"] == line["step"]]
        assert line["reward"] == pytest.approx(sum(row["reward"] for row in own) / len(own))
        assert all(row["reward"] == pytest.approx(row["reward_by_tokens"] + 0.2 * row["reward_brief"]) for row in own)
        assert line["completions/clipped_ratio"] == sum(row["finish"] == "length" for row in own) / len(own)
        assert (line["logged/loss"], line["longest"]) == (5, 9) and line["loss"] != 5
        assert 4 < line["entropy"] < 5.9  # a random model of 331 tokens
    assert run.lines[-1]["kl"] > 0
    assert {"eval_reward", "eval_rewards/brief/mean", "eval_pass@2"} < run.lines[1].keys()
    assert "eval_loss" not in run.metrics
    assert run.metrics["export_reward"] == pytest.approx(run.metrics["eval_reward"])


def test_the_samples_open_as_data(unbroken, tmp_path):
    job, run = unbroken
    data = {"train": str(run.folder / "rollouts"), "bad_rows": "skip", "special_tokens": "text"}
    described = preview_data(load_job({"storage": str(tmp_path), "model": job["model"], "data": data}))
    assert described["rows"] == len(rollouts_of(run.folder))
    assert described["forms"] == {"prompt and completion": described["examples"]}


@pytest.mark.slow
def test_the_best_reward_is_exported(unbroken, tmp_path):
    job, _ = unbroken
    run = train_on(1, job, f"storage={tmp_path}", "eval.every=1", "eval.best=reward", "objective.updates=1")
    rewards = [line["eval_reward"] for line in run.lines]
    assert len(set(rewards)) > 1
    assert run.metrics["exported_step"] == rewards.index(max(rewards)) + 1


@pytest.mark.cases(fast=0, ci=1)
@pytest.mark.parametrize(
    ("how", "problem"),
    [
        ("raises", "raised ZeroDivisionError"),
        ("hangs", "gave no result within 2 s"),
        ("is short", "returned a list of 1 for a group of 4"),
        ("exits", "ended its process, with status 3"),
    ],
)
def test_a_reward_that_fails_saves_the_run_and_names_its_row(tiny, tmp_path, how, problem):
    mended = tmp_path / "mended"
    reward = {"function": "tests.support.rewards:failing", "arguments": {"how": how, "mended": str(mended)}}
    job = grpo_job(tmp_path, tiny("llama"), rewards=[reward | {"timeout": 2}])
    job["train"]["steps"] = 3
    with pytest.raises(
        JobError, match=f"rewards:failing failed. For .*train.jsonl, line 3, it {problem}.*Step 2 is saved"
    ):
        train_on(3, job)
    assert kept_steps(tmp_path / "runs/run") == [2]
    mended.touch()
    job["objective"]["rewards"] = [reward]
    run = train_on(1, job)
    assert "Resuming after step 2" in run.notices
    assert len(rollouts_of(run.folder)) == 3 * 12


@pytest.mark.slow
def test_a_run_without_any_advantage_says_so_and_changes_nothing(tiny, tmp_path):
    job = grpo_job(tmp_path, tiny("llama"), rewards=["tests.support.rewards:constant"])
    job["train"]["steps"] = 10
    train_on(1, job, "sampling.max_new_tokens=2", task=StopAfter(6))
    run = train_on(1, job, "sampling.max_new_tokens=2")
    assert run.notices.count("learning nothing: for 10 steps") == 1
    assert "raise sampling.max_new_tokens" in run.notices
    assert {(line["loss"], line["grad_norm"]) for line in run.lines} == {(0, 0)}


def test_a_broken_reward_is_found_before_any_worker_starts(tiny, tmp_path):
    job = grpo_job(tmp_path, tiny("llama"), rewards=["tests.support.rewards:broken"])
    for command in (spec_of, lambda job: preview_data(load_job(job))):
        with pytest.raises(JobError, match=r"rewards:broken failed. For .*line 1, it raised TypeError"):
            command(job)


def test_data_scores_the_rows_own_answer_and_a_wrong_one(tiny, tmp_path):
    job = grpo_job(tmp_path, tiny("llama"), [{"question": "sky?", "answer": "blue"}], rewards=["exact_match"])
    assert preview_data(load_job(job))["rewards"]["values"] == {"exact_match": [1, 0]}


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        ([{"prompt": "a", "level": 1, "context": "b"}], [], "line 1: the column context holds"),
        ([{"prompt": " ", "level": 1}], [], "line 1: the prompt is blank"),
        (PROMPTS, ["data.prompt='{question}'"], "line 1: .*question"),
        (PROMPTS, ["objective.rewards=[]"], "objective.rewards: grpo needs a reward"),
        (PROMPTS, ["objective.rewards=[number]"], "name the column in data.references"),
        (PROMPTS, ["sampling.temperature=0"], "sampling.temperature: grpo learns from replies that differ"),
        (PROMPTS, ["eval.best=loss"], "eval.best: loss is not measured; use reward"),
        (PROMPTS, ["objective.max_turns=3"], "objective.max_turns: without tools"),
    ],
)
def test_a_job_that_cant_learn_is_refused(tiny, tmp_path, rows, overrides, message):
    with pytest.raises(JobError, match=message):
        spec_of(grpo_job(tmp_path, tiny("llama"), rows), *overrides)


@pytest.mark.parametrize("change", ["sampling.temperature=0.9", "sampling.max_new_tokens=5", "level"])
def test_what_changes_the_samples_or_their_rewards_makes_another_run(unbroken, tmp_path, change):
    job, _ = unbroken
    if change == "level":
        change = "data.train=" + write_rows(tmp_path / "other.jsonl", [row | {"level": 2} for row in ROWS])
    spec = spec_of(job, "eval.every=2", change)
    with pytest.raises(JobError, match=f"holds a different run:\n  {change.partition('=')[0]}: was"):
        spec.folder.needs_training(spec.job, spec.record)


@dataclass
class DieAfterPasses:
    """SIGKILL on one rank, as it begins that many more forward passes: in sampling, in training or in an evaluation."""

    passes: int
    rank: int

    def __call__(self, spec, host):
        seen = count(1)

        def on_pass(module, inputs):
            if isinstance(module, ModelWithLoss) and next(seen) == self.passes and dist.get_rank() == self.rank:
                os.kill(os.getpid(), signal.SIGKILL)

        with torch.nn.modules.module.register_module_forward_pre_hook(on_pass):
            return run_plainly(spec, host)


@pytest.mark.release
def test_twenty_random_kills_end_bit_for_bit_as_an_unbroken_run(tiny, tmp_path, kills=20):
    job = longer_job(tmp_path, tiny("llama"), beta=0.1, updates=2)
    job["train"]["steps"] = 2 * kills
    settings = ("checkpoint.every=1", "eval.every=3")
    expected = train_on(2, job, *settings, "name=unbroken")
    moments = random.Random(0)
    for _ in range(kills):
        with pytest.raises((EOFError, ConnectionError, AssertionError)):
            train_on(2, job, *settings, task=DieAfterPasses(moments.randrange(15, 45), moments.randrange(2)))
    run = train_on(2, job, *settings)
    assert "Resuming after step" in run.notices
    assert without_timings(run.lines) == without_timings(expected.lines)
    assert samples_of(run) == samples_of(expected)
    torch.testing.assert_close(weights_of(run.folder), weights_of(expected.folder), rtol=0, atol=0)
