"""On one machine. The rehearsals of Kubeflow's kinds cover several, and resuming."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from raytrain_app.tools.operating.following import log_of, stop
from raytrain_app.tools.operating.listing import list_runs
from tests.support import reference
from tests.support.commands import Background, Marked, free_port, wait_until, write_job
from tests.support.faults import kept_steps
from tests.support.jobs import read_lines, token_rows

pytestmark = pytest.mark.slow

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def command_for(*arguments, workers=2):
    options = [f"--nproc-per-node={workers}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [Path(sys.executable).with_name("torchrun"), *options, "-m", "raytrain_app", *arguments]


def torchrun(folder, *arguments):
    (folder / "ray.py").write_text("raise ImportError('Ray is not installed')")
    env = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK}
    return subprocess.run(command_for(*arguments), cwd=folder, env=env, capture_output=True, text=True, timeout=300)


def test_it_trains_and_evaluates_without_ray_and_says_each_thing_once(job_for, tmp_path):
    job = job_for("llama")
    path = write_job(tmp_path / "job.yaml", job)
    done = torchrun(tmp_path, "train", path, "parallel={workers: 8, context: 2}")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    expected = reference.loss(reference.load(job["model"]["path"]), token_rows()).item()
    assert result["metrics"]["loss"] == pytest.approx(expected, rel=1e-5)
    assert done.stderr.count("torchrun started 2 workers, not 8") == done.stderr.count("data 1 x context 2") == 1

    scored = [f"data.eval={job['data']['train']}", "eval={metrics: [exact_match], max_new_tokens: 1}"]
    done = torchrun(tmp_path, "evaluate", result["folder"], *scored, "--output=replies.jsonl")
    assert (tmp_path / "replies.jsonl").read_text().count("\n") == len(token_rows()), done.stderr
    expected = reference.loss(reference.load(result["model"]), token_rows()).item()
    assert json.loads(done.stdout)["eval_loss"] == pytest.approx(expected, rel=1e-5)

    done = torchrun(tmp_path, "train", path, "seed=1")
    assert done.returncode and done.stderr.count("seed: was 0, now 1") == 1


@pytest.mark.release
def test_two_nodes_whose_names_mean_127_0_1_1_still_meet(network):
    """gloo would listen there. Only joining is tried, since the rehearsals train on several nodes."""
    script = (
        "from raytrain_app.config.schema.job import ParallelSection; from raytrain_app.launch.torchrun import joined\n"
        "with joined(ParallelSection()) as ranks: print('heard', ranks.once(lambda: 42))"
    )
    first, nodes = "10.77.0.1", []
    for rank in range(2):
        names = f"127.0.0.1 localhost\n127.0.1.1 host{rank + 1}\n" + f"{first} host1\n" * rank
        env = {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "MASTER_ADDR": "host1", "MASTER_PORT": 29500}
        host = network.add_host({"/etc/hosts": names})
        nodes.append(host.start([sys.executable, "-c", script], **{name: str(value) for name, value in env.items()}))
    for node in nodes:
        node.wait_for("heard 42")


@pytest.mark.release
def test_a_hangup_saves_though_nothing_can_be_printed(job_for, tmp_path):
    marked, metrics = Marked(GLOO_SOCKET_IFNAME=LOOPBACK), tmp_path / "runs/job/metrics.jsonl"
    command = command_for("train", write_job(tmp_path / "job.yaml", job_for("llama")), "train.steps=1000000", workers=1)
    with subprocess.Popen(command, env=marked.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            process.stdout.close()
            wait_until(lambda: process.poll() is not None or (metrics.exists() and metrics.stat().st_size))
            process.send_signal(signal.SIGHUP)
            process.wait(60)
        finally:
            marked.kill()
    assert kept_steps(metrics.parent) == [len(read_lines(metrics))]


@pytest.mark.release
def test_stop_reaches_it_through_object_storage_and_every_rank_exits_with_0(job_for, s3, tmp_path):
    job, run = write_job(tmp_path / "job.yaml", job_for("llama")), s3("runs/job")
    command = command_for("train", job, "train.steps=1000000", f"storage={s3('runs')}")
    with Background(command, tmp_path / "log", GLOO_SOCKET_IFNAME=LOOPBACK) as training:
        training.wait_for("tokens/s")
        assert [each.state for each in list_runs(s3("runs"))] == ["running"]
        stopped = stop(run, print)
        assert training.process.wait(60) == 0 and '"state": "stopped"' in training.said
    assert stopped.state == "stopped" and f"saved up to step {stopped.step} " in "".join(log_of(run, follow=False))
