"""Plans, manifests and Ray's reservation for TPU slices, which need no PyTorch/XLA."""

import pytest
import yaml
from transformers import LlamaConfig

from raytrain_app import JobError, plan
from raytrain_app.config.tpus import CHIPS, Slice
from raytrain_app.planning.display import format_plan
from tests.launch.kubernetes.jobs import text_of

SLICE = ["parallel.device=xla", "parallel.workers=auto", "cluster.tpu=v6e", "cluster.topology=4x4"]
SLICE += ["cluster.workers_per_node=auto"]


@pytest.fixture
def llama_8b(tmp_path):
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    LlamaConfig(**sizes, architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path / "model")
    return {"model": {"path": str(tmp_path / "model")}, "data": {"train": "s3-less/none.jsonl", "max_length": 2048}}


def test_a_plan_divides_the_state_among_the_chips_and_its_advice_fits(llama_8b):
    small = plan(llama_8b, ["cluster.topology=2x2"], device="v5e")
    assert small.memory_bytes["optimizer"] == pytest.approx(8 * small.parameters / 4, rel=1e-3)
    assert small.memory_bytes["parameters"] == 6 * small.parameters // 4
    assert small.fits is False and small.device_room_bytes == 0.9 * 16e9
    (change,) = small.changes
    larger = plan(llama_8b, ["parallel.device=xla", "cluster.tpu=v5e", *change["overrides"]])
    assert larger.fits and larger.peak_memory_bytes == change["peak_memory_bytes"]

    by_host = plan(llama_8b, ["cluster.topology=2x2x4", "parallel.shard=node"], device="TPU v5p")
    assert by_host.memory_bytes["optimizer"] == small.memory_bytes["optimizer"] and by_host.fits
    shown = format_plan(by_host)
    assert "4 xla workers on 4 nodes, with 16 chips in all: replicas 4 x shards 4" in shown
    assert "Memory per chip" in shown and "never been compared with a TPU" in shown


@pytest.mark.parametrize("tpu", CHIPS)
def test_the_hosts_of_each_slice_are_those_that_ray_reserves(tpu):
    from ray.util.tpu import get_tpu_worker_resources

    for topology in CHIPS[tpu].topologies:
        tpus = Slice.of(tpu, topology, "auto")
        hosts, resources = get_tpu_worker_resources(topology=topology, accelerator_type=tpu.replace("v5e", "v5litepod"))
        assert (tpus.hosts, tpus.chips_per_host) == (hosts, resources["TPU"]), topology


def test_ray_train_is_told_the_slice_of_its_nodes():
    from raytrain_app.launch.ray.trainer import scaling_config

    labels = {"ray.io/tpu-topology": "4x4", "ray.io/accelerator-type": "TPU-V6E"}
    nodes = [{"Alive": True, "Resources": {}, "Labels": {}}, {"Alive": True, "Resources": {"TPU": 4}, "Labels": labels}]
    config = scaling_config(4, {"TPU": 4}, nodes)
    assert (config.use_tpu, config.topology, config.accelerator_type) == (True, "4x4", "TPU-V6E")
    with pytest.raises(JobError, match="3 must be the hosts of one TPU slice"):
        scaling_config(3, {"TPU": 4}, nodes)


def test_a_manifest_asks_for_one_slice_with_a_worker_on_each_host():
    config_map, cluster = yaml.safe_load_all(text_of("raycluster", *SLICE))
    (group,) = cluster["spec"]["workerGroupSpecs"]
    assert (group["numOfHosts"], group["replicas"], group["maxReplicas"]) == (4, 1, 1)
    pod = group["template"]["spec"]
    assert sorted(pod["nodeSelector"].values()) == ["4x4", "tpu-v6e-slice"]
    assert [each["google.com/tpu"] for each in pod["containers"][0]["resources"].values()] == ["4", "4"]
    assert "tpu" not in str(cluster["spec"]["headGroupSpec"]) and "nvidia" not in str(cluster)
    assert yaml.safe_load(config_map["data"]["job.yaml"])["parallel"]["workers"] == 4


@pytest.mark.parametrize(
    ("kind", "setting", "reason"),
    [
        ("rayjob", "cluster.topology=null", "cluster.tpu: a manifest for xla needs the slice"),
        ("rayjob", "cluster.topology=2x2x2", "a v6e slice is not 2x2x2; use 1x1"),
        ("rayjob", "parallel.workers=16", "a 4x4 slice has 4 hosts; use auto"),
        ("rayjob", "parallel.shard=3", "parallel.shard: 3 does not divide 4 workers"),
        ("rayjob", "parallel.device=cuda", "TPUs need xla"),
        ("rayjob", "parallel.offload=true", "parallel.offload: "),
        ("trainjob", "seed=1", "only KubeRay's manifests ask for TPUs"),
    ],
)
def test_a_slice_that_cannot_be_asked_for_is_refused(kind, setting, reason):
    with pytest.raises(JobError, match=reason):
        text_of(kind, *SLICE, setting)
