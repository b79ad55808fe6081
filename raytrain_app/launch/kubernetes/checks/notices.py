"""What the cluster must provide for a manifest, and what would keep its job waiting, slow or unrecorded."""

from collections.abc import Iterator

from raytrain_app.config.schema.job import Job
from raytrain_app.launch.kubernetes import pods
from raytrain_app.launch.kubernetes.checks.pod_security import breaches
from raytrain_app.launch.kubernetes.deployment import Deployment, Object
from raytrain_app.launch.kubernetes.image import USER_ID

_KUBERAY_FLAG = "KubeRay's operator runs with --batch-scheduler=volcano"
_VOLCANO_NEEDS = {
    "rayjob": _KUBERAY_FLAG,
    "raycluster": _KUBERAY_FLAG,
    "pytorchjob": "the Training Operator runs with --gang-scheduler-name=volcano",
}
# Any one of a tracker's variables will do.
_TRACKER_VARIABLES = {"wandb": ("WANDB_API_KEY", "WANDB_MODE"), "mlflow": ("MLFLOW_TRACKING_URI",)}
_OTHER_NETWORKS = ("k8s.v1.cni.cncf.io/networks", "networking.gke.io/interfaces")  # annotations that may add RDMA


def notices(job: Job, deployment: Deployment, kind: str, trainer: str, objects: list[Object]) -> Iterator[str]:
    """Yields the lines to show beside the manifest. `trainer` is the kind that trains, and `objects` are its own."""
    templates = pods.templates_in(objects)
    yield deployment.describe()
    yield from deployment.sizes.warnings()
    yield from _about_the_kind(deployment, kind, trainer)
    yield from _about_the_queue(deployment, trainer, templates)
    yield from _about_pod_security(templates)
    yield from _about_rdma(deployment, templates)
    if deployment.command != "check":
        yield from _about_credentials(deployment, templates)
    if job.cluster.server:
        yield "The server holds its GPUs after the job has ended, until you delete this manifest's objects."
    if deployment.tpus:
        yield "TPU slices are experimental, and this manifest has never run on one. Apply it with --check first."
    if job.parallel.device == "auto":
        yield "parallel.device: auto asks Kubernetes for GPUs; set cpu if there are none."


def _about_the_kind(deployment: Deployment, kind: str, trainer: str) -> Iterator[str]:
    cluster = deployment.cluster
    if trainer == "pytorchjob":
        yield f"A PyTorchJob that fails loses its pods and their logs. Its error is kept in {deployment.error_log}"
    if kind == "raycluster" and cluster.deadline:
        yield "cluster.deadline is not used: a raycluster runs until you delete it."
    if kind != "pipeline":
        return
    yield (
        "A pipeline can't ask for disk or a grace period for its steps' own pods. "
        f"Their nodes need {deployment.sizes.disk} free."
    )
    if cluster.priority or cluster.rdma:
        yield "cluster.priority and cluster.rdma are not used for the steps' own pods."
    if cluster.volume_claim or cluster.service_account:
        yield (
            "A pipeline can't set its steps' service account or fsGroup. Choose the account when you start a run, "
            f"and let user {USER_ID} write to any volume."
        )


def _about_the_queue(deployment: Deployment, trainer: str, templates: list[Object]) -> Iterator[str]:
    if deployment.queue("volcano") and trainer in _VOLCANO_NEEDS:
        yield f"Volcano starts the pods together only if {_VOLCANO_NEEDS[trainer]}."
    queue = deployment.queue("kueue")
    names = sorted({name for template in templates for name in _resources_of(template)})
    if queue and names:
        yield f"Kueue admits the job only if the ClusterQueue behind {queue} covers {', '.join(names)}."


def _about_pod_security(templates: list[Object]) -> Iterator[str]:
    try:
        found = dict.fromkeys(breach for template in templates for breach in breaches(template["spec"]))
    except (AttributeError, KeyError, TypeError):  # a patch of the wrong shape, which the API server refuses by name
        return
    if found:
        yield (
            f"Warning: the patched pods no longer meet the restricted Pod Security Standard ({'; '.join(found)}). "
            "A namespace that enforces it accepts the job, but never starts those pods."
        )


def _about_rdma(deployment: Deployment, templates: list[Object]) -> Iterator[str]:
    if not deployment.has_gpus or deployment.max_nodes == 1:
        return
    for template in templates:
        has_device = any("/" in name and not name.endswith("/gpu") for name in _resources_of(template))
        has_network = any(name in template.get("metadata", {}).get("annotations", {}) for name in _OTHER_NETWORKS)
        if has_device or has_network or template["spec"].get("hostNetwork") or template["spec"].get("resourceClaims"):
            return
    yield (
        "The pods ask for no RDMA, so NCCL will use TCP between nodes, which is far slower. "
        "If the nodes have it, name its resource, as in cluster.rdma: {rdma/ib: 1}."
    )


def _about_credentials(deployment: Deployment, templates: list[Object]) -> Iterator[str]:
    """Names the variables that the pod which reports and uploads will lack."""
    cluster = deployment.cluster
    driver = templates[0]["spec"]["containers"][0] if templates else {}
    given = {*cluster.env, *pods.secret_keys(cluster), *(variable["name"] for variable in driver.get("env", []))}
    needs: dict[str, tuple[str, ...]] = {}
    for job in deployment.trials or [deployment.job]:
        for name in job.report.trackers:
            needs[f"report.trackers: {name}"] = _TRACKER_VARIABLES.get(name, ())
        if job.export.hub:
            needs["export.hub"] = ("HF_TOKEN", "HF_TOKEN_PATH")
    for user, variables in needs.items():
        if not variables or given.intersection(variables):
            continue
        if driver.get("envFrom"):
            yield f"{user} needs {variables[0]}, so one of the pods' Secrets must hold it."
        else:
            yield f"Warning: {user} needs {variables[0]}, which the pods lack; add it to cluster.secrets."


def _resources_of(template: Object) -> Iterator[str]:
    for container in (*template["spec"]["containers"], *template["spec"].get("initContainers", [])):
        resources = container.get("resources", {})
        yield from (*resources.get("requests", {}), *resources.get("limits", {}))
