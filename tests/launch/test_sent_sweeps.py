"""A sweep in the bundle of `raytrain submit`, and in a manifest."""

import zipfile
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from raytrain_app import JobError
from raytrain_app.cli.main import app
from raytrain_app.launch.kubernetes.sweeps import sweep_manifest
from raytrain_app.launch.submit.bundle import write_sweep_bundle
from raytrain_app.tools.sweep.arguments import sweep_from_arguments
from raytrain_app.tools.sweep.trials import axes_of, make_sweep
from tests.launch.kubernetes.jobs import AWKWARD, JOB
from tests.support.commands import write_job
from tests.support.jobs import read_lines, token_rows, write_rows

WITH_EVAL = "data.eval=s3://bucket/eval.jsonl"


def ignore(_):
    pass


def objects_of(grid, *overrides, kind="rayjob", **options):
    sweep = make_sweep(JOB, [WITH_EVAL, *overrides, *axes_of(grid)], **options)
    return sweep, list(yaml.safe_load_all(sweep_manifest(sweep, kind, ignore, planned=False)))


def test_the_bundle_has_each_trials_data_once_and_gives_the_same_trials(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = {"a.jsonl": token_rows()[:3], "b.jsonl": token_rows()[3:]}
    for name, content in rows.items():
        write_rows(Path(name), content)
    for module in ("first", "second"):
        Path(f"{module}.py").write_text("def score(predictions, rows): return 1")
    grid = {"data.train": list(rows), "eval.metrics": [["first:score"], ["second:score"]]}
    sweep = make_sweep(JOB, ["data.eval=a.jsonl", *axes_of(grid)], stops_early=True, concurrent=3)
    write_sweep_bundle(sweep, tmp_path / "sent.zip", ignore)
    with zipfile.ZipFile("sent.zip") as bundle:
        names = [name for name in bundle.namelist() if not name.startswith("raytrain_app/")]
        bundle.extractall("sent", names)
    assert sorted(name.rpartition("-")[2] for name in names) == [
        *("a.jsonl", "a.jsonl", "b.jsonl", "first.py", "second.py", "sweep.yaml")
    ]
    monkeypatch.chdir("sent")
    sent = sweep_from_arguments("sweep.yaml", [], False, None, ignore)
    assert (sent.name, sent.stops_early, sent.concurrent) == ("notes", True, 3)
    for here, there in zip(sweep.trials, sent.trials, strict=True):
        assert (there.values, there.job.name, there.job.eval) == (here.values, here.job.name, here.job.eval)
        (file,) = Path().glob(there.job.data.train[0].path)
        assert read_lines(file) == rows[here.values["data.train"]]


def test_a_manifest_carries_the_trials_in_its_config_map_and_no_text_in_its_entrypoint(tmp_path):
    sweep, (config_map, rayjob) = objects_of({"data.system": [AWKWARD, "007"], "train.learning_rate": [1e-5]})
    assert rayjob["metadata"]["name"] == "notes-sweep"
    assert rayjob["spec"]["entrypoint"] == "python -m raytrain_app sweep /etc/raytrain/sweep.yaml"
    (tmp_path / "sweep.yaml").write_text(config_map["data"]["sweep.yaml"], encoding="utf-8")
    carried = sweep_from_arguments(str(tmp_path / "sweep.yaml"), [], False, None, ignore)
    assert [(each.values, each.job.name) for each in carried.trials] == [
        (each.values, each.job.name) for each in sweep.trials
    ]
    assert [(job.data.system, job.parallel.device) for job in carried.jobs] == [(AWKWARD, "cuda"), ("007", "cuda")]


@pytest.mark.parametrize(
    ("workers", "concurrent", "pods", "gpus"), [([2, 16], None, 2, 8), ([1, 2], 2, 2, 2), ([4, 12], 5, 4, 6)]
)
def test_the_pods_hold_the_largest_trial_as_many_times_as_trials_train_at_once(workers, concurrent, pods, gpus):
    _, objects = objects_of({"parallel.workers": workers}, "cluster.workers_per_node=auto", concurrent=concurrent)
    (group,) = objects[1]["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert (group["minReplicas"], group["maxReplicas"]) == (pods, pods)
    assert (limits["nvidia.com/gpu"], limits["memory"]) == (str(gpus), f"{24 * gpus}Gi")


@pytest.mark.parametrize(
    ("grid", "kind", "message"),
    [
        ({"seed": [1, 2]}, "pytorchjob", "--kind: a sweep runs on Ray Tune"),
        ({"data.train": ["s3://bucket/a.jsonl", "b.jsonl"]}, "rayjob", "data.train: a pod can't reach b.jsonl"),
        ({"parallel.device": ["cpu", "cuda"]}, "rayjob", "parallel.device: the trials of a manifest share its pods"),
    ],
)
def test_a_manifest_that_could_not_train_every_trial_is_refused(grid, kind, message):
    with pytest.raises(JobError, match=message):
        objects_of(grid, kind=kind)


@pytest.mark.parametrize(
    ("options", "message"), [(["--stop-early"], "add --sweep"), (["--sweep", "--check"], "leave --sweep out")]
)
def test_options_that_contradict_each_other_are_refused(tmp_path, options, message):
    with pytest.raises(JobError, match=message):
        CliRunner().invoke(app, ["manifest", write_job(tmp_path / "job.yaml", JOB), *options], catch_exceptions=False)
