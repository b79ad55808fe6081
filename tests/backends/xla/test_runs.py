"""Whole runs on four virtual devices, and moving them to and from FSDP2."""

import gzip
import json
import os
import subprocess
import sys

import pytest
import torch

from raytrain_app import JobError
from raytrain_app.run.folder import RunFolder
from tests.support import reference
from tests.support.cluster import cluster
from tests.support.commands import needs, raytrain, write_job
from tests.support.faults import StopAfter, weights_of
from tests.support.jobs import LORA, read_lines, train_on, write_rows
from tests.support.models import save_model

pytestmark = pytest.mark.xla

XLA = "parallel.device=xla"
RUN = ["train.steps=6", "train.batch_size=3", "train.schedule=cosine", "train.warmup=2", "data.shuffle=true"]
_ON_FSDP2 = """
import json, sys
from tests.support.faults import StopAfter
from tests.support.jobs import train_on
for job, settings, stop in json.loads(sys.argv[1]):
    print(train_on(2, job, *settings, task=StopAfter(stop)).notices)
"""


def on_fsdp2(*runs):
    """In the usual environment, which has another torch. Each run is a job, its settings and a step to stop after."""
    needs(python := os.environ.get("RAYTRAIN_FSDP_PYTHON"), "RAYTRAIN_FSDP_PYTHON, which make test-xla sets")
    command = [python, "-c", _ON_FSDP2, json.dumps(runs)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize(("family", "method"), [("llama", []), ("t5", [LORA])], ids=["llama", "t5 lora"])
def test_a_run_moves_to_fsdp2_and_back_with_equal_losses(job_for, tmp_path, family, method):
    job, settings = job_for(family), [*RUN, *method]
    train_on(1, job, XLA, *settings, task=StopAfter(2))
    said = on_fsdp2((job, [*settings, "parallel.context=2"], 4), (job, [*settings, "name=unbroken"], 0))
    run = train_on(1, job, XLA, *settings)
    assert "Resuming after step 2" in said and "Resuming after step 4" in run.notices

    unbroken = tmp_path / "runs/unbroken"
    for key in ("loss", "grad_norm", "tokens"):
        expected = [line[key] for line in read_lines(unbroken / "metrics.jsonl")]
        assert [line[key] for line in run.lines] == pytest.approx(expected, rel=1e-5)
    assert ["compilations" in line for line in run.lines] == [True, True, False, False, True, True]
    for kind in ("model", "adapter")[: 1 + len(method)]:
        assert reference.distance(weights_of(run.folder, kind), weights_of(unbroken, kind)) < 1e-4
    rows, loaded = read_lines(job["data"]["train"]), [run.folder / "model", unbroken / "model", job["model"]["path"]]
    ours, theirs, before = (reference.loss(reference.load(folder), rows).item() for folder in loaded)
    assert ours == pytest.approx(theirs, rel=1e-5) and ours != pytest.approx(before, rel=1e-3)


@pytest.mark.release
def test_a_bf16_run_resumes_bit_for_bit_and_exports_its_best(job_for, tmp_path):
    job = job_for("llama")
    held_out = [{"input_ids": [7, 3, 3, 3]}]  # training never has that token as a target, so it only gets worse
    settings = [XLA, *RUN, "train.precision=bf16", f"data.eval={write_rows(tmp_path / 'eval.jsonl', held_out)}"]
    settings += ["eval.every=2", "export.checkpoint=best", "export.dtype=bf16", "train.learning_rate=1e-2"]
    unbroken = train_on(1, job, *settings, "name=unbroken")
    train_on(1, job, *settings, task=StopAfter(3))
    run = train_on(1, job, *settings)
    assert "Resuming after step 3" in run.notices and run.losses == unbroken.losses
    torch.testing.assert_close(weights_of(run.folder), weights_of(unbroken.folder), rtol=0, atol=0)
    best = min((line for line in run.lines if "eval_loss" in line), key=lambda line: line["eval_loss"])
    assert best["step"] < 6 and f"Exporting step {best['step']}" in run.notices
    exported = reference.loss(reference.load(run.folder / "model"), held_out).item()
    assert [exported, run.metrics["export_loss"]] == pytest.approx([best["eval_loss"]] * 2, rel=5e-3)


@pytest.mark.release
def test_the_example_trains_under_ray_with_a_profile(tmp_path, pytestconfig):
    model = save_model(tmp_path / "model", "llama", max_position_embeddings=1024)
    settings = [f"model.path={model}", f"storage={tmp_path}", "train.steps=3", "profile=[1, 3]"]
    done = raytrain("train", "jobs/xla.yaml", *settings, cwd=pytestconfig.rootpath)
    assert done.returncode == 0, done.stderr
    assert "1 xla worker (4 CPU devices; FSDPv2), fp32" in done.stderr
    assert done.stderr.count("tracing, in Python") == 2 and "compiling 0 graphs" in done.stderr
    result = json.loads(done.stdout)
    assert result["metrics"]["eval_loss"] < result["metrics"]["initial_eval_loss"]
    trace = json.loads(gzip.decompress((tmp_path / "xla/profiles/step-3.json.gz").read_bytes()))
    assert "tracing" in {event.get("name") for event in trace["traceEvents"]}
    assert RunFolder.find(str(tmp_path / "xla"))[1].parallel.device == "xla"


@pytest.mark.release
def test_on_a_cluster_the_commands_variables_choose_the_devices(job_for, tmp_path):
    job = job_for("llama")
    with cluster(tmp_path / "cluster") as started:
        started.add_node()
        environment = os.environ | started.env | {"CPU_NUM_DEVICES": "2"}
        done = raytrain("train", write_job(tmp_path / "job.yaml", job), XLA, "parallel.shard=none", env=environment)
    assert done.returncode == 0 and "(2 CPU devices; data parallel)" in done.stderr, done.stderr
    expected = reference.loss(reference.load(job["model"]["path"]), read_lines(job["data"]["train"])).item()
    assert json.loads(done.stdout)["metrics"]["loss"] == pytest.approx(expected, rel=1e-5)


def test_experts_are_refused(job_for):
    with pytest.raises(JobError, match="a mixture of experts"):
        train_on(1, job_for("mixtral"), XLA)


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize(
    ("variable", "reason"),
    [
        ({"PJRT_DEVICE": "TUP"}, "PJRT_DEVICE: can't start TUP"),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, "has 2, not 1; use 2"),
    ],
)
def test_hardware_that_it_cannot_use_exits_2(job_for, tmp_path, variable, reason):
    command = [sys.executable, "-m", "raytrain_app", "train", write_job(tmp_path / "job.yaml", job_for("llama")), XLA]
    done = subprocess.run(command, env=os.environ | variable, capture_output=True, text=True, timeout=600)
    assert done.returncode == 2 and reason in done.stderr, done.stderr
