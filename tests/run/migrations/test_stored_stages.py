"""The same jobs as commit 4ac57b5 ran them, and in each later format. All were run in /runs.

Each `-stopped` run is its finished twin, stopped after step 2 of 4.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from raytrain_app import JobError, load_job
from raytrain_app.backends.tasks import run_evaluation
from raytrain_app.prepare.run import prepare_run
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.reporting.page.writing import write_report
from raytrain_app.run.folder import RunFolder
from raytrain_app.tools.inference.local_model import LocalModel
from raytrain_app.training.export.from_checkpoint import export_checkpoint
from tests.support.faults import StopAfter, weights_of
from tests.support.jobs import read_lines, spec_of, train_on
from tests.support.models import save_model
from tests.support.ranks import on_ranks

STORED = Path(__file__).parents[2] / "stored"
RUNS = ["second", "dpo", "classifier"]


@pytest.fixture(
    params=[
        "format-1-tokenisation-2",
        *(pytest.param(name, marks=pytest.mark.release) for name in ("format-2", "format-2-tokenisation-4")),
        "format-2-tokenisation-5",
    ]
)
def runs(request, tmp_path):
    """The runs, with the paths in their job files moved. An adapter's config is fingerprinted, so it stays as it is."""
    folder = shutil.copytree(STORED / request.param, tmp_path / "runs")
    for file in folder.rglob("*.yaml"):
        file.write_text(file.read_text().replace("/runs", str(folder)))
    return folder


only_format_1 = pytest.mark.parametrize("runs", ["format-1-tokenisation-2"], indirect=True)


@pytest.mark.cases(fast=1)
@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_continues_from_its_own_job_file_as_it_began(runs, name):
    settings = [f"name={name}-stopped", "train.precision=fp32"]
    train_on(2, runs / f"{name}.yaml", *settings, task=StopAfter(3))
    run = train_on(1, runs / f"{name}.yaml", *settings)
    expected = json.loads((runs / name / "result.json").read_text())
    assert "Resuming after step 3" in run.notices and run.metrics["exported_step"] == expected["exported_step"]
    assert run.losses == pytest.approx([line["loss"] for line in read_lines(runs / name / "metrics.jsonl")], rel=1e-4)
    assert run.metrics["export_loss"] == pytest.approx(run.metrics["trained_loss"], rel=0.02)


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_stays_finished_and_opens(runs, name):
    for job in (runs / f"{name}.yaml", runs / name / "job.yaml"):
        spec = spec_of(job)
        assert not spec.folder.needs_training(spec.job, spec.record)
    assert Path(write_report([str(runs / name)], None)).exists()
    run = FinishedRun.open(str(runs / name))
    if name == "dpo":
        spec = prepare_run(run.job_of_export(["train.precision=fp32"]), run.folder, print, training=False)
        metrics = on_ranks(1, run_evaluation, spec)[0].metrics
        assert metrics["eval_loss"] == pytest.approx(run.folder.result().metrics["eval_loss"], rel=1e-2)
    if name == "second":
        assert all(isinstance(LocalModel(run, base).answer("sky?", 2), str) for base in (False, True))


@pytest.mark.parametrize("name", RUNS)
def test_a_lost_export_is_restored_with_the_same_weights(runs, name):
    weights = (runs / name / "model/model.safetensors").read_bytes()
    shutil.rmtree(runs / name / "model")
    export_checkpoint(str(runs / name), [], None, None, print)
    assert (runs / name / "model/model.safetensors").read_bytes() == weights


@pytest.mark.parametrize("lost", ["model", "adapter"])
def test_restoring_an_export_keeps_the_adapter_that_a_later_stage_recorded(runs, lost):
    def adapter():
        config = json.loads((runs / "first/adapter/adapter_config.json").read_text())
        weights = (runs / "first/adapter/adapter_model.safetensors").read_bytes()
        return config["use_rslora"], config["lora_alpha"], weights

    before = adapter()
    shutil.rmtree(runs / "first" / lost)
    export_checkpoint(str(runs / "first"), [], None, None, print)
    assert adapter() == before
    if lost == "model":  # a restored adapter names the base's new place
        spec = spec_of(runs / "second.yaml", "name=second-stopped")
        assert spec.folder.needs_training(spec.job, spec.record)


@only_format_1
def test_a_stage_that_began_on_another_base_than_its_adapter_had_continues(runs):
    fingerprint = RunFolder.find(str(runs / "first"))[2].content["model.path"]
    for file in (runs / "first").glob("*job.yaml"):
        file.write_text(file.read_text().replace(fingerprint, "files 0000000000000000"))
    spec = spec_of(runs / "second.yaml", "name=second-stopped")
    assert spec.folder.needs_training(spec.job, spec.record)


@only_format_1
def test_exporting_again_rounds_stochastically(runs):
    again = Path(export_checkpoint(str(runs / "first"), [], None, None, print)["model"]).parent
    old, new = weights_of(runs / "first"), weights_of(again)
    assert any(not torch.equal(old[name], new[name]) for name in old)
    torch.testing.assert_close(new, old, rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize("part", ["", "/model", "/adapter"])
def test_a_new_stage_inherits_from_a_stored_one(runs, part):
    job = load_job(runs / "second.yaml", ["name=new", f"model.init_from={runs}/first{part}", "model.add_tokens=[]"])
    spec = spec_of(job)
    assert (spec.job.data.system, spec.job.data.chat_template) == ("Be brief.", "chatml")
    assert "<dusk>" in spec.source.tokenizer().get_added_vocab()
    if part == "/adapter":
        save_model(runs / "other", "llama")
        with pytest.raises(JobError, match="is not the model that the adapter was trained on"):
            spec_of(job, f"model.path={runs / 'other'}")


@only_format_1
def test_simpo_and_a_metric_of_ones_own_keep_their_old_meaning(runs):
    for file in (runs / "dpo-stopped").glob("*job.yaml"):
        text = (
            file.read_text().replace("objective: dpo", "objective: simpo").replace("best: loss", "best: logps/rejected")
        )
        file.write_text(text)
    job = RunFolder.find(str(runs / "dpo-stopped"))[1]
    assert (job.objective.beta, job.eval.direction, job.export.checkpoint) == (0.1, "max", "last")
    spec = spec_of(runs / "dpo.yaml", "name=dpo-stopped", "objective=simpo", "eval.best=logps/rejected")
    assert spec.folder.needs_training(spec.job, spec.record) and spec.objective.settings.beta == 0.1
    assert spec_of(runs / "dpo.yaml", "name=new", "objective=simpo").objective.settings.beta == 2
