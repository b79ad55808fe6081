"""A user's metric that fails costs no training, and can't pass for a success or for a built-in metric."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from raytrain_app import Callback, JobError, RunError
from raytrain_app.reporting.callbacks import Callbacks
from raytrain_app.reporting.events import Notice, Saved, StepDone
from raytrain_app.training.evaluation.own_metrics import OwnMetrics, imported
from raytrain_app.training.export.from_checkpoint import export_checkpoint
from tests.support.faults import kept_steps, weights_of
from tests.support.jobs import run_plainly, spec_of, train_on

ROWS = [{"prompt": "sky?", "completion": "blue"}, {"prompt": "grass?", "completion": "green"}]
METRICS = """
import json, sys
from pathlib import Path

def scripted(predictions, rows):
    '''Takes the next value of the script. A text says how to fail.'''
    file = Path({script!r})
    value, *rest = json.loads(file.read_text())
    file.write_text(json.dumps(rest))
    if value == "unless saved":
        return len(list(file.parent.glob("runs/run/checkpoints/step-000003-*/checkpoint.json")))
    return sys.exit(0) if value == "exit" else 1 / 0 if value == "raise" else value

def exact_match(predictions, rows):
    return 1

def colours_loss(predictions, rows):
    return 1
"""


@pytest.fixture
def job(job_for, tmp_path, monkeypatch):
    (tmp_path / "failing.py").write_text(METRICS.format(script=str(tmp_path / "script")))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "failing", raising=False)
    job = job_for("llama", rows=ROWS)
    job["data"]["eval"] = job["data"]["train"]
    return job | {"eval": {"metrics": ["failing:scripted"], "max_new_tokens": 2}, "checkpoint": {"keep": 1}}


@pytest.fixture
def train(job, tmp_path):
    def with_script(values, *overrides, workers=1, **options):
        (tmp_path / "script").write_text(repr(values).replace("'", '"'))
        return train_on(workers, job, *overrides, **options)

    return with_script


def noting_steps_and_saves(spec, host):
    events = run_plainly(spec, host)
    noted = [type(event).__name__ for event in events if isinstance(event, StepDone | Saved)]
    if dist.get_rank() == 0:
        (spec.folder.path.parent.parent / "noted").write_bytes(" ".join(noted).encode())
    return events


def noting_the_error(spec, host):
    """Ranks that raise are started again, which takes longer than these runs."""
    with pytest.raises(JobError) as caught:
        run_plainly(spec, host)
    return [Notice(str(caught.value))]


def test_the_last_step_is_saved_once_and_before_its_metric_is_called(train, tmp_path):
    run = train([0, "unless saved"], "train.steps=3", task=noting_steps_and_saves)
    assert run.metrics["eval_scripted"] == 1
    assert (tmp_path / "noted").read_text() == "StepDone StepDone StepDone Saved"


@pytest.mark.cases(fast=1)
@pytest.mark.parametrize(
    ("scores", "failing_step", "failure", "message", "workers"),
    [
        pytest.param([0, 2, 1, 3, 4], 4, "exit", "scripted called sys.exit(0)", 2, id="the last, which is best"),
        pytest.param([0, 3, 2, 1], 3, "raise", "raised ZeroDivisionError", 1, id="the one that stops early"),
        pytest.param([0, 1, 5, 2, 3], 2, "raise", "raised ZeroDivisionError", 1, id="the best, on the way"),
    ],
)
def test_a_mended_metric_continues_as_an_unbroken_run(train, tmp_path, scores, failing_step, failure, message, workers):
    settings = ["train.steps=4", "eval.every=1", "eval.best=scripted", "eval.direction=max", "eval.patience=2"]
    unbroken = train(scores, *settings, "name=unbroken", workers=workers)
    for values in ([*scores[:failing_step], failure], [failure]):
        failed = train(values, *settings, workers=workers, task=noting_the_error)
        assert message in failed.notices and f"Step {failing_step} is saved" in failed.notices
    run = train(scores[failing_step:], *settings, workers=workers, task=noting_steps_and_saves)

    assert (tmp_path / "noted").read_text().count("StepDone") == len(scores) - 1 - failing_step
    assert [line["eval_scripted"] for line in run.lines] == scores[1:] and run.losses == unbroken.losses
    assert run.metrics["exported_step"] == unbroken.metrics["exported_step"] == scores.index(max(scores))
    assert kept_steps(run.folder) == kept_steps(unbroken.folder)
    torch.testing.assert_close(weights_of(run.folder), weights_of(unbroken.folder), rtol=0, atol=0)
    assert export_checkpoint(str(run.folder), [], "best", None, print)["step"] == run.metrics["exported_step"]


def test_a_metric_may_not_take_the_name_of_another_that_is_reported(job):
    job["data"]["eval"] = {"path": job["data"]["train"], "name": "colours"}
    for metrics, message in {
        "exact_match, failing:exact_match": "gave a value as exact_match, which raytrain reports itself",
        "failing:colours_loss": "colours_loss names both a metric and the loss of the source colours",
    }.items():
        assert message in train_on(1, job, f"eval.metrics=[{metrics}]", task=noting_the_error).notices
    assert train_on(1, job, "eval.metrics=[failing:exact_match]").metrics["eval_exact_match"] == 1


def exit_with(code):
    """Pickles by name, unlike `sys.exit` once wandb has replaced it in this process."""
    sys.exit(code)


class ExitsWhenLoaded:
    def __reduce__(self):
        return exit_with, (0,)


def test_an_exit_at_import_or_in_the_trial_for_a_direction_is_an_error(job, tmp_path):
    (tmp_path / "a_script.py").write_text("import sys; sys.exit(0)")
    with pytest.raises(JobError, match=r"importing a_script:score called sys\.exit\(0\)"):
        imported(["a_script:score"])
    with pytest.raises(JobError, match=r"on the worker called sys\.exit\(0\)"):
        OwnMetrics(pickle.dumps([ExitsWhenLoaded()]), {}).score({})
    (tmp_path / "script").write_text('["exit"]')
    with pytest.raises(JobError, match=r"scripted called sys\.exit\(0\).* to skip that trial"):
        spec_of(job, "eval.best=scripted", "eval.every=1")


def test_a_callbacks_exit_stops_the_run_and_ends_only_a_thread_without_an_error():
    class Exits(Callback):
        def on_save(self, step):
            sys.exit(0)

    stops = []
    callbacks = Callbacks([Exits()], lambda: stops.append(True))
    callbacks.report(print, Saved(1))
    assert stops
    with pytest.raises(RunError, match=r"a callback called sys\.exit\(0\)"):
        callbacks.raise_any_error()
    with ThreadPoolExecutor(1) as trial:  # as Ray Tune runs one
        assert isinstance(trial.submit(callbacks.raise_any_error).exception(), SystemExit)
