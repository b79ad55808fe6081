"""Runs in object storage, on a real MinIO server, and storage that fails."""

import json
import re
import time

import pytest

from raytrain_app import RunError
from raytrain_app.job.location import Location
from raytrain_app.training.answerer import Answerer
from raytrain_app.training.checkpoint_export import export_checkpoint
from raytrain_app.training.finished import FinishedRun
from tests.support import storage
from tests.support.faults import StopAfter
from tests.support.jobs import LORA, train_on

RUN = ["train.steps=6", "checkpoint.every=2"]
WEIGHTS = "model/model.safetensors"


def test_a_run_resumes_exports_and_answers_from_object_storage(job_for, s3, tmp_path):
    job = job_for("llama", rows=[{"prompt": "sky?", "completion": "red"}, {"prompt": "grass?", "completion": "green"}])
    settings = [LORA, *RUN, "name=a run+1"]
    local = train_on(2, job, *settings)
    assert len(train_on(2, job, *settings, f"storage={s3('runs')}", task=StopAfter(3)).lines) == 3
    run = train_on(2, job, *settings, f"storage={s3('runs')}")
    assert "Resuming after step 3" in run.notices and run.losses == local.losses
    assert (run.folder / WEIGHTS).read_bytes() == (local.folder / WEIGHTS).read_bytes()
    assert [name[:11] for name in (run.folder / "checkpoints").listing()] == ["step-000004", "step-000006"]

    export_checkpoint(str(run.folder), [], "6", str(tmp_path / "out"), print)
    assert (tmp_path / "out" / WEIGHTS).read_bytes() == (local.folder / WEIGHTS).read_bytes()
    replies = [Answerer(FinishedRun.open(str(each.folder))).answer("sky?", 5) for each in (run, local)]
    assert replies[0] == replies[1]
    files = [run.folder / name for name, info in run.folder.listing(recursive=True).items() if info.is_file]
    assert not any(key.encode() in file.read_bytes() for file in files for key in storage.KEYS.values())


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


@pytest.mark.slow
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
