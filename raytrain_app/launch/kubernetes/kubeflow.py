"""A PyTorchJob (Training Operator 1.9) or a TrainJob (Trainer 2.3). Both run torchrun, and no Ray."""

from raytrain_app.errors import JobError
from raytrain_app.launch.kubernetes.checks.reach import refuse_out_of_reach
from raytrain_app.launch.kubernetes.deployment import Deployment, Object, present
from raytrain_app.launch.kubernetes.patches import patched
from raytrain_app.launch.kubernetes.pods import SECONDS_TO_EXIT, job_pod, node_resources, refuse_patched_too_small
from raytrain_app.launch.pod import first_process
from raytrain_app.launch.pod.endings import ENDING_FILE, FINAL, Ending
from raytrain_app.planning.allocator import CPU_WORKER_ENVIRONMENT

_RESERVED = r"PET_\w+|MASTER_(ADDR|PORT)|RANK|WORLD_SIZE"
_TRAINER = "trainer.kubeflow.org"
_ENDING_FILE = "/dev/shm/raytrain-ending"  # on a volume, which outlasts a restart of the container

# A Job's first failed pod fails it, with a message that names the rule. The JobSet decides by that message.
_POD_FAILURE_RULES = [
    {
        "action": "FailJob",
        "onExitCodes": {
            "containerName": "node",
            "operator": "In",
            "values": [ending.value for ending in (*FINAL, Ending.INTERRUPTED)],
        },
    },
    {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
]
_JOB_FAILURE_RULES = [
    {
        "name": name,
        "action": action,
        "onJobFailureReasons": ["PodFailurePolicy"],
        "onJobFailureMessagePatterns": patterns,
    }
    for name, action, patterns in (
        ("invalidOrStopped", "FailJobSet", [f"exit code {ending.value} " for ending in FINAL]),
        (
            "evicted",
            "RestartJobSetAndIgnoreMaxRestarts",
            [f"exit code {Ending.INTERRUPTED.value} ", "condition DisruptionTarget "],
        ),
    )
]


def pytorchjob(deployment: Deployment) -> list[Object]:
    template = _node_template(deployment, "pytorch", "OnFailure", ["pytorchjob"])
    nodes = deployment.max_nodes
    replicas = {"Master": 1, "Worker": nodes - 1}
    volcano = deployment.queue("volcano")
    policy = {
        # The operator adds up its pods' restarts, and one failure restarts them all.
        "backoffLimit": deployment.job.parallel.retries * nodes + 1,
        "cleanPodPolicy": "Running",
        "activeDeadlineSeconds": deployment.cluster.deadline,
        "schedulingPolicy": present({"queue": volcano, "priorityClass": volcano and deployment.cluster.priority}),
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
    template = _node_template(deployment, "node", "Never", ["trainjob", "trainingruntime"])
    job = {
        "metadata": {"labels": {f"{_TRAINER}/trainjob-ancestor-step": "trainer"}},
        # One failure restarts every pod.
        "spec": {"backoffLimit": 0, "podFailurePolicy": {"rules": _POD_FAILURE_RULES}, "template": template},
    }
    job_set: Object = {
        "spec": {
            "failurePolicy": {"maxRestarts": deployment.job.parallel.retries, "rules": _JOB_FAILURE_RULES},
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
        "activeDeadlineSeconds": deployment.cluster.deadline,
    }
    return [
        deployment.config_map(),
        deployment.object(f"{_TRAINER}/v1alpha1", "TrainingRuntime", spec=runtime),
        deployment.object(f"{_TRAINER}/v1alpha1", "TrainJob", _kueue_label(deployment), spec=present(spec)),
    ]


def _kueue_label(deployment: Deployment) -> dict[str, str | None]:
    return {"kueue.x-k8s.io/queue-name": deployment.queue("kueue")}


def _node_template(deployment: Deployment, name: str, restart: str, kinds: list[str]) -> Object:
    if deployment.is_elastic:
        raise JobError("parallel.workers: only Ray's kinds are elastic; give one number, or use --kind rayjob.")
    defaults = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(deployment.sizes.grace - SECONDS_TO_EXIT)}
    defaults |= {ENDING_FILE: _ENDING_FILE, **deployment.workload_variables(*kinds)}
    if not deployment.has_gpus:
        defaults |= CPU_WORKER_ENVIRONMENT
    # torchrun takes its options from the operator's PET_ variables.
    command = [*first_process.command_of("torchrun_node"), "torchrun", *deployment.arguments]
    container = {"name": name, "command": command, "resources": node_resources(deployment)}
    template = job_pod(deployment, container, defaults, shared_memory=True)
    template["spec"]["restartPolicy"] = restart
    if deployment.queue("volcano"):
        template["spec"]["schedulerName"] = "volcano"
    template = patched(template, deployment.cluster.worker_patch, "cluster.worker_patch", _RESERVED)
    refuse_patched_too_small(deployment, template)
    refuse_out_of_reach(deployment.job, template)
    return template
