"""The manifest of a sweep: one RayJob, whose pods have room for any of the trials."""

import math
from dataclasses import replace

from raytrain_app.errors import JobError
from raytrain_app.launch.kubernetes import kuberay, manifest_of
from raytrain_app.launch.kubernetes.deployment import Deployment
from raytrain_app.launch.kubernetes.sizes import PodSizes, gibibytes, number_of
from raytrain_app.launch.portable_job import sweep_file
from raytrain_app.reporting.events import Report
from raytrain_app.tools.sweep.trials import Sweep


def sweep_manifest(sweep: Sweep, kind: str, report: Report, *, planned: bool = True) -> str:
    """Returns the objects as YAML. They have the nodes for `sweep.concurrent` trials, which is one by default."""
    if kind.lower() != "rayjob":
        raise JobError(
            f"--kind: a sweep runs on Ray Tune, so its manifest is a rayjob, and not a {kind}; leave --kind out. "
            "On a raycluster, use raytrain submit --sweep."
        )
    deployments = [Deployment.of(job, planned=planned) for job in sweep.jobs]
    _refuse_unlike_pods(deployments, sweep.concurrent or 1)
    for each in deployments:
        kuberay.rayjob(each)  # which refuses data and models that the pods can't reach
    concurrent = min(sweep.concurrent or 1, len(deployments))
    widest = max(deployments, key=lambda each: (each.per_node, each.max_nodes))
    needs = [_sizes_on(widest, each, concurrent) for each in deployments]
    sizes = replace(
        max(needs, key=lambda each: number_of(each.memory)),
        disk=max((each.disk for each in needs), key=number_of),
        grace=max(each.grace for each in needs),
    )
    min_nodes = max(_nodes_for(each, each.min_nodes, widest) for each in deployments)
    max_nodes = max(_nodes_for(each, each.max_nodes, widest) for each in deployments)
    jobs = [each.job for each in deployments]
    deployment = replace(widest, sizes=sizes, min_nodes=concurrent * min_nodes, max_nodes=concurrent * max_nodes)
    deployment = deployment.for_sweep(sweep.name, jobs, sweep_file(sweep, jobs))
    return manifest_of(deployment, sweep.jobs[0], "rayjob", report)


def _sizes_on(widest: Deployment, trial: Deployment, concurrent: int) -> PodSizes:
    """Returns the sizes of a pod like `widest`, for as many workers of trials like this one as could be on it."""
    workers = min(widest.per_node, concurrent * trial.max_nodes * trial.per_node)
    scaled = {
        key: gibibytes(number_of(getattr(trial.sizes, key)) * workers / trial.per_node)
        for key in ("memory", "disk")
        if getattr(trial.cluster, key) == "auto"
    }
    return replace(
        trial.sizes, memory=scaled.get("memory", trial.sizes.memory), disk=scaled.get("disk", trial.sizes.disk)
    )


def _nodes_for(trial: Deployment, own_nodes: int, widest: Deployment) -> int:
    """Returns how many of the sweep's pods hold the workers that a trial has on `own_nodes` pods of its own."""
    return math.ceil(own_nodes * trial.per_node / widest.per_node)


def _refuse_unlike_pods(deployments: list[Deployment], concurrent: int) -> None:
    jobs = [each.job for each in deployments]
    if len({job.parallel.device for job in jobs}) > 1:
        raise JobError("parallel.device: the trials of a manifest share its pods; give one value.")
    if deployments[0].tpus and concurrent > 1:
        raise JobError("--concurrent: a manifest asks for one TPU slice, which trains one trial; leave it out.")
    if any(job.cluster.server for job in jobs):
        served = {(job.model.model_dump_json(), job.sampling.server) for job in jobs}
        if len(served) > 1:
            raise JobError("cluster.server: it serves one model at one address; give each key of model one value.")
