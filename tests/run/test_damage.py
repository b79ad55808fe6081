"""A damaged run file is rebuilt, or named in a message whose way back works."""

import json
import shutil

import pytest

from raytrain_app import JobError, train
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.reporting.page.writing import write_report
from raytrain_app.run.folder import RunFolder
from raytrain_app.storage.location import Location
from raytrain_app.training.export.from_checkpoint import export_checkpoint
from tests.support.faults import StopAfter
from tests.support.jobs import LORA, spec_of, train_on
from tests.support.storage import contents


def test_a_job_file_that_is_cut_short_or_missing_costs_no_checkpoint(job_for, capsys):
    job = job_for("llama")
    path = train_on(1, job, "train.steps=4", task=StopAfter(2)).folder
    folder, file, spare = RunFolder(Location.of(path)), path / "job.yaml", path / ".job.yaml"
    whole, stored = file.read_bytes(), folder.stored()
    record = whole.index(b"record:")
    cuts = [0, 100, record - 1, *range(record, len(whole) - 20, 29), *range(len(whole) - 24, len(whole) - 2, 3)]
    for damaged in [bytes(len(whole)), *(whole[:cut] for cut in cuts)]:
        file.write_bytes(damaged)
        spare.unlink()
        with pytest.raises(JobError, match=r"job\.yaml: can't read .* restore it from a backup.* --fresh"):
            folder.stored()
        spare.write_bytes(whole)
        assert folder.stored() == stored

    file.write_text("mine: true\n")
    for fresh in (False, True):
        with pytest.raises(JobError, match=r"job\.yaml: can't read .* move it elsewhere"):
            train_on(1, job, "train.steps=4", fresh=fresh)
    file.rename(path / "mine.yaml")
    with pytest.raises(JobError, match="seed: was 0, now 1"):
        train_on(1, job, "train.steps=4", "seed=1")
    assert "Resuming after step 2" in train_on(1, job, "train.steps=4").notices and file.read_bytes() == whole

    file.unlink()
    assert train(job, ["train.steps=4"]).metrics["steps"] == 4 and file.read_bytes() == whole
    assert "restored" in capsys.readouterr().err

    spare.unlink()
    file.write_text("")
    assert len(train_on(1, job, fresh=True).lines) == 1


def test_a_job_file_that_is_cut_short_before_the_first_save_leaves_a_run_that_resumes(job_for):
    job = job_for("llama")
    spec = spec_of(job, "train.steps=2")
    with spec.folder.claim(spec.job, spec.record):
        spec.folder.job_file.write_bytes(spec.folder.job_file.read_bytes().rpartition(b"  id:")[0])
    train_on(1, job, "train.steps=2", task=StopAfter(1))
    assert "Resuming after step 1" in train_on(1, job, "train.steps=2").notices


def test_a_folder_that_the_user_emptied_takes_another_job(job_for):
    job = job_for("llama")
    for path in train_on(1, job).folder.glob("[!.]*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert len(train_on(1, job, "train.steps=2").lines) == 2


def test_a_damaged_result_is_named_and_deleting_it_exports_again(job_for):
    job = job_for("llama")
    run = train_on(1, job)
    file, exported = run.folder / "result.json", contents(run.folder / "model")
    for damaged in (b"", file.read_bytes()[:30], b"[]", b"\xff\x00", b'{"format": "1"}'):
        file.write_bytes(damaged)
        for command in (FinishedRun.open, lambda path: write_report([path], None)):
            with pytest.raises(JobError, match=r"result\.json: this file is damaged.* delete it.* last checkpoint"):
                command(str(run.folder))
    with pytest.raises(JobError, match=r"result\.json: this file is damaged"):
        train(job)
    file.write_text('{"format": 3}')
    with pytest.raises(JobError, match="newer raytrain"):
        FinishedRun.open(str(run.folder))
    file.unlink()
    again = train_on(1, job)
    assert "Resuming after step 1" in again.notices and again.metrics == run.metrics
    assert contents(run.folder / "model") == exported


@pytest.mark.parametrize(("settings", "lost"), [([], "model/model.safetensors"), ([], "model"), ([LORA], "model")])
def test_a_deleted_export_is_named_and_exporting_puts_it_back(job_for, settings, lost):
    job = job_for("llama")
    folder = train_on(1, job, *settings).folder
    exported = contents(folder / "model")
    Location.of(folder / lost).delete()
    way_back = f"run/model: .* gone .* raytrain export {folder}$"
    with pytest.raises(JobError, match=way_back):
        train(job, settings)
    if settings:
        assert FinishedRun.open(str(folder)).job_of_export().model.init_from == str(folder / "adapter")
    else:
        with pytest.raises(JobError, match=way_back):
            FinishedRun.open(str(folder))
    export_checkpoint(str(folder), [], None, None, print)
    assert contents(folder / "model") == exported


def test_unknown_fields_in_a_checkpoint_are_ignored_and_wrong_ones_are_damage(job_for):
    job, settings = job_for("llama"), ["train.steps=3", "train.precision=fp16", "checkpoint.every=1"]
    older, newer = sorted(train_on(1, job, *settings, task=StopAfter(2)).folder.glob("checkpoints/*/checkpoint.json"))
    fields = json.loads(older.read_text())
    older.write_text(json.dumps(fields | {"later": 1, "loss_scale": fields["loss_scale"] | {"later": 1}}))
    newer.write_text(json.dumps(json.loads(newer.read_text()) | {"initial": 7}))
    notices = train_on(1, job, *settings).notices
    assert "checkpoint.json can't be read" in notices and "Resuming after step 1" in notices
