"""The command on a Ray of its own."""

import json
import os
import re
import shutil
import signal
import subprocess
from ipaddress import ip_address
from pathlib import Path

import pytest

from raytrain_app.run.status import KILLED
from raytrain_app.tools.operating.listing import list_runs
from tests.support import reference
from tests.support.commands import COMMAND, Marked, raytrain, wait_until, write_job
from tests.support.jobs import read_lines, train_on


def is_loopback(address):
    return ip_address(address.removeprefix("::ffff:")).is_loopback


@pytest.mark.slow
def test_four_workers_on_any_number_of_cores_train_exactly_quietly_and_leave_nothing_behind(job_for, tmp_path):
    job, marked = job_for("llama"), Marked()
    path = write_job(tmp_path / "first.yaml", job)
    settings = ["train.steps=3", "train.batch_size=5", "data.eval=train.jsonl"]
    done = raytrain("train", path, *settings, "parallel.workers=4", "parallel.context=2", env=marked.env, cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    assert marked.processes() == []
    result, rows = json.loads(done.stdout), read_lines(job["data"]["train"])
    model = reference.load(job["model"]["path"])
    expected = reference.train(model, [rows[:5], rows[5:], rows[:5]], [1e-3] * 3)
    folder = tmp_path / "runs/first"
    assert [line["loss"] for line in read_lines(folder / "metrics.jsonl")] == pytest.approx(
        [x for x, _ in expected], rel=1e-5
    )
    assert result["metrics"]["eval_loss"] == pytest.approx(reference.loss(model, rows).item(), rel=1e-5)
    assert reference.distance(reference.load(result["model"]).state_dict(), model.state_dict()) < 1e-4
    assert {p.name for p in folder.glob("*")} == {
        ".attempts",
        ".job.yaml",
        *(f".{name}.files" for name in ("model", "metrics.jsonl", "result.json", "report.html", "starts.jsonl")),
        "checkpoints",
        "row-digests.bin",
        "job.yaml",
        "metrics.jsonl",
        "model",
        "result.json",
        "ray.log",
        "report.html",
        "starts.jsonl",
    }
    assert re.search(r"step 3/3  loss \S+  \S+ tokens/s  \S+ left", done.stderr) and len(done.stderr.splitlines()) < 15
    assert "Started training worker group of size 4" in (folder / "ray.log").read_text()

    again = raytrain("train", path, *settings, cwd=tmp_path)
    assert json.loads(again.stdout) == result and "already finished" in again.stderr and "Ray" not in again.stderr
    other = raytrain("train", path, *settings, "seed=1", cwd=tmp_path)
    assert other.returncode == 2 and "seed: was 0, now 1" in other.stderr and "name=" in other.stderr


@pytest.mark.cases(fast=1, ci=2)
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.stepz=3"], "train.stepz: unknown key; did you mean steps?"),
        (["train.steps=soon"], "train.steps: 'soon' is not valid"),
        (["parallel.workers=4", "parallel.context=3"], "parallel.context: 3 does not divide 4 workers; use 1, 2 or 4"),
        (["data.train=absent.jsonl"], "data.train: can't read"),
        (["parallel.device=cuda", "parallel.workers=999"], "parallel.workers: 999 on cuda needs a GPU each"),
    ],
)
def test_a_wrong_job_exits_2_before_ray_starts(job_for, tmp_path, settings, message):
    done = raytrain("train", write_job(tmp_path / "job.yaml", job_for("llama")), *settings)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.splitlines()[-1].startswith(message) and "Traceback" not in done.stderr
    assert not (tmp_path / "runs/job").exists()


def saved_step(tmp_path):
    """The run's one checkpoint has to be of its last step."""
    (manifest,) = (tmp_path / "runs/job/checkpoints").glob("*/checkpoint.json")
    step = json.loads(manifest.read_text())["step"]
    assert step == len(read_lines(tmp_path / "runs/job/metrics.jsonl"))
    return step


