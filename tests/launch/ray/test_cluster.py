"""A cluster of several nodes that come and go."""

import json
import re
import shutil
import signal
import subprocess
import time

import pytest

from raytrain_app.storage.location import Location
from tests.support import reference
from tests.support.cluster import RAY, Running, cluster, workers_of
from tests.support.commands import write_job
from tests.support.faults import kept_steps, weights_of
from tests.support.jobs import read_lines, train_on
from tests.support.storage import contents

pytestmark = pytest.mark.slow

RUN = ["train.steps=300", "train.batch_size=3", "train.learning_rate=1e-4", "data.shuffle=true"]


@pytest.fixture
def job(job_for, tmp_path):
    return write_job(tmp_path / "job.yaml", job_for("llama"))


@pytest.fixture
def nodes(tmp_path):
    with cluster(tmp_path / "cluster") as started:
        yield started


@pytest.mark.release
def test_an_elastic_run_loses_a_node_regains_it_and_is_preempted_with_no_shared_disk(nodes, job, s3, tmp_path):
    first, second = nodes.add_node(), nodes.add_node()
    settings = [*RUN, "parallel={workers: [1, 2], context: 2}", "checkpoint.every=25", f"storage={s3('runs')}"]
    with Running(tmp_path, job, *settings, **nodes.env) as run:
        run.wait_for("data 1 x context 2", "checkpoint saved")
        second.kill()
        run.wait_for("Retry 1 of 3", "parallel.context: 2 does not fit 1 worker; using 1", "Resuming", "tokens/s")
        (worker,) = workers_of(first)
        worker.send_signal(signal.SIGSTOP)  # or so small a run would be over before the node is back
        nodes.add_node()
        time.sleep(8)
        worker.send_signal(signal.SIGCONT)
        run.wait_for("the cluster has grown", "data 1 x context 2", "tokens/s")
        raylet = next(process for process in first.processes() if process.name() == "raylet")
        node = re.search(r"--node_id=(\w+)", " ".join(raylet.cmdline()))[1]
        reason = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=spot", "--deadline-remaining-seconds=300"]
        subprocess.run([RAY, "drain-node", f"--node-id={node}", *reason], env=run.marked.env, check=True)
        run.wait_for("a worker is being preempted", "1 cpu worker")
        assert run.process.wait(240) == 0 and run.said.count("Retry") == 1
        for paused, resumed in re.findall(r"saved up to step (\d+).*?Resuming after step (\d+)", run.said, re.DOTALL):
            assert paused == resumed

    folder, unbroken = Location.of(s3("runs/job")), train_on(1, job, *RUN)
    losses = [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_bytes().splitlines()]
    assert losses == pytest.approx(unbroken.losses, rel=1e-4)
    (folder / "model/model.safetensors").download(tmp_path / "model/model.safetensors")
    assert reference.distance(weights_of(tmp_path), weights_of(unbroken.folder)) < 1e-4


@pytest.mark.release
def test_too_few_nodes_sigterm_and_a_node_without_the_storage(nodes, job, tmp_path):
    (storage := tmp_path / "runs").mkdir()
    script = 'mount -t tmpfs none "$0" && exec "$@"'
    hiding = ["unshare", "--mount", "--map-root-user", "sh", "-c", script, storage]
    if subprocess.run([*hiding, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    nodes.add_node()
    before = contents(finished := train_on(1, job).folder)
    with Running(tmp_path, job, "parallel={workers: 2, wait: 6}", "--fresh", **nodes.env) as run:
        assert run.process.wait(90) == 1
        assert "waited 6 s for 2 workers with a CPU each; the cluster has 1 CPU, 1 free" in run.said
    assert contents(finished) == before
    shutil.rmtree(finished)
    with Running(tmp_path, job, "name=stopped", "train.steps=1000000", **nodes.env) as run:
        run.wait_for("tokens/s")
        run.process.terminate()
        assert run.process.wait(90) == 130
        assert kept_steps(storage / "stopped") == [len(read_lines(storage / "stopped/metrics.jsonl"))]
    nodes.add_node(hiding)
    with Running(tmp_path, job, "parallel.workers=2", **nodes.env) as run:
        assert run.process.wait(120) == 2 and "Loading" not in run.said
        assert re.match(r"storage: node \S+ \(\w+\) can't see", run.said.splitlines()[-1])


@pytest.mark.release
def test_a_head_that_is_drained_has_the_run_saved(nodes, job, tmp_path):
    nodes.add_node()
    with Running(tmp_path, job, "train.steps=1000000", "parallel.workers=1", **nodes.env) as run:
        run.wait_for("tokens/s")
        _, ray_start = nodes.nodes[0]
        ray_start.terminate()
        assert run.process.wait(90) == 130 and "is being drained" in run.said
    assert kept_steps(tmp_path / "runs/job") == [len(read_lines(tmp_path / "runs/job/metrics.jsonl"))]
