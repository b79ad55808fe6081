"""The objects that `cluster.server` adds to a manifest."""

import pytest
import yaml

from raytrain_app import JobError, load_job
from raytrain_app.launch.kubernetes import manifest
from tests.launch.kubernetes.jobs import JOB, SERVER, objects_of, pod_templates


def test_the_service_that_the_job_names_leads_to_vllm_with_the_flags_that_training_needs():
    arguments = "cluster.server.arguments=['--served-model-name=$(HOME); rm x']"
    policy, workload, service, *of_job = objects_of("rayjob", *SERVER, "model.lora={rank: 24}", arguments)
    template = workload["spec"]["template"]
    (container,) = template["spec"]["containers"]
    assert (service["metadata"]["name"], service["spec"]["ports"][0]["port"]) == ("vllm", 9000)
    assert f"--port={service['spec']['ports'][0]['targetPort']}" in container["args"]
    selector = service["spec"]["selector"].items()
    assert selector <= template["metadata"]["labels"].items()
    assert policy["spec"]["podSelector"]["matchLabels"].items() == selector
    for other in pod_templates(of_job):
        assert "raytrain/run" in other["metadata"]["labels"] and not selector <= other["metadata"]["labels"].items()
    assert [*container["command"], container["args"][0]] == ["vllm", "serve", "org/model"]
    flags = {"--logprobs-mode=processed_logprobs", "--generation-config=vllm", "--enable-lora", "--max-lora-rank=32"}
    assert flags | {"--tensor-parallel-size=2", "--served-model-name=$$(HOME); rm x"} < set(container["args"])
    assert {"VLLM_SERVER_DEV_MODE", "VLLM_ALLOW_RUNTIME_LORA_UPDATING"} < {each["name"] for each in container["env"]}
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "2"
    assert {"name": "volume", "mountPath": "/mnt/raytrain"} in container["volumeMounts"]


@pytest.mark.parametrize(
    ("kind", "override", "message"),
    [
        ("rayjob", "sampling.server=null", "sampling.server: with cluster.server, it gives the name"),
        ("rayjob", "sampling.server=http://vllm.other.svc:8000", "the name and port of the Service"),
        ("rayjob", "sampling.server_folder=null", "sampling.server_folder: the server loads weights from a disk"),
        ("trainjob", "sampling.server_folder=/tmp/weights", "sampling.server_folder: .* not on a volume"),
        ("rayjob", "model.path=s3://bucket/model", "model.path: the server can't load"),
        ("rayjob", "objective=sft", "sft samples nothing"),
        ("pipeline", "seed=1", "a pipeline starts no server"),
    ],
)
def test_a_server_that_could_not_work_is_refused(kind, override, message):
    with pytest.raises(JobError, match=message):
        objects_of(kind, *SERVER, override)


def test_a_check_has_a_server_of_its_own():
    text = manifest(load_job(JOB, SERVER), "rayjob", lambda _: None, planned=False, check=True)
    *of_server, config_map, _ = yaml.safe_load_all(text)
    assert [each["metadata"]["name"] for each in of_server] == ["vllm-check"] * 3
    assert yaml.safe_load(config_map["data"]["job.yaml"])["sampling"]["server"] == "http://vllm-check:9000"