@pytest.fixture
def running(job_for, tmp_path):
    """A long run that has made its first step, and prints through `tee`."""
    marked, metrics = Marked(), tmp_path / "runs/job/metrics.jsonl"
    command = [*COMMAND, "train", write_job(tmp_path / "job.yaml", job_for("llama")), "train.steps=1000000"]
    with (tmp_path / "stderr").open("w") as stderr:
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen([*command, "parallel.workers=2"], env=marked.env, process_group=0, **streams)
        with process.stdout:
            tee = subprocess.Popen(["cat"], stdin=process.stdout, stdout=stderr, process_group=process.pid)
    try:
        wait_until(lambda: process.poll() is not None or (metrics.exists() and metrics.stat().st_size))
        assert process.poll() is None, (tmp_path / "stderr").read_text()
        yield process, marked
    finally:
        marked.kill()
        process.wait()
        tee.wait()


@pytest.mark.slow
def test_it_listens_on_loopback_only_with_a_token_and_ctrl_c_saves_though_it_ends_tee(running, tmp_path):
    process, marked = running
    processes = marked.processes()
    assert sum("RayTrainWorker" in " ".join(each.cmdline()) for each in processes) == 2
    sockets = [connection for each in processes for connection in each.net_connections()]
    assert sockets and all(is_loopback(connection.laddr.ip) for connection in sockets)
    raylet = next(each for each in processes if each.name() == "raylet")
    assert raylet.environ()["RAY_AUTH_MODE"] == "token"
    token, scratch = raylet.environ()["RAY_AUTH_TOKEN"], Path(raylet.environ()["HOME"])
    files = [path for folder in (scratch, tmp_path) for path in folder.rglob("*") if path.is_file()]
    assert not [path for path in files if token.encode() in path.read_bytes()]

    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    assert process.wait(60) == 130
    assert marked.processes() == [] and not scratch.exists()
    assert saved_step(tmp_path) > 0 and list_runs(str(tmp_path / "runs/job"))[0].state == "stopped"


@pytest.mark.release
def test_a_killed_command_takes_its_ray_with_it_and_shows_as_failed(running, tmp_path):
    process, marked = running
    assert [run.state for run in list_runs(str(tmp_path / "runs"))] == ["running"]
    process.kill()
    wait_until(lambda: marked.processes() == [], 30)
    (run,) = list_runs(str(tmp_path / "runs"))
    assert (run.state, run.reason) == ("failed", KILLED) and run.step > 0


@pytest.mark.slow
def test_it_reaches_for_no_address_but_loopback(job_for, tmp_path):
    isolated = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not all(map(shutil.which, ("strace", "unshare", "ip"))) or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs strace and a network namespace")
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,bind", "-o", tmp_path / "trace"]
    command = [*COMMAND, "train", write_job(tmp_path / "job.yaml", job_for("llama")), "parallel.workers=2"]
    subprocess.run([*isolated, *trace, *command], check=True, timeout=600)
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text()))
    assert addresses and [address for address in addresses if not is_loopback(address)] == []


@pytest.mark.release
def test_evaluate_and_generate(job_for, tmp_path):
    job = job_for("llama", rows=[{"prompt": "sky?", "completion": "blue"}, {"prompt": "grass?", "completion": "green"}])
    settings = ["train.steps=40", "train.learning_rate=1e-2"]
    run = train_on(1, job, *settings).folder
    assert raytrain("generate", run, input="grass?\n\nsky?\n").stdout == "green\nblue\n"

    assert "there is no eval data" in raytrain("evaluate", run).stderr
    settings = [f"data.eval={job['data']['train']}", "eval.metrics=[exact_match]", "parallel.workers=2"]
    done = raytrain("evaluate", run, *settings, "--output", tmp_path / "replies.jsonl")
    assert json.loads(done.stdout)["eval_exact_match"] == 100, done.stderr
    assert [line["text"] for line in read_lines(tmp_path / "replies.jsonl")] == ["blue", "green"]
