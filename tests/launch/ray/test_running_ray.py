"""Joining a Ray that someone else started."""

import json
import subprocess
import sys

import pytest

from raytrain_app.data.cache.checksummed import open_sealed
from raytrain_app.launch.ray.local.session import private_environment
from raytrain_app.storage.location import Location
from tests.support import reference
from tests.support.commands import Marked, write_job
from tests.support.jobs import spec_of, token_rows

_SCRIPT = """
import json, signal, sys, tempfile
from pathlib import Path
import ray, raytrain_app
from raytrain_app.launch.ray.local.session import start_ray
from tests.support.forking import forking_python

with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
    start_ray(Path(scratch), 1, forking_python(scratch))
    result = raytrain_app.train(sys.argv[1], ["parallel.workers=2"])
    assert ray.is_initialized() and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    print(json.dumps(result.metrics))
    ray.shutdown()
"""


def first_loss(job):
    return pytest.approx(reference.loss(reference.load(job["model"]["path"]), token_rows()).item(), rel=1e-5)


def run_with_its_own_ray(command):
    marked = Marked(**private_environment())
    try:
        return subprocess.run(command, env=marked.env, capture_output=True, text=True, timeout=300)
    finally:
        marked.kill()  # `ray.shutdown` leaves a forked log monitor behind


@pytest.mark.release
def test_train_joins_the_callers_ray_though_it_has_fewer_cpus_than_workers(job_for, tmp_path):
    job = job_for("llama")
    command = [sys.executable, "-c", _SCRIPT, write_job(tmp_path / "job.yaml", job)]
    done = run_with_its_own_ray(command)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[0])["loss"] == first_loss(job)
    assert "Using the running Ray cluster" in done.stderr and "worker group" not in done.stderr
    assert "Started training worker group of size 2" in (tmp_path / "runs/job/ray.log").read_text()


_TOKENISING = """
import json, sys, tempfile
from pathlib import Path
import ray
from raytrain_app import JobError
from raytrain_app.data.tokenize import chunks
from raytrain_app.launch import parallel_map
from raytrain_app.api import preview
from raytrain_app.launch.ray.local.session import start_ray
from tests.support.forking import forking_python

chunks.CHUNK_CHARACTERS = 1000
del parallel_map._on_forks
with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
    start_ray(Path(scratch), 2, forking_python(scratch))
    preview(sys.argv[1], ["data.bad_rows=skip", "storage=" + sys.argv[2]])
    try:
        preview(sys.argv[1])
    except JobError as error:
        print(error)
    ray.shutdown()
"""


@pytest.mark.release
def test_the_cluster_tokenises_as_one_process_does(job_for, tmp_path):
    rows = [{"prompt": f"sky {number}?", "completion": "red " * (number != 150)} for number in range(200)]
    job = job_for("llama", rows=rows)
    command = [sys.executable, "-c", _TOKENISING, write_job(tmp_path / "job.yaml", job), tmp_path / "spread"]
    done = run_with_its_own_ray(command)
    assert done.returncode == 0 and "line 151: data.completion has only blank" in done.stdout, done.stderr
    alone = spec_of(job, "data.bad_rows=skip").train.file
    together = open_sealed(Location.of(tmp_path / "spread" / alone.parent.name / alone.name))
    assert together.num_record_batches > 20 and together.read_all().equals(open_sealed(alone).read_all())
