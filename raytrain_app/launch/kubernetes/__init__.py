"""A job as Kubernetes objects. Nothing here needs a network, a model or Ray."""

from raytrain_app.job import yaml_text
from raytrain_app.job.errors import JobError, suggest
from raytrain_app.job.schema import Job
from raytrain_app.launch.kubernetes import kubeflow, kuberay
from raytrain_app.launch.kubernetes.deployment import Deployment
from raytrain_app.launch.kubernetes.image import USER_ID
from raytrain_app.reporting.events import Notice, Report

_OBJECTS = {
    "rayjob": kuberay.rayjob,
    "raycluster": kuberay.raycluster,
    "pytorchjob": kubeflow.pytorchjob,
    "trainjob": kubeflow.trainjob,
}
KINDS = (*_OBJECTS, "pipeline")
_PIPELINE_PODS = (
    "A pipeline can't set its steps' service account or fsGroup. Choose the account when you start a run, "
    f"and let user {USER_ID} write to any volume."
)


def manifest(job: Job, kind: str, report: Report) -> str:
    if (kind := kind.lower()) not in KINDS:
        raise JobError(f"--kind: there is no {kind}; {suggest(kind, KINDS)}")
    deployment = Deployment.of(job, in_one_pod=kind == "pipeline" and job.cluster.pipeline.train == "in_place")
    if kind == "pipeline":
        build = _OBJECTS.get(job.cluster.pipeline.train)
        try:
            from raytrain_app.launch.kubernetes.pipeline import compiled
        except ImportError as error:
            raise JobError(f"--kind: a pipeline needs {error.name}; pip install 'raytrain[pipelines]'.") from None
        text = compiled(deployment, build(deployment) if build else [])
    else:
        text = "---\n".join(map(yaml_text.dump, _OBJECTS[kind](deployment)))
    report(Notice(deployment.describe()))
    if kind == "pipeline" and (job.cluster.volume_claim or job.cluster.service_account):
        report(Notice(_PIPELINE_PODS))
    if job.parallel.device == "auto":
        report(Notice("parallel.device: auto asks Kubernetes for GPUs; set cpu if there are none."))
    return text
