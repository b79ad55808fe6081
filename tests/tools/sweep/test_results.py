"""What a sweep makes of its runs' folders, and what it refuses before Ray starts."""

import json
import threading
from pathlib import Path

import pytest
from typer.testing import CliRunner

from raytrain_app import JobError, RunError
from raytrain_app.cli.main import app
from raytrain_app.launch.commands import sweep as command
from raytrain_app.launch.ray.local.session import Head
from raytrain_app.planning.choices import Placement
from raytrain_app.tools.sweep.results import read_result
from raytrain_app.tools.sweep.table import as_text
from raytrain_app.tools.sweep.trials import axes_of, make_sweep
from tests.support.commands import write_job
from tests.support.jobs import job_dict, token_rows, train_on, write_rows

# A GPU host without Ray still collects this file.
SweepDriver = pytest.importorskip("raytrain_app.launch.ray.sweep.driver").SweepDriver
room_for_trials = pytest.importorskip("raytrain_app.launch.ray.sweep.slots").room_for_trials
can_stay_warm = pytest.importorskip("raytrain_app.launch.ray.sweep.warm").can_stay_warm

RATES = [1e-5, 1e30, 1e-2]


class RayWouldStart(Exception):
    pass


class HeadWithoutRay(Head):
    def start_ray(self, workers):
        raise RayWouldStart


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    job = job_dict(tmp_path_factory.mktemp("sweep"), tiny("gpt2"), token_rows()) | {"name": "job"}
    job["data"]["eval"] = job["data"]["train"]
    job["train"]["steps"] = 2
    return job


@pytest.fixture(scope="module")
def trained(job):
    """Each trial as a separate run. Returns the eval loss of those that finish, by their rate."""
    slow, diverging, fast = sweep_of(job, {"train.learning_rate": RATES}).jobs
    with pytest.raises(RunError, match="not finite"):
        train_on(1, diverging)
    return {each.train.learning_rate: train_on(1, each).metrics["eval_loss"] for each in (slow, fast)}


def sweep_of(job, grid, *overrides, **options):
    return make_sweep(job, [*overrides, *axes_of(grid)], **options)


def drive(sweep, log, report=lambda _: None, fresh=False):
    stop = threading.Event()
    return SweepDriver(sweep, fresh, log, report, stop, HeadWithoutRay(log.parent, "", report, stop)).run()


