"""Two processes as two hosts. Each feeds, saves and loads only its own part, but computes on all four devices."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers as tf

from tests.backends.xla.test_runs import XLA, on_fsdp2
from tests.objectives.test_classify import BATCH, job_of, loss_for, starting_model  # noqa: F401
from tests.support import reference
from tests.support.commands import raytrain, write_job
from tests.support.faults import StopAfter, weights_of
from tests.support.jobs import LORA, read_lines, train_on
from tests.support.models import save_model
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.xla

HOSTS = [XLA, "parallel.workers=2"]


def test_a_run_moves_between_two_hosts_and_fsdp2_and_equals_the_reference(job_for, tmp_path):
    job = job_for("llama")
    job["model"]["path"] = str(save_model(tmp_path / "model", "llama", intermediate_size=81))  # which pads a shard
    job["data"]["eval"] = job["data"]["train"]
    settings = [
        "train.steps=6",
        "train.optimizer={eps: 1e-5}",
        "eval={metrics: [exact_match], max_new_tokens: 4, batch_size: 3}",
    ]
    first = train_on(2, job, *HOSTS, *settings, task=StopAfter(2))
    (checkpoint,) = (first.folder / "checkpoints").glob("*")
    saved = dcp.FileSystemReader(checkpoint).read_metadata()
    chunks = saved.state_dict_metadata["model.model.layers.0.mlp.down_proj.weight"].chunks
    assert sorted((chunk.offsets[1], chunk.sizes[1]) for chunk in chunks) == [(0, 42), (42, 39)]
    assert len({each.relative_path for each in saved.storage_data.values()}) == 2

    assert "Resuming after step 2" in on_fsdp2((job, settings, 3))
    train_on(2, job, *HOSTS, *settings, "parallel.shard=node", task=StopAfter(4))
    run = train_on(2, job, *HOSTS, *settings)
    assert "Resuming after step 4" in run.notices and "2 xla workers (4 CPU devices; FSDPv2)" in run.notices
    assert "only rehearses" in run.notices and "raytrain check" in run.notices

    model, rows = reference.load(job["model"]["path"]), read_lines(job["data"]["train"])
    expected = reference.train(model, [rows] * 6, [1e-3] * 6, eps=1e-5)
    found = [(line["loss"], line["grad_norm"]) for line in run.lines]
    torch.testing.assert_close(torch.tensor(found), torch.tensor(expected), rtol=1e-5, atol=0)
    assert reference.distance(weights_of(run.folder), dict(model.named_parameters())) < 1e-5
    assert run.metrics["eval_loss"] == pytest.approx(reference.loss(model, rows).item(), rel=1e-5)
    tokenizer = tf.AutoTokenizer.from_pretrained(run.folder / "model")
    for row, generation in zip(rows, read_lines(run.folder / "generations.jsonl"), strict=True):
        prompt = row["input_ids"][: max(1, row["labels"].count(-100))]
        reply = model.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)[0, len(prompt) :]
        assert generation["text"] == tokenizer.decode(reply, skip_special_tokens=True).strip()


@pytest.mark.release
def test_batch_statistics_span_the_hosts_images(job_of):  # noqa: F811
    job = job_of("resnet", count=7)
    rows, model = read_lines(job["data"]["train"]), starting_model(job, workers=3)
    run = train_on(2, job, *HOSTS, BATCH, "parallel.shard=node", "train={batch_size: 7, steps: 1}")
    assert "FSDPv2 in 2 replicas" in run.notices
    ((loss, norm),) = reference.train(model, [rows], [1e-3], loss=loss_for(job, [BATCH]))
    assert (run.lines[0]["loss"], run.lines[0]["grad_norm"]) == pytest.approx((loss, norm), rel=5e-5)


def _processes_in_the_runtime(host):
    import torch_xla.runtime as xr

    from raytrain_app.backends.xla.devices import Devices

    return Devices.start("node").mesh.get_logical_mesh().tolist(), xr.process_count()


def test_the_cpu_runtime_does_not_join_the_processes():
    assert on_ranks(2, _processes_in_the_runtime) == [([[0, 1], [2, 3]], 1)] * 2


@pytest.mark.release
def test_check_passes_on_two_hosts_under_ray(job_for, tmp_path):
    done = raytrain("check", write_job(tmp_path / "job.yaml", job_for("llama")), *HOSTS, LORA, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    names = [check["name"] for check in json.loads(done.stdout)["checks"]]
    assert {"storage", "workers", "fp32", "resume", "export"} <= set(names)
