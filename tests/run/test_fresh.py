"""`--fresh` replaces a run only once the new one has a checkpoint, and only if nothing else needs the old one."""

import os
import shutil
from contextlib import nullcontext
from dataclasses import dataclass
from unittest.mock import patch

import pytest

from raytrain_app import JobError
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.reporting.run_state import RunState
from raytrain_app.run.leases import Lease
from raytrain_app.run.status import CommandFiles, Status
from raytrain_app.storage.location import Location
from raytrain_app.training.export.from_checkpoint import export_checkpoint
from tests.support.faults import StopAfter, kept_steps
from tests.support.jobs import LORA, run_plainly, spec_of, train_on
from tests.support.ranks import on_ranks
from tests.support.storage import contents


def outputs(folder):
    return {name: content for name, content in contents(folder).items() if not name.startswith(".attempts")}


@dataclass
class Failing:
    """Trains until an error that matches, and catches it on the rank, so that the rank need not be started again."""

    message: str
    broken: str = ""  # the path of a function that is made to raise

    def __call__(self, spec, host):
        breaking = patch(self.broken, side_effect=MemoryError(self.message)) if self.broken else nullcontext()
        with breaking, pytest.raises((JobError, MemoryError), match=self.message):
            run_plainly(spec, host)
        return []


@pytest.mark.cases(ci=2)
def test_the_old_run_outlives_a_new_one_that_fails_before_its_first_checkpoint(job_for, at, tmp_path, monkeypatch):
    (tmp_path / "broken_metric.py").write_text("def score(predictions, rows):\n    return 1 / 0\n")
    monkeypatch.chdir(tmp_path)
    job = job_for("llama") | {"storage": at("runs")}
    job["data"]["eval"] = job["data"]["train"]
    folder = Location.of(str(train_on(1, job, LORA).folder))
    before = outputs(folder)
    for setting, task in [
        ("eval={metrics: ['broken_metric:score'], max_new_tokens: 1}", Failing("score raised ZeroDivisionError")),
        ("seed=1", Failing("no memory", "raytrain_app.backends.tasks.start_worker")),
    ]:
        spec = spec_of(job, setting, fresh=True)
        with spec.folder.claim(spec.job, spec.record, fresh=True):
            on_ranks(1, task, spec)
    assert outputs(folder) == before and RunState.read(folder).state == "finished"

    stopped = train_on(2, job, "train.steps=3", task=StopAfter(1), fresh=True)
    assert "Skipping" not in stopped.notices and len(stopped.lines) == 1
    assert set(folder.listing()) == {
        ".attempts",
        ".job.yaml",
        "job.yaml",
        "checkpoints",
        "metrics.jsonl",
        "starts.jsonl",
    }
    assert len((folder / "checkpoints").listing()) == 1
    assert "Resuming after step 1" in train_on(1, job, "train.steps=3").notices


def test_a_kill_leaves_the_old_run_or_the_new_one(job_for):
    job = job_for("llama")
    folder = train_on(1, job, LORA, "train.steps=2").folder
    before = outputs(folder)
    spec = spec_of(job, "train.steps=3", "checkpoint.every=1", fresh=True)
    claimed = spec.folder.claim(spec.job, spec.record, fresh=True)
    claimed.__enter__()  # and never left, as by a command that is killed
    CommandFiles(spec.folder.path, spec.folder.token).write_status(Status.now("running", None, 3))
    assert before.items() <= outputs(folder).items() and FinishedRun.open(str(folder)).job.model.lora
    assert (RunState.read(spec.folder.path).state, RunState.read(spec.folder.path).step) == ("running", 0)

    on_ranks(1, Failing("cut short", "raytrain_app.run.ownership.delete_exports"), spec)
    run = train_on(1, job, "train.steps=3")
    assert "Resuming after step 1" in run.notices and kept_steps(folder) == [1, 3]
    assert not (folder / "adapter").exists() and not (folder / ".fresh").exists()


def test_what_the_user_saves_while_the_new_run_starts_is_kept(job_for):
    job = job_for("llama")
    folder = train_on(1, job).folder
    spec = spec_of(job, fresh=True)
    with spec.folder.claim(spec.job, spec.record, fresh=True):
        (folder / "report.html").write_text("mine")
        (folder / "model/config.json").write_text("mine too")
        on_ranks(1, Failing("config.json: this would be deleted"), spec)
    assert (folder / "edited-1-report.html").read_text() == "mine"
    assert (folder / "model/config.json").rename(folder / "mine.json").read_text() == "mine too"
    assert "Resuming after step 1" in train_on(1, job).notices


@pytest.mark.parametrize("name", ["model/model.safetensors", "report.html", "metrics.jsonl"])
def test_a_changed_file_of_the_same_size_and_time_is_not_ours(job_for, name):
    job = job_for("llama")
    file = train_on(1, job).folder / name
    status = file.stat()
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(JobError, match=f"{name}: this would be deleted"):
        train_on(1, job, fresh=True)
    assert file.read_bytes().endswith(b"!")


def test_a_run_that_others_start_from_is_not_replaced(job_for, tmp_path):
    job = job_for("llama")
    first = train_on(1, job, "name=first").folder
    step = export_checkpoint(str(first), [], None, None, print)["model"]
    near = train_on(1, job, "name=near", f"model.init_from={first}").folder
    far = train_on(1, job, f"model.path={step}", f"storage={tmp_path / 'elsewhere'}").folder
    with pytest.raises(JobError, match=f"other runs need to resume or export: {near}, {far}. Use name=first-2"):
        train_on(1, job, "name=first", fresh=True)
    with pytest.raises(JobError, match=f"--output: this would replace .*: {far}"):
        export_checkpoint(str(first), ["export.dtype=bf16"], None, None, print)
    for other in (near, far):
        shutil.rmtree(other)
    assert train_on(1, job, "name=first", fresh=True).metrics


def test_a_run_is_either_being_read_or_being_replaced(job_for):
    job = job_for("llama")
    run = FinishedRun.open(str(train_on(1, job).folder))
    storage = run.folder.path.parent
    with Lease(storage, "predict") as lease:
        run.hold(lease)
        with pytest.raises(JobError, match="which a running raytrain predict needs"):
            train_on(1, job, fresh=True)

    spec = spec_of(job, fresh=True)
    with Lease(storage, "train") as training, spec.folder.claim(spec.job, spec.record, fresh=True):
        training.hold([spec.folder.pending])
        with Lease(storage, "predict") as lease, pytest.raises(JobError, match="--fresh is replacing this run"):
            run.hold(lease)
        with pytest.raises(JobError, match="--fresh is replacing this run"):
            train_on(1, job, "name=later", f"model.init_from={run.folder.path}")
    assert not (storage / "later").exists()


def test_a_run_that_is_itself_waiting_to_replace_another_keeps_its_base(job_for):
    job = job_for("llama")
    first, _ = (train_on(1, job, f"name={name}").folder for name in ("first", "second"))
    spec = spec_of(job, "name=second", f"model.init_from={first}", fresh=True)
    with spec.folder.claim(spec.job, spec.record, fresh=True), pytest.raises(JobError, match="other runs need"):
        train_on(1, job, "name=first", fresh=True)


def test_once_the_old_run_has_lost_a_file_the_new_one_takes_its_place(job_for):
    job = job_for("llama")
    train_on(1, job)
    spec = spec_of(job, "train.steps=2", fresh=True)
    with spec.folder.claim(spec.job, spec.record, fresh=True):
        on_ranks(1, Failing("cut short", "raytrain_app.storage.location.Location.move"), spec)
    assert "Resuming after step 2" in train_on(1, job, "train.steps=2").notices
