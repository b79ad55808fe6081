"""Stopping early, the best checkpoint, and exporting any that is kept."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from raytrain_app import JobError
from raytrain_app.training.export.from_checkpoint import export_checkpoint
from tests.support import reference
from tests.support.faults import StopAfter, kept_steps, weights_of
from tests.support.jobs import LORA, token_rows, train_on, write_rows
from tests.support.models import save_model


def export(run, *overrides, checkpoint=None, output=None):
    return export_checkpoint(str(run), overrides, checkpoint, output and str(output), lambda event: None)


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture
def overfitting(job_for, scoring_leaks, tmp_path):
    """The eval rows share a part of the training rows, so their loss falls and then rises."""
    job, held_out = job_for("llama"), token_rows()[:1] + token_rows([(3, 60)], seed=1)
    job["data"]["eval"] = write_rows(tmp_path / "eval.jsonl", held_out)
    job["train"] |= {"steps": 200, "learning_rate": 2e-2}
    return job | {"eval": {"every": 2, "patience": 3}, "checkpoint": {"keep": 1}}, held_out


@pytest.mark.slow
def test_it_stops_early_and_exports_the_best_also_across_a_resume(overfitting):
    job, held_out = overfitting
    run = train_on(2, job)
    losses = {line["step"]: line["eval_loss"] for line in run.lines if "eval_loss" in line}
    best = min(losses, key=losses.get)
    assert best > 2 and len(run.lines) == run.metrics["steps"] == best + 6 and "Stopping early" in run.notices
    assert (run.metrics["exported_step"], run.metrics["eval_loss"]) == (best, losses[best])
    assert reference.loss(reference.load(run.folder / "model"), held_out).item() == pytest.approx(
        losses[best], rel=1e-5
    )
    assert kept_steps(run.folder) == [best, best + 6]

    train_on(2, job, "export.checkpoint=best", "name=broken", task=StopAfter(best + 3))
    resumed = train_on(2, job, "export.checkpoint=best", "name=broken")
    files = files_of(resumed.folder / "model")
    files["README.md"] = files["README.md"].replace(b"# broken", b"# run")  # the card is headed by the run's name
    assert resumed.losses == run.losses and files == files_of(run.folder / "model")
    with pytest.raises(JobError, match=r"eval\.patience: was 3, now 4"):
        train_on(2, job, "export.checkpoint=best", "eval.patience=4")

    before = files_of(run.folder / "model")
    assert files_of(export(run.folder)["model"]) == before
    last = export(run.folder, checkpoint="last")
    assert (
        last["model"] == str(run.folder / f"exports/step-{best + 6}/model") and files_of(run.folder / "model") == before
    )
    assert reference.loss(reference.load(last["model"]), held_out).item() == pytest.approx(losses[best + 6], rel=1e-5)
    with pytest.raises(JobError, match=f"1 is not kept.* last, best, {best} or {best + 6}"):
        export(run.folder, checkpoint="1")


@pytest.mark.cases(ci=2)
@pytest.mark.parametrize(
    ("family", "settings"),
    [("flan-t5", []), ("mixtral", []), ("llama", [LORA, 'model.add_tokens=["<a>"]']), ("gpt2", ["export.dtype=bf16"])],
)
def test_one_process_exports_what_the_workers_did(job_for, family, settings):
    folder = train_on(2, job_for(family), "train.steps=2", *settings).folder
    expected = {name: files_of(folder / name) for name in ("model", "adapter") if (folder / name).exists()}
    for name in expected:
        shutil.rmtree(folder / name)
    exported = export(folder)
    assert {name: files_of(folder / name) for name in expected} == expected
    assert exported == {"step": 2, "adapter": None} | {name: str(folder / name) for name in expected}


@pytest.mark.slow
def test_an_unfinished_run_exports_without_ray_and_only_onto_its_own_base(job_for, tmp_path):
    job = job_for("llama")
    folder = train_on(2, job, LORA, "train.steps=9", task=StopAfter(2)).folder
    without_ray = "import sys; sys.modules['ray'] = None; from raytrain_app.cli.main import main; main()"
    subprocess.run([sys.executable, "-c", without_ray, "export", folder, "--output", tmp_path / "out"], check=True)
    shorter = train_on(2, job, LORA, "train.steps=2", "name=shorter").folder
    torch.testing.assert_close(weights_of(tmp_path / "out"), weights_of(shorter), rtol=0, atol=0)

    assert export(folder)["model"] == str(folder / "exports/step-2/model")
    with pytest.raises(JobError, match="RUN: the URI holds credentials"):
        export("s3://name:secret@bucket/run")
    with pytest.raises(JobError, match="already exists"):
        export(folder, output=tmp_path / "out")
    with pytest.raises(JobError, match="is not the model that this run started from"):
        export(folder, f"model.path={save_model(tmp_path / 'other', 'llama', seed=1)}")
    with pytest.raises(JobError, match=r"seed: an export takes only"):
        export(folder, "seed=1")