def test_a_sweep_whose_runs_have_ended_ranks_them_and_trains_nothing(job, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "_on_local_ray", lambda sweep, fresh, log, report: drive(sweep, log, report))
    arguments = ["sweep", write_job(tmp_path / "job.yaml", job), f"train.learning_rate={RATES}", "--json"]
    done = CliRunner().invoke(app, arguments, catch_exceptions=False)
    result = json.loads(done.stdout)
    assert trained[1e-2] < trained[1e-5]
    assert [(each["rank"], each["state"], each["score"]) for each in result["trials"]] == [
        (1, "finished", trained[1e-2]),
        (2, "finished", trained[1e-5]),
        (None, "diverged", None),
    ]
    assert (
        result["best"] == f"{job['storage']}/job-train.learning_rate=0.01" and f"Best: {result['best']}" in done.stderr
    )
    rows = [line.split() for line in done.stderr.splitlines() if line.startswith(("RANK", "1 "))]
    assert rows == [
        ["RANK", "train.learning_rate", "eval_loss", "STEP", "STATE", "RUN"],
        ["1", "0.01", f"{trained[1e-2]:.4g}", "2", "finished", "job-train.learning_rate=0.01"],
    ]
    page = Path(result["page"])
    assert page == Path(job["storage"], "job-sweep.html")
    assert all(each["name"] in page.read_text() for each in result["trials"])

    page.write_text("my notes")
    with pytest.raises(JobError, match=r"name: the sweep would replace .*job-sweep\.html"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert page.read_text() == "my notes"
    page.unlink()


def test_a_new_value_or_fresh_has_something_to_train(job, trained, tmp_path):
    with pytest.raises(RayWouldStart):
        drive(sweep_of(job, {"train.learning_rate": [1e-2, 1e-3]}), tmp_path / "log")
    with pytest.raises(RayWouldStart):
        drive(sweep_of(job, {"train.learning_rate": [1e-2]}), tmp_path / "log", fresh=True)


def test_a_changed_job_is_refused_with_a_name_for_the_whole_sweep(job, trained, tmp_path):
    with pytest.raises(JobError, match=r"(?s)seed: was 0, now 1.*such as name=job-2\..*No trial has started"):
        drive(sweep_of(job, {"train.learning_rate": [1e-2]}, "seed=1"), tmp_path / "log")


def test_a_wrong_last_trial_is_found_before_any_run_has_a_folder(job, tmp_path):
    sweep = sweep_of(job, {"data.train": [job["data"]["train"], "missing.jsonl"]}, f"storage={tmp_path}/runs")
    with pytest.raises(JobError, match=r"(?s)data\.train: can't read.*the trial job-data\.train=missing\.jsonl"):
        drive(sweep, tmp_path / "log")
    assert not list(tmp_path.glob("runs/job*"))


def test_a_failed_trial_is_not_ranked_by_the_run_that_it_was_to_replace(job, trained):
    sweep = sweep_of(job, {"train.learning_rate": [1e-2, 1e-5, 0.5]})
    errors = {"job-train.learning_rate=0.01": "Out of \x1b[2J memory.", "job-train.learning_rate=0.5": "No folder."}
    result = read_result(sweep, errors)
    assert [(each.state, each.score) for each in result.trials] == [
        ("finished", trained[1e-5]),
        *[("failed", None)] * 2,
    ]
    assert "job-train.learning_rate=0.01 failed: Out of \\x1b[2J memory." in as_text(result)


def test_scores_on_different_rows_are_not_ranked_together_or_used_to_stop_trials(job, tmp_path):
    grid = {"data.eval": [write_rows(tmp_path / f"{rows}.jsonl", token_rows()[:rows]) for rows in (2, 5)]}
    sweep = sweep_of(job, grid, "eval.every=1")
    events = []
    with pytest.raises(RayWouldStart):
        drive(sweep, tmp_path / "log", events.append)
    assert "Warning: The scores of trials that differ in data.eval measure different things" in str(events)
    with pytest.raises(JobError, match=r"--stop-early: The scores of trials that differ in data\.eval"):
        drive(sweep_of(job, grid, "eval.every=1", stops_early=True), tmp_path / "log")
    for each in sweep.jobs:
        train_on(1, each)
    result = read_result(sweep, {})
    assert (result.best, result.not_comparable, [each.rank for each in result.trials]) == (None, ["data.eval"], [1, 1])
    assert "Best:" not in as_text(result)


def test_stopping_early_needs_an_evaluation_before_the_last_step(job, tmp_path):
    with pytest.raises(JobError, match=r"--stop-early: .*set eval\.every"):
        drive(sweep_of(job, {"seed": [1]}, "eval.every=2", stops_early=True), tmp_path / "log")


def test_as_many_trials_train_at_once_as_the_largest_would_fit():
    assert room_for_trials([Placement(1, "cuda"), Placement(2, "cuda")], free_gpus=7) == 3
    assert room_for_trials([Placement(1, "cuda", most=4)], free_gpus=8) == 2
    assert room_for_trials([Placement(8, "cuda")], free_gpus=0) == 1
    assert room_for_trials([Placement(1, "cuda"), Placement(1, "cpu")], free_gpus=8) == 1


def test_workers_that_could_carry_something_over_are_not_kept(job):
    plain, with_code = sweep_of(job, {"eval.metrics": [["exact_match"], ["mine:score"]]}).jobs
    assert can_stay_warm(plain, Placement(4, "cpu")) and can_stay_warm(plain, Placement(1, "cuda"))
    assert not can_stay_warm(with_code, Placement(1, "cpu"))
    assert not any(
        can_stay_warm(plain, each) for each in (Placement(2, "cuda"), Placement(1, "xla"), Placement(1, "cpu", 2))
    )
