"""Waiting for TPU hosts, on a real cluster whose nodes only claim to have chips."""

import json
import subprocess
import sys

import pytest

from tests.support.cluster import cluster

WAIT_FOR_TWO_HOSTS = """
import json, ray
from raytrain_app.config.schema.parallel import ParallelSection
from raytrain_app.launch.ray.capacity import Capacity
from raytrain_app.planning.choices import choose_placement

ray.init(logging_level="ERROR")
with Capacity(choose_placement(ParallelSection(device="xla", workers=2), 0, may_grow=True)) as capacity:
    workers = capacity.wait(120, lambda: False, lambda notice: print(notice.text, flush=True))
    print(json.dumps([workers, capacity.per_worker]))
"""


@pytest.mark.release
def test_with_no_tpu_node_alive_a_run_waits_for_the_slice_and_takes_whole_hosts(tmp_path, monkeypatch):
    monkeypatch.delenv("PJRT_DEVICE", raising=False)
    with cluster(tmp_path / "cluster") as nodes:
        cpu_node = nodes.add_node()
        command = [sys.executable, "-c", WAIT_FOR_TWO_HOSTS]
        env = cpu_node.env | {"RAY_SCHEDULER_EVENTS": "0"}  # which Ray would print among the driver's lines
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as driver:
            assert "2 workers with a TPU each; the cluster has 0 TPUs" in driver.stdout.readline()
            for _ in range(2):
                nodes.add_node(["env", 'RAY_OVERRIDE_RESOURCES={"TPU": 8}'])
            assert json.loads(driver.stdout.readline()) == [2, {"TPU": 8}]
