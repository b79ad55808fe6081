"""A RayJob or a RayCluster, for KubeRay 1.7."""

from raytrain_app.launch.kubernetes import pods
from raytrain_app.launch.kubernetes.checks.reach import refuse_out_of_reach
from raytrain_app.launch.kubernetes.deployment import Deployment, Object, present
from raytrain_app.launch.kubernetes.image import RAY_VERSION
from raytrain_app.launch.kubernetes.patches import OWN_COMMAND, patched
from raytrain_app.launch.kubernetes.sizes import gibibytes
from raytrain_app.launch.pod import endings, first_process
from raytrain_app.launch.request import POD_CPUS
from raytrain_app.planning.plan import DATA_AND_LOG_BYTES

HEAD_CPUS = 2
HEAD_MEMORY = "8Gi"

_RESERVED = r"RAY_(AUTH_MODE|AUTH_TOKEN|ADDRESS|CLUSTER_NAME|REDIS_ADDRESS|ENABLE_AUTOSCALER_V2)|REDIS_USERNAME"
_HEAD_PORTS = {"gcs-server": 6379, "dashboard": 8265, "client": 10001}  # KubeRay's defaults, lost if a port is set
_PROMPT_NOTICE = {"RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "1"}  # Ray Train looks for drained nodes every 5 s otherwise
_SECONDS_TO_PULL = 900  # time to start a new machine and pull an image of several GB
_IDLE_SECONDS = 300  # long enough to keep a node through a restart of the workers
# Ray's autoscaler has no handler for SIGTERM. As a first process, it would keep the head's pod for the grace period.
_AUTOSCALER = (
    "trap 'exit 143' TERM; "
    'ray kuberay-autoscaler --cluster-name "$RAY_CLUSTER_NAME" --cluster-namespace "$RAY_CLUSTER_NAMESPACE" & wait $!'
)

# KubeRay retries a RayJob whose submitter has failed, but not one whose head has been silent for 300 s. The submitter
# waits for a lost head for ever, so a livenessProbe ends it. Its three pods and their back-off take about 200 s.
_SUBMITTER_RETRIES = 2
_HEAD_HEALTH_CHECK = (
    "import os, urllib.request; "
    "urllib.request.urlopen('http://' + os.environ['RAY_DASHBOARD_ADDRESS'] + '/api/gcs_healthz')"
)
_HEAD_LIVENESS = {
    "exec": {"command": ["python", "-c", _HEAD_HEALTH_CHECK]},
    "periodSeconds": 10,
    "timeoutSeconds": 8,
    "failureThreshold": 5,
    "terminationGracePeriodSeconds": 1,
}


def rayjob(deployment: Deployment) -> list[Object]:
    parallel = deployment.job.parallel
    of_driver = deployment.workload_variables("rayjob")
    if parallel.retries:
        of_driver[endings.STOP_IF_INVALID] = "1"
    cluster = _cluster_spec(deployment, of_driver)
    spec = {
        "entrypoint": " ".join(("python", *deployment.arguments)),
        "backoffLimit": parallel.retries,  # a retry gets a new cluster, and finds the checkpoints by the run's name
        "activeDeadlineSeconds": deployment.cluster.deadline,
        "preRunningDeadlineSeconds": None if deployment.cluster.queue else int(parallel.wait) + _SECONDS_TO_PULL,
        # Deletion rules could keep only a failed job's pods, but would never delete those of a job that was stopped.
        "shutdownAfterJobFinishes": True,
        "ttlSecondsAfterFinished": deployment.cluster.ttl,
        "rayClusterSpec": cluster,
        "submitterConfig": {"backoffLimit": _SUBMITTER_RETRIES},
        "submitterPodTemplate": _submitter(deployment, cluster["headGroupSpec"]["template"]),
    }
    return [deployment.config_map(), _queued_object(deployment, "RayJob", present(spec))]


def raycluster(deployment: Deployment) -> list[Object]:
    cluster = _cluster_spec(deployment, {}, data_is_sent=True)
    return [deployment.config_map(), _queued_object(deployment, "RayCluster", cluster)]


def _queued_object(deployment: Deployment, kind: str, spec: Object) -> Object:
    kueue = deployment.queue("kueue")
    volcano = deployment.queue("volcano")
    labels = {
        "kueue.x-k8s.io/queue-name": kueue,
        "volcano.sh/queue-name": volcano,
        "ray.io/scheduler-name": volcano and "volcano",
        "ray.io/priority-class-name": volcano and deployment.cluster.priority,
    }
    queued = deployment.object("ray.io/v1", kind, labels, spec=spec)
    if kueue and deployment.is_elastic:  # or Kueue refuses the autoscaler
        queued["metadata"]["annotations"] = {"kueue.x-k8s.io/elastic-job": "true"}
    return queued


def _cluster_spec(deployment: Deployment, of_head: dict[str, str], data_is_sent: bool = False) -> Object:
    head_resources = pods.resources(HEAD_CPUS, HEAD_MEMORY, disk=gibibytes(DATA_AND_LOG_BYTES))
    head = _node_template(deployment, "head", head_resources, of_head | _PROMPT_NOTICE)
    of_worker = {POD_CPUS: str(deployment.cpus)} if deployment.job.parallel.device == "cpu" else {}
    worker = _node_template(deployment, "worker", pods.node_resources(deployment), of_worker)
    pods.refuse_patched_too_small(deployment, worker)
    refuse_out_of_reach(deployment.job, None if data_is_sent else head, head, worker)
    ports = head["spec"]["containers"][0].get("ports")
    if ports:
        _add_default_ports(ports)
    group = {
        "groupName": "workers",
        "replicas": deployment.min_nodes,  # the job starts once these are ready, and then asks for the rest
        "minReplicas": deployment.min_nodes,
        "maxReplicas": deployment.max_nodes,
        # Ray fills one node before the next, so each offers room for its own workers and no more.
        "rayStartParams": {"num-gpus" if deployment.has_gpus else "num-cpus": str(deployment.per_node)},
        "template": worker,
    }
    if deployment.tpus:  # a replica is a whole slice, and KubeRay tells Ray of each pod's chips
        group |= {
            "replicas": 1,
            "minReplicas": 1,
            "maxReplicas": 1,
            "numOfHosts": deployment.tpus.hosts,
            "rayStartParams": {},
        }
    spec: Object = {"rayVersion": RAY_VERSION, "authOptions": {"mode": "token"}}
    if deployment.is_elastic:
        spec["enableInTreeAutoscaling"] = True
        spec["autoscalerOptions"] = {
            "version": "v2",
            "idleTimeoutSeconds": _IDLE_SECONDS,
            "securityContext": pods.UNPRIVILEGED,
            "command": ["/bin/bash", "-c", "--"],
            "args": [_AUTOSCALER],
        }
    spec["headGroupSpec"] = {"rayStartParams": {"num-cpus": "0", "num-gpus": "0"}, "template": head}
    spec["workerGroupSpecs"] = [group]
    return spec


def _add_default_ports(ports: list[Object]) -> None:
    """Appends each of the head's default ports whose name and number are both still free."""
    taken = [value for port in ports for value in (port.get("name"), port.get("containerPort"))]
    for name, number in _HEAD_PORTS.items():
        if name not in taken and number not in taken:
            ports.append({"name": name, "containerPort": number})


def _node_template(deployment: Deployment, role: str, amounts: Object, variables: dict[str, str]) -> Object:
    seconds = str(deployment.sizes.grace - pods.SECONDS_TO_EXIT)
    defaults = {
        # On SIGTERM, `ray start` gives notice of preemption, on which the run saves, and waits this long for it.
        "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": seconds,
        "RAY_JOB_STOP_WAIT_TIME_S": seconds,
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    container = {"name": f"ray-{role}", "command": [*first_process.command_of("ray_node"), role], "resources": amounts}
    template = pods.job_pod(deployment, container, defaults | variables)
    template["metadata"]["annotations"][OWN_COMMAND] = "true"
    if pods.TPU in amounts["limits"]:
        template["spec"]["nodeSelector"] = pods.tpu_selector(deployment.cluster)
    return patched(template, getattr(deployment.cluster, f"{role}_patch"), f"cluster.{role}_patch", _RESERVED)


def _submitter(deployment: Deployment, head: Object) -> Object:
    """Returns a submitter pod, placed like the head. KubeRay's default lacks pull secrets and may run as root."""
    container = {"name": "ray-job-submitter", "resources": pods.resources(1, "1Gi"), "livenessProbe": _HEAD_LIVENESS}
    template = pods.pod(deployment, container)
    inherited = ("nodeSelector", "tolerations", "affinity", "priorityClassName", "securityContext", "imagePullSecrets")
    template["spec"] |= {field: head["spec"][field] for field in inherited if field in head["spec"]}
    template["spec"]["restartPolicy"] = "Never"
    template["spec"]["affinity"] = _head_anti_affinity(deployment) | template["spec"].get("affinity", {})
    image = {field: value for field, value in head["spec"]["containers"][0].items() if field.startswith("image")}
    template["spec"]["containers"][0] |= image
    return template | present({"metadata": head.get("metadata")})


def _head_anti_affinity(deployment: Deployment) -> Object:
    """Keeps the submitter off the head's machine, whose loss it can report only from another machine."""
    selector = {"matchLabels": {"raytrain/run": deployment.name, "ray.io/node-type": "head"}}
    term = {"weight": 100, "podAffinityTerm": {"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"}}
    return {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}
