"""Terminates a RayJob's pods as Kubernetes would, and measures how they leave."""

import re
import sys
import time
from dataclasses import dataclass
from urllib.parse import quote

from tests.support import storage
from tests.support.commands import wait_until
from tests.support.faults import weights_of
from tests.support.jobs import read_lines
from tests.support.operators import Pod, RayJob

KINDS = ("head", "worker", "all")
SECONDS_TO_LEAVE = 15
_COUNT_LINES = (
    "import sys; from pyarrow import fs; system, path = fs.FileSystem.from_uri(sys.argv[1]); "
    "print(len(system.open_input_stream(path).read().splitlines()))"
)
_SAVED = re.compile(r"saved up to step (\d+)")


@dataclass(frozen=True)
class Termination:
    saved_step: int
    seconds_to_save: float  # from the signal
    seconds_to_leave: float  # from the save, for the last pod


def manifest_overrides(network, job):
    """Moves the job's files to object storage, and gives it two pods of one CPU."""
    return [
        f"storage={network.uri('runs')}",
        f"model.path={network.upload(job['model']['path'], 'model')}",
        f"data.train={network.upload(job['data']['train'], 'train.jsonl')}",
        "parallel={workers: 2, device: cpu}",
        "cluster.image=raytrain",
        "cluster.cpus=1",
        "cluster.secrets=[s3]",
    ]


def wait_until_training(job: RayJob):
    """Waits for a step of the workers that were started last."""
    wait_until(lambda: job.log.process.poll() is not None or "tokens/s" in _SAVED.split(job.log.said)[-1], 400)
    assert job.log.process.poll() is None, job.log.said


def seconds_to_leave(pods: list[Pod]):
    """Terminates the pods, and returns how long the last one stays."""
    began = time.monotonic()
    for pod in pods:
        pod.signal()
    wait_until(lambda: all(pod.exit_code is not None for pod in pods), 120)
    return time.monotonic() - began


def terminate(job: RayJob, kind, worker=0):
    """Terminates pods of a job that is training. Without its head, the cluster is deleted as soon as that has gone."""
    saves = len(_SAVED.findall(job.log.said))
    pods = {"head": [job.head], "worker": [job.nodes[1 + worker]], "all": job.nodes}[kind]
    began = time.monotonic()
    for pod in pods:
        pod.signal()
    wait_until(lambda: len(_SAVED.findall(job.log.said)) > saves, 120)
    saved_at = time.monotonic()
    wait_until(lambda: all(pod.exit_code is not None for pod in pods), 120)
    if kind == "head":
        seconds_to_leave(job.nodes)
    step = int(_SAVED.findall(job.log.said)[-1])
    return Termination(step, saved_at - began, time.monotonic() - saved_at)


def steps_made(network, name):
    """Returns the number of steps that the run in object storage has finished, saved or not."""
    done = network.run([sys.executable, "-c", _COUNT_LINES, network.uri(f"runs/{quote(name)}/metrics.jsonl")])
    return int(done.stdout)


def differences(network, name, unbroken, said):
    """Returns how the run in object storage differs from the folder of an unbroken one, and what it has leaked."""
    folder = network.download("runs") / name
    ours, theirs = (
        [(line["step"], line["loss"], line["grad_norm"]) for line in read_lines(each / "metrics.jsonl")]
        for each in (folder, unbroken)
    )
    weights, expected = weights_of(folder), weights_of(unbroken)
    written = said.encode() + b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    checks = {
        "losses and gradient norms": ours == theirs,
        "weights": weights.keys() == expected.keys() and all(weights[key].equal(expected[key]) for key in expected),
        "secrets": not any(text.encode() in written for text in (network.token, storage.KEYS["AWS_SECRET_ACCESS_KEY"])),
    }
    return [what for what, holds in checks.items() if not holds]
