"""Whole sweeps on real Rays, compared with separate runs."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch
import yaml

import raytrain_app
from raytrain_app.storage.location import Location
from raytrain_app.tools.operating.listing import list_runs
from tests.support.cluster import cluster, workers_of
from tests.support.commands import COMMAND, Background, raytrain, wait_until, write_job
from tests.support.faults import kept_steps, weights_of
from tests.support.jobs import LORA, read_lines, token_rows, train_on

pytestmark = pytest.mark.release

WARM = "Using the workers of the last trial."
LONG = ["train.steps=150", "train.batch_size=3", "data.shuffle=true"]


@pytest.fixture
def job(job_for):
    job = job_for("llama") | {"name": "job", "parallel": {"threads": 1}}
    job["data"]["eval"] = job["data"]["train"]
    return job


@pytest.fixture
def file(job, tmp_path):
    return write_job(tmp_path / "job.yaml", job)


def losses(folder):
    return [json.loads(line)["loss"] for line in (Location.of(folder) / "metrics.jsonl").read_bytes().splitlines()]


def starts(storage):
    return {path.parent.name: len(read_lines(path)) for path in Path(storage).glob("*/starts.jsonl")}


def test_warm_trials_equal_separate_runs_though_one_diverges_and_one_fails(job, file, tmp_path):
    shared = ["train.steps=4", "train.batch_size=3", LORA, "model.lora.dropout=0.1", "parallel.workers=2"]
    done = raytrain("sweep", file, "train.learning_rate=[1e-3, 1e-2, 1e30, 1e-4]", *shared, "--json")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Starting a local Ray") == 1 and done.stderr.count(WARM) == 2
    *finished, diverged = json.loads(done.stdout)["trials"]
    assert (diverged["state"], diverged["values"]) == ("diverged", {"train.learning_rate": 1e30})
    scores = []
    for trial in finished:
        rate = trial["values"]["train.learning_rate"]
        alone = train_on(2, job, *shared, f"train.learning_rate={rate}", f"name=alone-{rate}")
        assert losses(trial["folder"]) == alone.losses and trial["score"] == alone.metrics["eval_loss"]
        torch.testing.assert_close(weights_of(trial["folder"]), weights_of(alone.folder), rtol=0, atol=0)
        assert {path.name for path in Path(trial["folder"]).iterdir()} == {*os.listdir(alone.folder), "ray.log"}  # noqa: PTH208
        scores.append(trial["score"])
    assert scores == sorted(scores) and len(scores) == 3

    before = starts(job["storage"])
    blocked = Path(job["storage"], "job-train.learning_rate=0.002")
    command = [*COMMAND, "sweep", file, "train.learning_rate=[5e-3, 1e30, 2e-3, 1e-3, 3e-3]", *shared]
    with Background(command, tmp_path / "log") as extended:
        extended.wait_for("Starting a local Ray")
        blocked.mkdir()
        (blocked / "mine.txt").write_text("not a run")
        assert extended.process.wait(600) == 1
        assert f"{blocked.name} failed: name: {blocked} holds files" in extended.said
        wait_until(lambda: not extended.marked.processes(), 30)
    assert starts(job["storage"]) == before | {f"job-train.learning_rate={rate}": 1 for rate in (0.005, 0.003)}


def test_a_sweep_survives_a_lost_worker_a_kill_ctrl_c_and_stop(job, file, tmp_path):
    command = [*COMMAND, "sweep", file, "seed=[1, 2, 3, 4]", *LONG, "checkpoint.every=25"]
    runs = Path(job["storage"])
    with Background(command, tmp_path / "first") as first:
        first.wait_for("Trial 2 of 4", WARM, "checkpoint saved")
        workers_of(first.marked)[0].kill()
        first.wait_for("Retry 1 of 3", "Resuming", "checkpoint saved")
        first.process.kill()
        wait_until(lambda: not first.marked.processes(), 60)
    assert [run.state for run in list_runs(str(runs))] == ["finished", "failed"]
    with Background(command, tmp_path / "second") as second:
        second.wait_for("1 trial of 4 already ended", "Trial 2 of 4", "Resuming", "Trial 3 of 4", "tokens/s")
        second.process.send_signal(signal.SIGINT)
        assert second.process.wait(240) == 130 and "The same command continues it." in second.said
    *_, interrupted = listed = list_runs(str(runs))
    assert [run.state for run in listed] == ["finished", "finished", "stopped"]
    assert kept_steps(interrupted.folder)[-1] == interrupted.step < 150
    with Background(command, tmp_path / "third") as third:
        third.wait_for("Trial 3 of 4", "Loading")
        assert raytrain("stop", interrupted.folder).returncode == 0
        assert third.process.wait(600) == 0
    assert [run.state for run in list_runs(str(runs))] == ["finished", "finished", "stopped", "finished"]
    assert starts(runs)["job-seed=1"] == 1
    assert losses(runs / "job-seed=2") == train_on(1, job, *LONG, "seed=2", "name=alone").losses


def test_python_stops_the_worse_trial_early_only_when_asked(job):
    def sweep(**options):
        grid = {"train.learning_rate": [1e-2, 1e-6]}
        return raytrain_app.sweep(job, grid, [*LONG, "eval.every=0.25"], eval_data=token_rows()[:3], **options).trials

    good, bad = sweep(stop_early=True)
    assert (good.state, good.rank, bad.state, bad.rank) == ("finished", 1, "stopped", None)
    assert bad.reason == "it was behind the other trials of its sweep"
    assert 37 <= len(losses(bad.folder)) == kept_steps(bad.folder)[-1] < 150
    assert sweep(stop_early=True) == [good, bad] and set(starts(job["storage"]).values()) == {1}
    assert [(trial.state, trial.rank) for trial in sweep()] == [("finished", 1), ("finished", 2)]


def test_a_manifests_trials_share_two_nodes_and_object_storage(job, file, s3, tmp_path):
    """Three trials are let in at once, so one waits for a node for longer than `parallel.wait`."""
    paths = {key: job[key][name] for key, name in (("model", "path"), ("data", "train"))}
    pods = ["cluster.image=image", f"cluster.image_paths={list(paths.values())}", "parallel={device: cpu, threads: 1}"]
    arguments = ["seed=[1, 2, 3]", *LONG, *pods, "parallel.wait=1", "storage=s3://bucket/runs"]
    done = raytrain("manifest", file, *arguments, "--sweep", "--concurrent", "3")
    assert done.returncode == 0, done.stderr
    carried = next(yaml.safe_load_all(done.stdout))["data"]["sweep.yaml"]
    (tmp_path / "sweep.yaml").write_text(carried.replace("s3://bucket/runs", s3("runs")))
    with cluster(tmp_path / "cluster") as nodes:
        nodes.add_node(), nodes.add_node()
        done = raytrain("sweep", tmp_path / "sweep.yaml", "--json", env=os.environ | nodes.env)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert [trial["state"] for trial in result["trials"]] == ["finished"] * 3 and Location.of(result["page"]).exists()
    stepping = [line[:3] for line in done.stderr.splitlines() if "tokens/s" in line]
    changes = sum(one != other for one, other in zip(stepping, stepping[1:], strict=False))  # noqa: RUF007
    assert set(stepping) == {"[1]", "[2]", "[3]"} and changes > 2, done.stderr
    best = result["trials"][0]
    assert losses(best["folder"]) == train_on(1, job, *LONG, f"seed={best['values']['seed']}").losses


def test_a_submitted_sweep_returns_its_ranking(network, job, tmp_path, monkeypatch):
    auth = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": network.token}
    head = network.add_host({}, has_raytrain=False)
    start = ["ray", "start", "--block", "--head", "--num-cpus=2", "--dashboard-host=0.0.0.0"]
    node = head.start([*start, f"--node-ip-address={head.ip}"], **auth)
    alone = train_on(1, job, "train.steps=2", "train.learning_rate=1e-2")
    job["model"]["path"] = network.upload(job["model"]["path"], "model")
    file = write_job(tmp_path / "job.yaml", job | {"storage": network.uri("runs")})
    node.wait_for("will now block")
    arguments = [file, "train.learning_rate=[1e-4, 1e-2]", "train.steps=2", f"--address=http://{head.ip}:8265"]
    done = network.run([*COMMAND, "submit", *arguments, "--sweep"], **auth)
    assert done.returncode == 0 and WARM in done.stderr, done.stderr
    result = json.loads(done.stdout)
    assert [trial["values"]["train.learning_rate"] for trial in result["trials"]] == [1e-2, 1e-4]
    assert result["trials"][0]["score"] == pytest.approx(alone.metrics["eval_loss"], rel=1e-5)
    assert (network.download("runs") / "job-sweep.html").exists()
