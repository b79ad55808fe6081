"""A PyTorchJob (Training Operator 1.9) or a TrainJob (Trainer 2.3). Both run torchrun, and no Ray."""

from raytrain_app.errors import JobError
from raytrain_app.launch.kubernetes.deployment import Deployment, Object, present
from raytrain_app.launch.kubernetes.patches import patched
from raytrain_app.launch.kubernetes.pods import SECONDS_TO_EXIT, job_pod, node_resources, refuse_patched_too_small
from raytrain_app.launch.kubernetes.reach import refuse_out_of_reach
from raytrain_app.planning.allocator import CPU_WORKER_ENVIRONMENT

_RESERVED = r"PET_\w+|MASTER_(ADDR|PORT)|RANK|WORLD_SIZE"
_TRAINER = "trainer.kubeflow.org"


def pytorchjob(deployment: Deployment) -> list[Object]:
    template = _node_template(deployment, "pytorch", "OnFailure")
    nodes = deployment.max_nodes
    replicas = {"Master": 1, "Worker": nodes - 1}
    policy = {
        # The operator adds up its pods' restarts, and one failure restarts them all.
        "backoffLimit": deployment.job.parallel.retries * nodes + 1,
        "cleanPodPolicy": "Running",
        "schedulingPolicy": present({"queue": deployment.queue("volcano")}),
    }
    spec = {
        "nprocPerNode": str(deployment.per_node),
        "runPolicy": present(policy),
        "pytorchReplicaSpecs": {
            role: {"replicas": count, "restartPolicy": "OnFailure", "template": template}
            for role, count in replicas.items()
            if count
        },
    }
    workload = deployment.object("kubeflow.org/v1", "PyTorchJob", _kueue_label(deployment), spec=spec)
    return [deployment.config_map(), workload]


def trainjob(deployment: Deployment) -> list[Object]:
    """Returns a TrainJob with its own runtime, since it can't add retries to a shared one or fully patch its pods."""
    template = _node_template(deployment, "node", "Never")
    job = {
        "metadata": {"labels": {f"{_TRAINER}/trainjob-ancestor-step": "trainer"}},
        "spec": {"backoffLimit": 0, "template": template},  # one failure restarts every pod
    }
    job_set: Object = {
        "spec": {
            "failurePolicy": {"maxRestarts": deployment.job.parallel.retries},
            "replicatedJobs": [{"name": "node", "template": job}],
        }
    }
    runtime = {"mlPolicy": {"numNodes": deployment.max_nodes, "torch": {}}, "template": job_set}
    queue = deployment.queue("volcano")
    if queue:
        runtime["podGroupPolicy"] = {"volcano": {}}
        job_set["metadata"] = {"annotations": {"scheduling.volcano.sh/queue-name": queue}}
    spec = {
        "runtimeRef": {"apiGroup": _TRAINER, "kind": "TrainingRuntime", "name": deployment.name},
        "trainer": {"numNodes": deployment.max_nodes, "numProcPerNode": deployment.per_node},
    }
    return [
        deployment.config_map(),
        deployment.object(f"{_TRAINER}/v1alpha1", "TrainingRuntime", spec=runtime),
        deployment.object(f"{_TRAINER}/v1alpha1", "TrainJob", _kueue_label(deployment), spec=spec),
    ]


def _kueue_label(deployment: Deployment) -> dict[str, str | None]:
    return {"kueue.x-k8s.io/queue-name": deployment.queue("kueue")}


def _node_template(deployment: Deployment, name: str, restart: str) -> Object:
    if deployment.is_elastic:
        raise JobError("parallel.workers: only Ray's kinds are elastic; give one number, or use --kind rayjob.")
    defaults = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(deployment.sizes.grace - SECONDS_TO_EXIT)}
    if not deployment.has_gpus:
        defaults |= CPU_WORKER_ENVIRONMENT
    # torchrun takes its options from the operator's PET_ variables.
    container = {"name": name, "command": ["torchrun", *deployment.arguments], "resources": node_resources(deployment)}
    template = job_pod(deployment, container, defaults, shared_memory=True)
    template["spec"]["restartPolicy"] = restart
    if deployment.queue("volcano"):
        template["spec"]["schedulerName"] = "volcano"
    template = patched(template, deployment.cluster.worker_patch, "cluster.worker_patch", _RESERVED)
    refuse_patched_too_small(deployment, template)
    refuse_out_of_reach(deployment.job, template)
    return template
