"""Each tracker's own store, read back after a run that was killed and continued."""

import json
import struct
import threading

import pytest

from raytrain_app import JobError, load_job
from raytrain_app.reporting import trackers
from raytrain_app.reporting.trackers import tracking
from raytrain_app.run.folder import RunFolder
from tests.support.commands import free_port, wait_until
from tests.support.faults import DieAt
from tests.support.jobs import read_lines, spec_of, train_on

RUN = ["train.steps=6", "checkpoint.every=2", "eval.every=3", "report.project=Tests and more"]


@pytest.fixture
def job(job_for, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb"))
    monkeypatch.chdir(tmp_path)
    job = job_for("llama")
    job["data"]["eval"] = job["data"]["train"]
    return job


def tracked(job, *overrides, said, **options):
    loaded = load_job(job, [*RUN, *overrides])
    folder = RunFolder.of(loaded)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunFolder, "of", lambda _: folder)  # one command, as the tracker and the workers share it
        with tracking(loaded, folder, lambda event: said.append(event.text)):
            return train_on(1, job, *RUN, *overrides, **options)


def from_tensorboard(folder, name):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "tensorboard"), purge_orphaned_data=False).Reload()
    return [(each.step, each.value) for each in events.Scalars(name)]


def from_mlflow(folder, name):
    from mlflow import MlflowClient

    client = MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("Tests and more").experiment_id])
    assert (run.info.run_name, run.info.status, run.data.params["train.steps"]) == ("run", "FINISHED", "6")
    return sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, name))


def wandb_records(file):
    """A LevelDB log after a header of 7 bytes: blocks of 32 KiB, in which a record may be cut into pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pieces = file.read_bytes(), 7, b""
    while at < len(content):
        _, length, kind = struct.unpack_from("<IHB", content, at)
        pieces, at = pieces + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""
        at += left if (left := -at % 32768) < 7 else 0


def from_wandb(folder, name):
    files = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    assert len(files) == 2 and len({(each.run.run_id, each.run.project) for each in records if each.run.run_id}) == 1
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
    ]
    return [(row["_step"], row[name]) for row in rows if name in row]


@pytest.mark.slow
def test_each_tracker_has_one_run_with_each_step_once(job):
    said, all_three = [], "report.trackers=[tensorboard, mlflow, wandb]"
    job["report"] = {"entity": "team", "tags": ["first", "second"]}
    with pytest.raises(EOFError):
        tracked(job, all_three, said=said, task=DieAt(4, saved=2))
    assert len(read_lines(RunFolder.of(load_job(job)).metrics)) == 3
    trained = tracked(job, all_three, said=said)
    assert said == [] and "Resuming after step" in trained.notices
    described = [
        each.run for file in trained.folder.glob("wandb/offline-run-*/*.wandb") for each in wandb_records(file)
    ]
    assert {(run.entity, *run.tags) for run in described if run.run_id} == {("team", "first", "second")}

    evaluations = [trained.metrics["initial_eval_loss"], trained.lines[2]["eval_loss"], trained.lines[5]["eval_loss"]]
    for read in (from_tensorboard, from_mlflow, from_wandb):
        for name, steps, values in (("loss", range(1, 7), trained.losses), ("eval_loss", (0, 3, 6), evaluations)):
            found = read(trained.folder, name)
            assert [step for step, _ in found] == list(steps), read
            assert [value for _, value in found] == pytest.approx(values, rel=1e-6)


@pytest.mark.slow
def test_tensorboard_files_reach_object_storage(job, s3, tmp_path):
    trained = tracked(job, "report.trackers=[tensorboard]", f"storage={s3('runs')}", said=[])
    (name,) = (trained.folder / "tensorboard").listing()
    (trained.folder / "tensorboard" / name).download(tmp_path / "tensorboard" / name)
    assert [value for _, value in from_tensorboard(tmp_path, "loss")] == pytest.approx(trained.losses)


def test_a_tracker_that_fails_is_named_once_and_catches_up_later(job, monkeypatch):
    said = []
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{free_port()}")
        patch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        trained = tracked(job, "report.trackers=[mlflow]", said=said)
    (warning,) = said
    assert trained.metrics["steps"] == 6 and "the mlflow tracker failed" in warning and "hunter2" not in warning

    loaded = load_job(job, [*RUN, "report.trackers=[mlflow]"])
    with tracking(loaded, RunFolder.of(loaded), said.append):
        pass
    assert [value for _, value in from_mlflow(trained.folder, "loss")] == trained.losses


def test_a_tracker_that_hangs_is_left_behind(job, monkeypatch):
    said, release = [], threading.Event()
    monkeypatch.setitem(trackers.TRACKERS, "mlflow", lambda *_: release.wait() and 1 / 0)
    monkeypatch.setattr(trackers, "SECONDS_TO_FINISH", 1)
    assert tracked(job, "report.trackers=[mlflow]", said=said).metrics["steps"] == 6
    release.set()
    wait_until(lambda: "mlflow" not in [thread.name for thread in threading.enumerate()], 10)
    assert len(said) == 1 and "no answer in 1 s" in said[0]


def test_a_missing_library_is_named_before_training(job, monkeypatch):
    monkeypatch.setattr(trackers, "find_spec", lambda _: None)
    with pytest.raises(JobError, match=r"report\.trackers: wandb is not installed; pip install"):
        spec_of(job, "report.trackers=[wandb]")


def test_mlflows_default_store_is_warned_of_where_it_would_be_lost(job, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    said = []
    tracked(job, "report.trackers=[mlflow]", said=said)
    (warning,) = said
    assert f"MLflow writes to {tmp_path}, which is lost with this pod" in warning and (tmp_path / "mlflow.db").exists()
