"""What manifests ask for on each kind of device, and the rules for TPU slices."""

import re
from dataclasses import dataclass

from raytrain_app.backends import backend_for
from raytrain_app.config.schema.cluster import GPU_PRODUCT_LABEL
from raytrain_app.config.schema.job import Job
from raytrain_app.config.tpus import Slice
from raytrain_app.errors import JobError


@dataclass(frozen=True)
class DeviceDefaults:
    """The sizes that `auto` stands for on one kind of device."""

    cpus_per_worker: int
    min_memory_per_worker: int  # bytes; also the guess where there is no plan
    guessed_disk: int  # bytes for a pod, where there is no plan


DEFAULTS = {
    "cuda": DeviceDefaults(cpus_per_worker=4, min_memory_per_worker=24 << 30, guessed_disk=50 << 30),
    "cpu": DeviceDefaults(cpus_per_worker=2, min_memory_per_worker=6 << 30, guessed_disk=10 << 30),
    "xla": DeviceDefaults(cpus_per_worker=8, min_memory_per_worker=32 << 30, guessed_disk=50 << 30),
}


def check_kind_for_device(job: Job, kind: str) -> None:
    """Raises `JobError` if this kind of manifest can't ask for the job's devices."""
    if job.parallel.device == "xla" and kind not in ("rayjob", "raycluster"):
        raise JobError(f"--kind: only KubeRay's manifests ask for TPUs, and a {kind} can't; use rayjob or raycluster.")


def check_gpu_keys(job: Job) -> None:
    """Raises `JobError` if `cluster.gpu` could select no node. `job` has its device resolved."""
    cluster = job.cluster
    if cluster.gpu is None:
        if cluster.gpu_label != GPU_PRODUCT_LABEL:
            raise JobError("cluster.gpu: missing, but cluster.gpu_label needs it; give that label's value.")
        return
    if job.parallel.device != "cuda":
        raise JobError(f"cluster.gpu: the job runs on {job.parallel.device}; take it out, or set parallel.device.")
    if cluster.gpu_label == GPU_PRODUCT_LABEL and not re.match(r"(NVIDIA|Tesla|Quadro|GRID|GeForce)-", cluster.gpu):
        raise JobError(
            f"cluster.gpu: nodes have the driver's whole name for a GPU, such as NVIDIA-H100-80GB-HBM3, and not "
            f"{cluster.gpu}; see `kubectl get nodes -L {GPU_PRODUCT_LABEL}`, or name your own cluster.gpu_label."
        )


def tpu_slice_of(job: Job) -> Slice | None:
    """Returns the TPU slice that the job asks for, or None if it runs on other devices."""
    cluster = job.cluster
    parallel = job.parallel
    if parallel.device != "xla":
        if cluster.tpu or cluster.topology:
            raise JobError("parallel.device: TPUs need xla; set that, or take out cluster.tpu and cluster.topology.")
        return None
    backend_for("xla").check(job)
    if not (cluster.tpu and cluster.topology):
        raise JobError(
            "cluster.tpu: a manifest for xla needs the slice; add, say, cluster.tpu=v6e cluster.topology=4x4."
        )
    if cluster.workers_per_node not in ("auto", 1):
        raise JobError("cluster.workers_per_node: one xla worker drives all of a host's chips; take it out.")
    tpus = Slice.of(cluster.tpu, cluster.topology, parallel.workers)
    problem = parallel.layout_problem(tpus.hosts)
    if problem:
        raise JobError(problem)
    return tpus
