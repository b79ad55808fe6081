"""Launch checks that run before the run's folder is claimed, so that a job that can't start changes nothing."""

import torch

from raytrain_app.config.schema.parallel import ParallelSection
from raytrain_app.launch.connection import connected, has_cluster, torchrun_rank
from raytrain_app.model.load.base import Base
from raytrain_app.planning.choices import choose_placement
from raytrain_app.reporting.events import Report
from raytrain_app.training.spec import RunSpec


def check_launchable(spec: RunSpec, report: Report, replaces_a_run: bool) -> None:
    """Raises unless the workers can be placed and, if the job replaces a run, the weights match the model."""
    if torchrun_rank() is None:  # torchrun's ranks checked their devices before the rendezvous
        if has_cluster():
            _wait_for_nodes(spec, report)
        else:
            choose_placement(spec.job.parallel, torch.cuda.device_count(), may_grow=False)
    if replaces_a_run:
        Base.of(spec.source)
        if spec.frozen:
            Base.of(spec.frozen.source)


def wanted_layout(spec: RunSpec) -> ParallelSection:
    """Returns the layout to ask for. On a cluster, a run that began on GPUs waits for GPU nodes to come back."""
    parallel = spec.job.parallel
    began_on_gpus = spec.earlier and spec.earlier.parallel.device == "cuda"
    if has_cluster() and parallel.device == "auto" and began_on_gpus:
        return parallel.model_copy(update={"device": "cuda"})
    return parallel


def _wait_for_nodes(spec: RunSpec, report: Report) -> None:
    """Waits for enough nodes. Busy nodes count, since the command that this one replaces may be using them."""
    import ray

    from raytrain_app.launch.ray.capacity import Capacity

    parallel = wanted_layout(spec)
    with connected(quietly=True):
        gpus = int(ray.cluster_resources().get("GPU", 0))
        placement = choose_placement(parallel, gpus, may_grow=True)
        with Capacity(placement) as capacity:

            def has_enough() -> bool:
                total = ray.cluster_resources()
                per_worker = capacity.per_worker.items()
                return all(total.get(kind, 0) >= size * placement.workers for kind, size in per_worker)

            if not has_enough():
                capacity.wait(parallel.wait, has_enough, report)
