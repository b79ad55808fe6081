"""The vLLM server of `cluster.server`: one pod, the Service that `sampling.server` names, and a NetworkPolicy."""

import re
from urllib.parse import urlsplit

from raytrain_app.config.schema.job import Job
from raytrain_app.config.schema.server import ADAPTER_RANKS, can_be_an_adapter, check_server_keys
from raytrain_app.errors import JobError
from raytrain_app.launch.kubernetes import pods
from raytrain_app.launch.kubernetes.checks.reach import refuse_unshared_weights
from raytrain_app.launch.kubernetes.deployment import Deployment, Object
from raytrain_app.launch.kubernetes.patches import patched
from raytrain_app.launch.portable_job import is_uri

_PORT = 8000
_LABEL = "raytrain/server"
_ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "HOME": "/tmp",  # the image has no account for the pod's user
    "USER": "vllm",
}


def server_objects(deployment: Deployment, kind: str) -> list[Object]:
    """Returns the server's objects, or none without `cluster.server`."""
    job = deployment.job
    check_server_keys(job, training=deployment.command != "check")
    if job.cluster.server is None:
        return []
    if kind == "pipeline":
        raise JobError(
            "cluster.server: a pipeline starts no server; remove it, and give a running one as sampling.server."
        )
    name, port = _service_of(job)
    selector = {_LABEL: name}
    template = _template(deployment)
    refuse_unshared_weights(job, template)
    template["metadata"]["labels"] = template["metadata"]["labels"] | selector
    # One replica, and never two at once, since weights are sent to one address.
    workload = {"replicas": 1, "strategy": {"type": "Recreate"}, "selector": {"matchLabels": selector}}
    service = {"selector": selector, "ports": [{"name": "http", "port": port, "targetPort": _PORT}]}
    # vLLM's API key does not guard the endpoints that replace its weights.
    of_a_run = {"podSelector": {"matchExpressions": [{"key": "raytrain/run", "operator": "Exists"}]}}
    policy = {"podSelector": {"matchLabels": selector}, "policyTypes": ["Ingress"], "ingress": [{"from": [of_a_run]}]}
    objects = [
        deployment.object("networking.k8s.io/v1", "NetworkPolicy", spec=policy),
        deployment.object("apps/v1", "Deployment", spec=workload | {"template": template}),
        deployment.object("v1", "Service", spec=service),
    ]
    for each in objects:
        each["metadata"]["name"] = name
    return objects


def _service_of(job: Job) -> tuple[str, int]:
    url = job.sampling.server or ""
    if not re.fullmatch(r"http://(?!localhost\b)[a-z]([a-z0-9-]{0,61}[a-z0-9])?(:\d+)?(/v1)?/?", url):
        raise JobError(
            "sampling.server: with cluster.server, it gives the name and port of the Service to create; "
            "set one such as http://vllm:8000."
        )
    parts = urlsplit(url)
    return str(parts.hostname), parts.port or 80


def _template(deployment: Deployment) -> Object:
    job = deployment.job
    server = job.cluster.server
    assert server
    container = {
        "name": "vllm",
        "image": server.image,
        "command": ["vllm", "serve"],
        "args": [pods.literal(argument) for argument in _arguments(job)],
        "ports": [{"name": "http", "containerPort": _PORT}],
        "readinessProbe": {"httpGet": {"path": "/health", "port": _PORT}, "periodSeconds": 5},
        "resources": pods.resources(server.cpus, server.memory, server.gpus),
    }
    template = pods.job_pod(deployment, container, _ENVIRONMENT, shared_memory=True)
    del template["spec"]["terminationGracePeriodSeconds"]  # it has nothing to save
    template["spec"]["enableServiceLinks"] = False  # a Service named vllm would set VLLM_PORT, which vLLM reads
    template = patched(template, server.patch, "cluster.server.patch", reserved="")
    return template


def _arguments(job: Job) -> list[str]:
    model = job.model
    server = job.cluster.server
    assert server
    if is_uri(model.path) or model.path.startswith("-"):
        raise JobError(f"model.path: the server can't load {model.path}; use a hub name, or a folder on the volume.")
    arguments = [model.path.removeprefix("file://"), f"--port={_PORT}", f"--tensor-parallel-size={server.gpus}"]
    arguments += ["--logprobs-mode=processed_logprobs", "--generation-config=vllm"]
    if model.revision:
        arguments.append(f"--revision={model.revision}")
    if model.trust_remote_code:
        arguments.append("--trust-remote-code")
    if model.lora and can_be_an_adapter(model):
        rank = min(rank for rank in ADAPTER_RANKS if rank >= model.lora.rank)
        arguments += ["--enable-lora", f"--max-lora-rank={rank}"]
    return [*arguments, *server.arguments]
