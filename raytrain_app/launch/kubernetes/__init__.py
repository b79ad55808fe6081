"""Kubernetes manifests for a job. Only reading the model and the data, for sizes and checks, may need a network.

Manifests are plain dicts. The operators' Python clients are large, and would check less than the API server in the
tests does.
"""

from raytrain_app.config import yaml_text
from raytrain_app.config.schema.job import Job
from raytrain_app.errors import JobError, suggest
from raytrain_app.launch.kubernetes import kubeflow, kuberay
from raytrain_app.launch.kubernetes.checks.inputs import check_inputs
from raytrain_app.launch.kubernetes.checks.notices import notices
from raytrain_app.launch.kubernetes.deployment import Deployment, Object
from raytrain_app.launch.kubernetes.devices import check_kind_for_device
from raytrain_app.launch.kubernetes.patches import patched_workload
from raytrain_app.launch.kubernetes.server import server_objects
from raytrain_app.reporting.events import Notice, Report

_BUILDERS = {
    "rayjob": kuberay.rayjob,
    "raycluster": kuberay.raycluster,
    "pytorchjob": kubeflow.pytorchjob,
    "trainjob": kubeflow.trainjob,
}
KINDS = (*_BUILDERS, "pipeline")


def manifest(job: Job, kind: str, report: Report, *, planned: bool = True, check: bool = False) -> str:
    """Returns the objects as YAML. Without `planned`, no input is read, and sizes left to `auto` are guesses.

    With `check`, the objects run `raytrain check` on the job in place of training it.
    """
    kind = kind.lower()
    if kind not in KINDS:
        raise JobError(f"--kind: there is no {kind}; {suggest(kind, KINDS)}")
    if check and kind in ("pipeline", "raycluster"):
        raise JobError(f"--check: a {kind} has no one command to replace; use --kind rayjob, pytorchjob or trainjob.")
    check_kind_for_device(job, kind)
    deployment = Deployment.of(job, in_one_pod=_trainer(job, kind) == "in_place", planned=planned)
    return manifest_of(deployment.for_check() if check else deployment, job, kind, report)


def manifest_of(deployment: Deployment, job: Job, kind: str, report: Report) -> str:
    """Returns the objects of a deployment of `job` as YAML."""
    trainer = _trainer(job, kind)
    of_server = server_objects(deployment, kind)
    if kind != "raycluster":  # to which `submit` sends them
        deployment = deployment.with_users_modules(report)
    objects: list[Object] = []  # the last one runs the job; a pipeline that trains in place has none
    if trainer != "in_place":
        objects = _BUILDERS[trainer](deployment)
        objects[-1] = patched_workload(objects[-1], deployment.cluster.job_patch)
    if kind not in ("pipeline", "raycluster"):  # a pipeline's step refuses a changed job, and `submit` sends its own
        objects[0]["immutable"] = True  # the pods read the job file again at each restart
    if kind == "pipeline":
        try:
            from raytrain_app.launch.kubernetes.pipeline import compiled
        except ImportError as error:
            raise JobError(f"--kind: a pipeline needs {error.name}; pip install 'raytrain[pipelines]'.") from None
        text = compiled(deployment, objects)
    else:
        text = "---\n".join(map(yaml_text.dump, [*of_server, *objects]))
    if deployment.reads_inputs and deployment.command != "check" and kind != "raycluster":
        check_inputs(deployment.trials or [deployment.job], report)
    for line in notices(job, deployment, kind, trainer, [*objects, *of_server]):
        report(Notice(line))
    return deployment.sizes.heading() + text


def _trainer(job: Job, kind: str) -> str:
    return job.cluster.pipeline.train if kind == "pipeline" else kind
