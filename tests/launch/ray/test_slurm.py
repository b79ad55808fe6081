"""The batch script in the docs, on two hosts. `ray symmetric-run` is real, and Slurm's commands are stand-ins."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.support import reference
from tests.support.hosts import BIN, PACKAGE
from tests.support.jobs import read_lines, token_rows

pytestmark = pytest.mark.slow

STAND_INS = {
    "scontrol": "printf 'host1\\nhost2\\n'",
    "srun": 'exec "$@"',  # each host runs the whole script
    "ray": f'[ "$1" = stop ] || exec {BIN}/ray "$@"',  # `ray stop` ends every Ray that it can see
}


@pytest.mark.release
def test_the_recipe_trains_on_the_cluster_that_symmetric_run_starts(network, job_for):
    (script,) = re.findall(r"```bash\n(.*?#SBATCH.*?)```", (PACKAGE.parent / "docs/clusters.md").read_text(), re.S)
    job = job_for("llama")
    expected = reference.loss(reference.load(job["model"]["path"]), token_rows()).item()
    files = {f"/etc/slurm/{name}": f"#!/bin/sh\n{line}\n" for name, line in STAND_INS.items()}
    files |= {"/etc/slurm/train.sbatch": script, "/etc/slurm/rows.jsonl": Path(job["data"]["train"]).read_text()}
    job["model"]["path"], job["data"]["train"] = network.upload(job["model"]["path"], "model"), "/etc/slurm/rows.jsonl"
    files["/etc/slurm/job.yaml"] = json.dumps(job | {"storage": network.uri("runs"), "parallel": {"workers": 2}})
    env = {"SLURM_JOB_NODELIST": "host[1-2]", "SLURM_JOB_NUM_NODES": "2", "RAY_AUTH_TOKEN": network.token}
    env |= {"PATH": f"/etc/slurm:{BIN}:{os.environ['PATH']}", "RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'}

    tasks = []
    for host in [network.add_host(files) for _ in range(2)]:
        for name in STAND_INS:
            (host.disk / "etc/slurm" / name).chmod(0o755)
        tasks.append(host.start(["bash", "/etc/slurm/train.sbatch", "/etc/slurm/job.yaml"], **env))
    assert tasks[0].process.wait(400) == 0

    assert "Using the running Ray cluster" in tasks[0].said
    folder = network.download("runs") / "job"
    (start,) = read_lines(folder / "starts.jsonl")
    assert sorted(node.split()[0] for node in start["nodes"]) == ["host1", "host2"]
    assert read_lines(folder / "metrics.jsonl")[0]["loss"] == pytest.approx(expected, rel=1e-5)
