"""Runs as format 1 wrote them, stopped after step 2 of 4 on two workers. Every later version must continue them."""

import shutil
from pathlib import Path

import pytest

from raytrain_app import JobError
from raytrain_app.training.export.from_checkpoint import export_checkpoint
from tests.support import reference
from tests.support.encoding import everything
from tests.support.faults import weights_of
from tests.support.jobs import spec_of, train_on
from tests.support.storage import contents

STORED = Path(__file__).parents[2] / "stored/format-1"


@pytest.fixture
def stored(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "stored")
    return folder, [f"storage={folder}", f"model.path={folder / 'base'}", f"data.train={folder / 'rows.jsonl'}"]


def test_a_full_run_exports_and_resumes_as_the_reference_trains(stored, tmp_path):
    folder, moved = stored
    examples = everything(spec_of(folder / "full/job.yaml", *moved).train)
    rows = [{"input_ids": each.input_ids.tolist(), "labels": each.labels.tolist()} for each in examples]
    halfway, model = (reference.load(folder / "base") for _ in range(2))
    reference.train(halfway, [rows[:2], rows[2:]], [1e-2] * 2)
    expected = reference.train(model, [rows[:2], rows[2:]] * 2, [1e-2] * 4)

    exported = export_checkpoint(str(folder / "full"), moved[1:2], None, str(tmp_path / "out"), print)
    assert reference.distance(reference.load(exported["model"]).state_dict(), halfway.state_dict()) < 1e-4
    run = train_on(1, folder / "full/job.yaml", *moved)
    assert "Resuming after step 2" in run.notices
    assert run.losses == pytest.approx([loss for loss, _ in expected], rel=1e-4)
    assert reference.distance(reference.load(run.folder / "model").state_dict(), model.state_dict()) < 1e-4


def test_a_shuffled_lora_run_exports_and_resumes_as_a_new_one_trains(stored, tmp_path):
    folder, moved = stored
    job = folder / "lora/job.yaml"
    export_checkpoint(str(job.parent), moved[1:2], None, str(tmp_path / "out"), print)
    halfway = train_on(1, job, *moved, "name=halfway", "train.steps=2")
    assert reference.distance(weights_of(tmp_path / "out", "adapter"), weights_of(halfway.folder, "adapter")) < 1e-4

    run, new = train_on(1, job, *moved), train_on(1, job, *moved, "name=new")
    assert "Resuming after step 2" in run.notices and run.losses == pytest.approx(new.losses, rel=1e-4)
    assert reference.distance(weights_of(run.folder, "adapter"), weights_of(new.folder, "adapter")) < 1e-4


@pytest.mark.parametrize("has_hidden_files", [True, False])
def test_fresh_deletes_a_moved_run_with_its_unlisted_exports_but_no_file_of_the_users(stored, has_hidden_files):
    folder, moved = stored
    run, job = folder / "lora", shutil.copy(folder / "lora/job.yaml", folder / "job.yaml")
    export_checkpoint(str(run), moved[1:2], None, None, print)
    for name in ("model", "adapter"):
        shutil.copytree(run / "exports/step-2" / name, run / name)
        (run / f"exports/step-2/.{name}.files").unlink()
        for export in (run / name, run / "exports/step-2" / name):  # as format 1 wrote them
            (export / "raytrain.json").unlink()
    if not has_hidden_files:
        shutil.rmtree(run / ".attempts")
    (run / "model/handler.py").write_text("mine")
    spec, before = spec_of(job, *moved, "seed=5", fresh=True), contents(run)
    with pytest.raises(JobError, match=r"handler\.py: this would be"), spec.folder.claim(spec.job, spec.record, True):
        pass
    assert contents(run) == before
    (run / "model/handler.py").rename(run / "handler.py")
    with spec.folder.claim(spec.job, spec.record, True):
        spec.folder.replace_old_run(spec.job)
        assert sorted(path.name for path in run.glob("[!.]*")) == ["checkpoints", "handler.py", "job.yaml"]
        assert not list(run.glob("checkpoints/*"))
