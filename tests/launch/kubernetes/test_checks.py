"""What `manifest` refuses or says before anything is applied."""

import json
from pathlib import Path

import pytest

from raytrain_app import JobError, load_job
from raytrain_app.launch.kubernetes import manifest
from raytrain_app.launch.kubernetes.checks.inputs import check_inputs
from raytrain_app.prepare import remote_rows
from raytrain_app.storage.location import Location
from tests.launch.kubernetes.jobs import JOB, OBJECT_KINDS
from tests.support.jobs import write_rows

ROWS = [{"note": f"sky {number}", "event": "blue"} for number in range(300)]
TEMPLATES = ["data.prompt='{note}'", "data.completion='{event}'"]


def said_about(kind, *overrides, job=JOB, planned=False):
    said = []
    manifest(load_job(job, overrides), kind, said.append, planned=planned)
    return "\n".join(notice.text for notice in said)


@pytest.fixture
def job(tiny, tmp_path):
    """Its files are both here and in the image."""
    model = tiny("llama")
    cluster = {"image": "raytrain", "image_paths": [str(tmp_path), str(Path(model).parent)]}
    files = {"model": {"path": model}, "data": {"train": write_rows(tmp_path / "train.jsonl", ROWS)}}
    return load_job(JOB | files | {"cluster": cluster, "parallel": {"workers": 1, "device": "cpu"}}, TEMPLATES)


def checked(job, *overrides):
    said = []
    check_inputs([load_job(job, overrides)], said.append)
    return "\n".join(notice.text for notice in said)


def test_a_column_that_the_rows_lack_is_refused_even_if_only_the_pods_have_the_model(job, tmp_path):
    with pytest.raises(JobError, match=r"train.jsonl.*1: data.prompt names the column nte, .* did you mean note"):
        said_about("rayjob", "data.prompt='{nte}'", f"model.path={tmp_path}/in/the/image", job=job, planned=True)


@pytest.mark.parametrize(
    ("last_row", "overrides", "message"),
    [
        ({"note": "sky"}, [], r"301: data.completion names the column event, .* data.bad_rows: skip"),
        ({"note": "sky " * 80, "event": "blue"}, ["data.max_length=64"], r"data.train: .*301 has .* data.overlong"),
        ({"note": "sky", "event": "blue", "reasoning": "light"}, [], r"301: .*reasoning"),
        (ROWS[0], ["eval.every=2"], "data.eval: missing"),
    ],
)
def test_a_mistake_that_the_pods_would_find_is_refused(job, tmp_path, last_row, overrides, message):
    write_rows(tmp_path / "train.jsonl", [*ROWS, last_row])
    with pytest.raises(JobError, match=message):
        checked(job, *overrides)


def test_the_eval_data_and_the_model_are_checked_too(job, tmp_path):
    with pytest.raises(JobError, match=r"eval.jsonl.*names the column note"):
        checked(job, f"data.eval={write_rows(tmp_path / 'eval.jsonl', [{'text': 'sky'}])}")
    with pytest.raises(JobError, match=r"^parallel\.experts"):
        checked(job, "parallel={workers: 2, experts: 2}")


def test_a_valid_job_passes_without_its_modules_and_nothing_is_written(job, tmp_path):
    write_rows(tmp_path / "train.jsonl", [{"note": "sky"}, *ROWS])
    own_metric = "eval.metrics=['only_in_the_image:score']", "data.eval_fraction=0.1"
    assert checked(job, *own_metric, "data.bad_rows=skip", f"storage={tmp_path}/runs") == ""
    assert [path.name for path in tmp_path.iterdir()] == ["train.jsonl"]


@pytest.mark.slow
def test_the_start_of_data_in_object_storage_is_checked(job, s3, tmp_path, monkeypatch):
    monkeypatch.setattr(remote_rows, "_MOST_BYTES", 4000)
    Location.of(s3("rows.jsonl")).upload(Path(write_rows(tmp_path / "rows.jsonl", [ROWS[0], {"note": "sky"}, *ROWS])))
    for key in ("train", "eval"):
        with pytest.raises(JobError, match=r"^rows.jsonl.*2: data.completion names the column event"):
            checked(job, f"data.{key}={s3('rows.jsonl')}")
    assert checked(job, f"data.train={json.dumps({'path': s3('rows.jsonl'), 'limit': 1})}") == ""
    assert checked(job, f"data.train={s3('absent.jsonl')}").startswith("data.train was not checked (")


def test_data_that_only_the_pods_have_is_said_to_be_unchecked(job):
    assert checked(job, "data.train=/opt/data/rows.jsonl").startswith("data.train was not checked (")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["report.trackers=[wandb]"], "Warning: report.trackers: wandb needs WANDB_API_KEY, which the pods lack"),
        (["report.trackers=[wandb]", "cluster.secrets=[keys]"], "WANDB_API_KEY, so one of the pods' Secrets"),
        (["report.trackers=[wandb]", "cluster.secrets={WANDB_API_KEY: wandb}"], None),
        (["report.trackers=[wandb, tensorboard]", "cluster.env.WANDB_MODE=offline"], None),
        (["report.trackers=[mlflow]"], "mlflow needs MLFLOW_TRACKING_URI"),
        (["export.hub=me/model"], "export.hub needs HF_TOKEN"),
        (["eval.metrics=['absent:score']"], "the module absent is not in the working folder, so every node needs"),
    ],
)
@pytest.mark.parametrize("kind", ["rayjob", "trainjob"])
def test_what_the_pods_will_lack_is_named(kind, overrides, expected):
    said = said_about(kind, *overrides)
    assert expected in said if expected else "needs" not in said


@pytest.mark.parametrize("kind", OBJECT_KINDS)
def test_the_resources_that_a_kueue_queue_must_cover_are_named(kind):
    said = said_about(kind, "cluster.queue=gpus", "cluster.rdma={rdma/ib: 1}")
    assert "behind gpus covers cpu, ephemeral-storage, memory, nvidia.com/gpu, rdma/ib." in said


def test_the_manuals_queue_covers_all_that_a_gpu_job_asks_for(pytestconfig):
    names = said_about("rayjob", "cluster.queue=gpus").partition("covers ")[2].partition(".\n")[0]
    assert f"coveredResources: [{names}]" in (pytestconfig.rootpath / "docs/kubernetes.md").read_text()


@pytest.mark.parametrize("kind", OBJECT_KINDS)
def test_a_patch_that_breaks_restricted_is_named(kind):
    patch = {"spec": {"containers": [{"securityContext": {"capabilities": {"add": ["IPC_LOCK"]}}}]}}
    said = said_about(kind, f"cluster.worker_patch={json.dumps(patch)}")
    assert "no longer meet the restricted Pod Security Standard (the capability IPC_LOCK in " in said
    assert "restricted" not in said_about(kind)


@pytest.mark.parametrize(
    ("override", "is_said"),
    [
        ("seed=1", True),
        ("cluster.rdma={rdma/ib: 1}", False),
        ("cluster.worker_patch={spec: {containers: [{resources: {limits: {rdma/hca: 1}}}]}}", False),
        ("cluster.workers_per_node=4", False),
        ("parallel.device=cpu", False),
    ],
)
def test_gpus_on_several_nodes_without_rdma_are_named(override, is_said):
    assert ("no RDMA" in said_about("rayjob", override)) == is_said
