"""Runs on a disk, on a real MinIO server and on an emulator of GCS, and storage that is slow or fails."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from raytrain_app import RunError, load_job
from raytrain_app.model.load.source import resolve_source
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.storage.location import Location
from raytrain_app.tools.inference.local_model import LocalModel
from raytrain_app.training.checkpoints import tensors
from raytrain_app.training.export.from_checkpoint import export_checkpoint
from tests.support import storage
from tests.support.commands import raytrain, write_job
from tests.support.faults import StopAfter
from tests.support.jobs import LORA, spec_of, train_on

RUN = ["train.steps=6", "checkpoint.every=2"]
WEIGHTS = "model/model.safetensors"


@pytest.mark.cases(ci=1)
def test_a_run_resumes_exports_and_answers_on_every_kind_of_storage(job_for, at, tmp_path):
    job = job_for("llama", rows=[{"prompt": "sky?", "completion": "red"}, {"prompt": "grass?", "completion": "green"}])
    settings = [LORA, *RUN, "name=a run+1"]
    local = train_on(2, job, *settings)
    assert len(train_on(2, job, *settings, f"storage={at('runs')}", task=StopAfter(3)).lines) == 3
    run = train_on(2, job, *settings, f"storage={at('runs')}")
    assert "Resuming after step 3" in run.notices and run.losses == local.losses
    assert (run.folder / WEIGHTS).read_bytes() == (local.folder / WEIGHTS).read_bytes()
    folder = Location.of(str(run.folder))
    assert [name[:11] for name in (folder / "checkpoints").listing()] == ["step-000004", "step-000006"]

    export_checkpoint(str(run.folder), [], "6", str(tmp_path / "out"), print)
    assert (tmp_path / "out" / WEIGHTS).read_bytes() == (local.folder / WEIGHTS).read_bytes()
    replies = [LocalModel(FinishedRun.open(str(each.folder))).answer("sky?", 5) for each in (run, local)]
    assert replies[0] == replies[1]
    files = [folder / name for name, info in folder.listing(recursive=True).items() if info.is_file]
    assert not any(key.encode() in file.read_bytes() for file in files for key in storage.KEYS.values())

    adapter = resolve_source(load_job(job, [LORA, f"model.init_from={folder}"]).model)[0].adapter
    assert adapter.weight_paths()[0].read_bytes() == (local.folder / "adapter/adapter_model.safetensors").read_bytes()

    (folder / "checkpoints/mine/notes.txt").write_bytes(b"mine")
    spec = spec_of(job, "name=a run+1", f"storage={at('runs')}", fresh=True)
    with spec.folder.claim(spec.job, spec.record, fresh=True):
        spec.folder.replace_old_run(spec.job)
        left = [name for name, info in folder.listing(recursive=True).items() if info.is_file and name[0] != "."]
    assert left == ["checkpoints/mine/notes.txt", "job.yaml"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_ranks_tensors_are_spread_over_files_that_plain_torch_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_FILE_BYTES", 10_000)
    state = {f"weight{index}": torch.randn(1000) for index in range(5)}
    files, error = tensors.write_tensors(state, Location.of(tmp_path), None)
    assert error is None and sorted(files) == [".metadata", "__0_0.distcp", "__0_1_0.distcp", "__0_2_0.distcp"]
    loaded = {name: torch.zeros(1000) for name in state}
    dcp.load(loaded, checkpoint_id=tmp_path)
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)


@pytest.mark.release
def test_ray_train_needs_only_the_policy_in_the_docs(job_for, minio_port, s3, tmp_path):
    job, settings = job_for("llama"), ["name=NAME", f"storage={s3('runs')}", "checkpoint={every: 1, keep: 1}"]
    train_on(1, job, *settings, "data.max_length=100")  # so that there are a run to delete and rows to tokenise
    docs = (Path(__file__).parents[3] / "docs/checkpoints.md").read_text()
    policy = re.search(r"```json\n(.*?)```", docs, re.DOTALL)[1].replace("runs/", f"{tmp_path.name}/runs/")
    env = os.environ | storage.keys_limited_to(minio_port, json.loads(policy))
    command = ["train", write_job(tmp_path / "job.yaml", job), *settings, "train.steps=3"]

    done = raytrain(*command, "--fresh", env=env)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    assert json.loads(done.stdout)["metrics"]["steps"] == 3
    assert [name[:11] for name in Location.of(s3("runs/NAME/checkpoints")).listing()] == ["step-000003"]
    elsewhere = f"from pyarrow import fs; s3, path = fs.FileSystem.from_uri({s3('runs/other')!r}); s3.create_dir(path)"
    assert (
        "ACCESS_DENIED"
        in subprocess.run([sys.executable, "-c", elsewhere], env=env, capture_output=True, text=True).stderr
    )


@pytest.fixture
def relayed(minio_port, tmp_path):
    with storage.Relay(minio_port) as relay:
        yield relay, storage.uri(relay.server_port, tmp_path.name)
        relay.shutdown()


@pytest.mark.slow
def test_storage_that_fails_twice_and_then_works(job_for, relayed):
    (relay, uri), job, refused = relayed, job_for("llama"), {}

    def refuses(method, path):
        """Each kind of file's first two writes, which for a shard fails the whole save."""
        kind = re.search(r"__1_0.distcp\?partNumber|checkpoint.json|result.json|safetensors|arrow|job.yaml", path)
        if kind and method == "PUT":
            refused[kind[0]] = refused.get(kind[0], 0) + 1
            return refused[kind[0]] <= 2
        return False

    relay.refuses = refuses
    run = train_on(2, job, *RUN, f"storage={uri}")
    assert len(refused) == 6 and run.notices.count("failed") == 2
    assert (run.folder / WEIGHTS).read_bytes() == (train_on(2, job, *RUN).folder / WEIGHTS).read_bytes()


@pytest.mark.release
def test_storage_that_refuses_for_good_ends_the_run_promptly_and_loses_no_checkpoint(job_for, relayed):
    (relay, uri), job, began = relayed, job_for("llama"), []

    def refuses(method, path):
        if "step-000004" in path and not began:
            began.append(time.monotonic())
        return bool(began)

    relay.refuses, settings = refuses, ["train.steps=40", "checkpoint.every=2", f"storage={uri}"]
    with pytest.raises(RunError, match=r"failed 3 times in a row.* continue after step 2"):
        train_on(2, job, *settings)
    assert time.monotonic() - began[0] < 120
    with pytest.raises(RunError, match=r"storage: can't use s3://"):
        train_on(2, job, *settings)

    relay.refuses = lambda method, path: False
    assert "Resuming after step 2" in train_on(1, job, *settings, "checkpoint.every=null").notices
    assert json.loads((Location.of(uri) / "run/result.json").read_bytes())["steps"] == 40
