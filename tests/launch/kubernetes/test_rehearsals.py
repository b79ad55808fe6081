"""Generated manifests, acted out on hosts that share nothing but object storage."""

import re

import pytest
import yaml

from tests.launch.kubernetes.jobs import AWKWARD, text_of
from tests.support import storage
from tests.support.faults import weights_of
from tests.support.jobs import read_lines, train_on
from tests.support.operators import RayJob, torchrun_pods
from tests.support.reference import distance

pytestmark = pytest.mark.slow

STEPS = 300
RUN = [f"train.steps={STEPS}", "train.batch_size=3", "data.shuffle=true", "checkpoint.every=20", "name=A (b)"]


@pytest.fixture
def job(job_for):
    return job_for("llama")


@pytest.fixture
def manifest(job, network):
    away = [
        f"storage={network.uri('runs')}",
        f"model.path={network.upload(job['model']['path'], 'model')}",
        f"data.train={network.upload(job['data']['train'], 'train.jsonl')}",
        "parallel={workers: 2, device: cpu}",
    ]
    cluster = {"image": "raytrain", "cpus": 1, "secrets": ["s3"], "grace": 120, "env": {"NOTE": AWKWARD}}
    return lambda kind: text_of(kind, *RUN, *away, job=job | {"cluster": cluster})


def assert_as_if_unbroken(network, job, said):
    folder, unbroken = network.download("runs") / "A (b)", train_on(2, job, *RUN)
    assert [line["loss"] for line in read_lines(folder / "metrics.jsonl")] == unbroken.losses
    assert distance(weights_of(folder), weights_of(unbroken.folder)) == 0
    assert yaml.safe_load((folder / "job.yaml").read_text())["parallel"]["workers"] == 2
    written = said.encode() + b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert not any(secret.encode() in written for secret in (network.token, storage.KEYS["AWS_SECRET_ACCESS_KEY"]))


def step_in(said, phrase):
    return int(re.findall(rf"{phrase} step (\d+)", said)[-1])


@pytest.mark.release
def test_a_rayjob_outlives_a_terminated_worker_and_its_whole_cluster(network, job, manifest):
    first = RayJob(network, manifest("rayjob"))
    first.log.wait_for("Shard groups: [0, 1] on host", "tokens/s")
    first.workers[1].terminate()
    first.log.wait_for("a worker is being preempted")
    first.add_worker()
    first.log.wait_for("Resuming after", "checkpoint saved")
    assert first.probe_submitter() == 0
    first.destroy()
    assert first.probe_submitter() != 0
    paused = step_in(first.log.said, "saved up to")
    assert step_in(first.log.said, "Resuming after") == paused and "Retry" not in first.log.said

    second = RayJob(network, manifest("rayjob"))
    assert second.log.process.wait(400) == 0 and "succeeded" in second.log.said
    assert paused < step_in(second.log.said, "Resuming after") < STEPS
    assert_as_if_unbroken(network, job, first.log.said + second.log.said)


@pytest.mark.release
def test_a_pytorchjob_outlives_a_terminated_pod_and_a_killed_one_and_ends_as_a_trainjob(network, job, manifest):
    master, worker = torchrun_pods(network, manifest("pytorchjob"))
    master.running.wait_for("Shard groups: [0, 1] on host1 (0), host2 (1)", "tokens/s")
    assert worker.terminate() != 0
    assert master.running.process.wait(120) != 0  # or the operator would count the job as done
    paused = step_in(master.running.said, "saved up to")

    master, worker = torchrun_pods(network, manifest("pytorchjob"))
    master.running.wait_for(f"Resuming after step {paused},", "checkpoint saved")
    worker.running.kill()
    assert master.running.process.wait(120) != 0 and "Worker 0 lost the others" in master.running.said

    master, worker = torchrun_pods(network, manifest("trainjob"))
    assert [pod.running.process.wait(300) for pod in (master, worker)] == [0, 0]
    assert paused < step_in(master.running.said, "Resuming after") < STEPS
    assert_as_if_unbroken(network, job, master.running.said + worker.running.said)
