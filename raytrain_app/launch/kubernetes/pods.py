"""The pod template that every kind builds on."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from raytrain_app.config.schema.job import ClusterSection
from raytrain_app.config.tpus import CHIPS
from raytrain_app.errors import JobError
from raytrain_app.launch.kubernetes.deployment import JOB_FOLDER, MODULES_FILE, Deployment, Object, present
from raytrain_app.launch.kubernetes.image import USER_ID
from raytrain_app.launch.kubernetes.sizes import refuse_too_small

GPU = "nvidia.com/gpu"
TPU = "google.com/tpu"
DISK = "ephemeral-storage"
SECONDS_TO_EXIT = 10  # reserved from the grace period, so that processes end before Kubernetes kills them
UNPRIVILEGED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
# A node autoscaler would otherwise evict the pods to empty their node, and each eviction restarts all the workers.
NO_EVICTION = {"karpenter.sh/do-not-disrupt": "true", "cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}


def pod(deployment: Deployment, container: Object, volumes: Sequence[Object] = ()) -> Object:
    """Returns a pod template that meets the `restricted` Pod Security Standard."""
    cluster = deployment.cluster
    user = {"runAsNonRoot": True, "runAsUser": USER_ID, "runAsGroup": USER_ID, "fsGroup": USER_ID}
    security = user | {"fsGroupChangePolicy": "OnRootMismatch", "seccompProfile": {"type": "RuntimeDefault"}}
    spec: Object = {
        "serviceAccountName": cluster.service_account,
        "priorityClassName": cluster.priority,
        "imagePullSecrets": [{"name": name} for name in cluster.pull_secrets],
        "securityContext": security,
        "containers": [present({"name": None, "image": cluster.image, **container, "securityContext": UNPRIVILEGED})],
        "volumes": list(volumes),
    }
    # A service mesh's proxy would block the workers' own ports, and outlive the job.
    metadata = {"labels": deployment.labels, "annotations": {"sidecar.istio.io/inject": "false"} | NO_EVICTION}
    if GPU in container["resources"]["limits"] and cluster.gpu:
        spec["nodeSelector"] = {cluster.gpu_label: cluster.gpu}
    return {"metadata": metadata, "spec": present(spec)}


def job_pod(
    deployment: Deployment, container: Object, defaults: dict[str, str], *, shared_memory: bool = False
) -> Object:
    """Returns a pod template with the job file, volume and environment. `cluster.env` overrides `defaults`."""
    cluster = deployment.cluster
    volumes = {JOB_FOLDER: {"name": "job", "configMap": {"name": deployment.config_map_name}}}
    if cluster.volume_claim:
        if PurePosixPath(JOB_FOLDER).is_relative_to(cluster.volume_path) or cluster.volume_path == "/dev/shm":
            raise JobError(f"cluster.volume_path: the pods need {cluster.volume_path} themselves; use /mnt/raytrain.")
        volumes[cluster.volume_path] = {"name": "volume", "persistentVolumeClaim": {"claimName": cluster.volume_claim}}
    if shared_memory:
        volumes["/dev/shm"] = {"name": "shared-memory", "emptyDir": {"medium": "Memory"}}
    values = defaults | cluster.env
    if deployment.modules:
        values["PYTHONPATH"] = ":".join(filter(None, (f"{JOB_FOLDER}/{MODULES_FILE}", values.get("PYTHONPATH"))))
    variables: Object = {name: {"value": literal(value)} for name, value in values.items()}
    for name, (secret, key) in secret_keys(cluster).items():
        variables[name] = {"valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}
    whole_secrets = cluster.secrets if isinstance(cluster.secrets, list) else []
    container = container | {
        "env": [{"name": name, **source} for name, source in variables.items()],
        "envFrom": [{"secretRef": {"name": name}} for name in whole_secrets],
        "volumeMounts": [{"name": volume["name"], "mountPath": path} for path, volume in volumes.items()],
    }
    template = pod(deployment, container, list(volumes.values()))
    template["spec"]["terminationGracePeriodSeconds"] = deployment.sizes.grace
    return template


def resources(cpus: int, memory: str, gpus: int = 0, disk: str | None = None) -> Object:
    """Returns requests and limits. Disk has no limit, since the data's size is unknown and exceeding it evicts."""
    amounts = {"cpu": str(cpus), "memory": memory}
    if gpus:
        amounts[GPU] = str(gpus)
    return {"requests": amounts | present({DISK: disk}), "limits": amounts}


def node_resources(deployment: Deployment) -> Object:
    sizes = deployment.sizes
    gpus = deployment.per_node if deployment.has_gpus else 0
    amounts = resources(deployment.cpus, sizes.memory, gpus, sizes.disk)
    devices = {name: str(amount) for name, amount in deployment.cluster.rdma.items()}
    if deployment.tpus:
        devices[TPU] = str(deployment.tpus.chips_per_host)
    return {bound: each | devices for bound, each in amounts.items()}


def tpu_selector(cluster: ClusterSection) -> dict[str, str]:
    """Returns the labels by which GKE names the nodes of a slice."""
    assert cluster.tpu and cluster.topology
    return {
        "cloud.google.com/gke-tpu-accelerator": CHIPS[cluster.tpu].gke_name,
        "cloud.google.com/gke-tpu-topology": cluster.topology,
    }


def refuse_patched_too_small(deployment: Deployment, template: Object) -> None:
    """Raises if `cluster.worker_patch` sets a memory or disk limit below what the plan needs."""
    limits = template["spec"]["containers"][0]["resources"]["limits"]
    needs = deployment.sizes.needs
    if needs is None:
        return
    for name, parts in (("memory", needs.memory), (DISK, needs.disk)):
        if name in limits:
            refuse_too_small(f"cluster.worker_patch, {name}", limits[name], parts)


def templates_in(value: object) -> list[Object]:
    """Returns the pod templates in an object or a list of objects, at any depth."""
    if isinstance(value, dict):
        is_template = isinstance(value.get("spec"), dict) and "containers" in value["spec"]
        return [value] if is_template else templates_in(list(value.values()))
    return [template for item in value for template in templates_in(item)] if isinstance(value, list) else []


def secret_keys(cluster: ClusterSection) -> dict[str, tuple[str, str]]:
    """Maps each environment variable to its Secret and the key in that Secret."""
    if not isinstance(cluster.secrets, dict):
        return {}
    keys = {}
    for variable, given in cluster.secrets.items():
        secret, _, key = given.partition("/")
        keys[variable] = (secret, key or variable)
    return keys


def literal(value: str) -> str:
    """Escapes a variable's value, in which Kubernetes expands `$(NAME)` and turns `$$` into `$`."""
    return value.replace("$", "$$")
