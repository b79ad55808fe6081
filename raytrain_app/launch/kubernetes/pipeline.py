"""A Kubeflow pipeline: check the data, train, evaluate, publish. Its steps run `steps.py` in the job's image."""

import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kfp import compiler, dsl, kubernetes

from raytrain_app.errors import JobError
from raytrain_app.launch.kubernetes.checks.reach import refuse_out_of_reach
from raytrain_app.launch.kubernetes.deployment import MODULES_VARIABLE, Deployment, Object
from raytrain_app.launch.kubernetes.image import USER_ID
from raytrain_app.launch.kubernetes.kuberay import HEAD_CPUS, HEAD_MEMORY
from raytrain_app.launch.kubernetes.patches import patched
from raytrain_app.launch.kubernetes.pods import (
    GPU,
    NO_EVICTION,
    job_pod,
    literal,
    node_resources,
    resources,
    secret_keys,
)
from raytrain_app.launch.portable_job import portable_settings
from raytrain_app.storage.location import Location


def check_data(job: str, totals: dsl.Output[dsl.Metrics]) -> None:
    from raytrain_app.launch.kubernetes import steps

    steps.check_data(job, totals)


def train(job: str, objects: str) -> None:
    from raytrain_app.launch.kubernetes import steps

    steps.train(job, objects)


def evaluate(job: str, workers: int, scores: dsl.Output[dsl.Metrics]) -> None:
    from raytrain_app.launch.kubernetes import steps

    steps.evaluate(job, workers, scores)


def publish(job: str, model: dsl.Output[dsl.Model]) -> None:
    from raytrain_app.launch.kubernetes import steps

    steps.publish(job, model)


def compiled(deployment: Deployment, objects: list[Object]) -> str:
    """Returns the pipeline's YAML. Its training step creates `objects` and waits, or trains in place without any."""
    cluster = deployment.cluster
    if cluster.secrets and isinstance(cluster.secrets, list):
        raise JobError("cluster.secrets: a pipeline needs each variable named, as in {HF_TOKEN: hub/token}.")
    name = next((name for name, value in cluster.env.items() if "{{" in value), None)
    if name:
        raise JobError(f"cluster.env.{name}: a pipeline would take {{{{ for a placeholder; put the value in a Secret.")
    if cluster.pipeline.publish and Location.of(cluster.pipeline.publish) == Location.of(deployment.job.storage):
        raise JobError("cluster.pipeline.publish: that is where the run already is; choose a place other than storage.")
    unpatched = job_pod(deployment, {"name": "main", "resources": node_resources(deployment)}, {})
    without_gpus = job_pod(deployment, {"name": "main", "resources": resources(HEAD_CPUS, HEAD_MEMORY)}, {})
    refuse_out_of_reach(deployment.job, unpatched, publishing=True)
    settings = portable_settings(deployment.job)
    settings["cluster"] = {"pipeline": cluster.pipeline.model_dump()}
    job = _escaped_json(settings)

    def step(function: Callable[..., None], is_worker: bool, **arguments: Any) -> dsl.PipelineTask:
        component = dsl.component(function, base_image=cluster.image, install_kfp_package=False)
        task = component(job=job, **arguments).set_caching_options(False)  # the data may have changed
        patch = "worker_patch" if is_worker else "head_patch"
        template = unpatched if is_worker else without_gpus
        pod_spec = patched(template, getattr(cluster, patch), f"cluster.{patch}", "")["spec"]
        _configure_pod(task, deployment, pod_spec, is_worker)
        return task

    @dsl.pipeline(name=deployment.name)
    def pipeline() -> None:
        checked = step(check_data, is_worker=False)
        trained = step(train, is_worker=not objects, objects=_escaped_json(objects)).after(checked)
        if not objects:
            trained.set_retry(deployment.job.parallel.retries)
        if not objects and cluster.deadline:
            kubernetes.set_timeout(trained, cluster.deadline)
        has_eval = bool(deployment.job.data.eval or deployment.job.data.eval_fraction)
        published = step(publish, is_worker=False)
        evaluated = step(evaluate, is_worker=has_eval, workers=deployment.per_node)
        evaluated.after(trained)
        published.after(evaluated)
        if deployment.modules:
            for task in [checked, evaluated] if objects else [checked, trained, evaluated]:
                task.set_env_variable(MODULES_VARIABLE, deployment.modules)

    with tempfile.TemporaryDirectory() as scratch:
        path = f"{scratch}/pipeline.yaml"
        compiler.Compiler().compile(pipeline, path)
        return Path(path).read_text(encoding="utf-8")


def _escaped_json(value: Any) -> str:
    """Returns JSON in which Kubernetes, Argo and kfp find no placeholder. JSON has no `{{` outside its strings."""
    return re.sub(r"\$|(?<=\{)\{", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value))


def _configure_pod(task: dsl.PipelineTask, deployment: Deployment, pod_spec: Object, is_worker: bool) -> None:
    for label, value in pod_spec.get("nodeSelector", {}).items():
        kubernetes.add_node_selector(task, label, value)
    for rule in pod_spec.get("tolerations", []):
        fields = ("key", "operator", "value", "effect", "tolerationSeconds")
        kubernetes.add_toleration(task, *map(rule.get, fields))
    cluster = deployment.cluster
    cpus = deployment.cpus if is_worker else HEAD_CPUS
    memory = deployment.sizes.memory if is_worker else HEAD_MEMORY
    task.set_cpu_request(str(cpus)).set_cpu_limit(str(cpus))
    task.set_memory_request(memory).set_memory_limit(memory)
    if is_worker:
        kubernetes.empty_dir_mount(task, "shared-memory", "/dev/shm", medium="Memory")
    if is_worker and deployment.has_gpus:
        task.set_accelerator_type(GPU).set_accelerator_limit(deployment.per_node)
    for name, value in cluster.labels.items():
        kubernetes.add_pod_label(task, name, value)
    for name, value in NO_EVICTION.items():
        kubernetes.add_pod_annotation(task, name, value)
    for name, value in cluster.env.items():
        task.set_env_variable(name, literal(value))
    for name, (secret, key) in secret_keys(cluster).items():
        kubernetes.use_secret_as_env(task, secret, {key: name})
    if cluster.volume_claim:
        kubernetes.mount_pvc(task, cluster.volume_claim, cluster.volume_path)
    if cluster.pull_secrets:
        kubernetes.set_image_pull_secrets(task, cluster.pull_secrets)
    kubernetes.set_security_context(task, run_as_user=USER_ID, run_as_group=USER_ID, run_as_non_root=True)
