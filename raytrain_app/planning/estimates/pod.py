"""What a pod of workers needs besides its GPUs: CPU memory, disk, and time to save when it is terminated."""

import math
from pathlib import PurePosixPath

import torch

from raytrain_app.config.resolved import Execution
from raytrain_app.config.schema.job import ClusterSection, Job, exported_folders
from raytrain_app.model.load.base import DTYPES
from raytrain_app.model.load.building import meta_model
from raytrain_app.model.load.files.folder import Files
from raytrain_app.model.load.frozen import FrozenModel
from raytrain_app.model.load.source import ModelSource
from raytrain_app.planning.devices import usable
from raytrain_app.planning.estimates.footprint import Footprint
from raytrain_app.planning.estimates.memory import Memory
from raytrain_app.planning.estimates.rewards import scoring_bytes
from raytrain_app.planning.plan import DATA_AND_LOG_BYTES, PodNeeds
from raytrain_app.storage.location import Location

# These are allowances, not measurements. docs/planning.md lists them.
_LAUNCHER_BYTES = 2 << 30  # Ray's own processes, or torchrun and the process that prepares the run
_CUDA_PROCESS_BYTES = 4 << 30  # Python, torch, CUDA's libraries and NCCL's host buffers
_UPLOAD_BYTES = 256 << 20  # a worker's buffer for uploading a checkpoint
_SAVED_BYTES_PER_SECOND = 100e6  # by each worker
_SECONDS_TO_STOP = 60  # for the signal to arrive, the step to end and the processes to exit

_EXPORT_COPIES = 3  # of a tensor in fp32: as it is gathered or read, as it is merged, and as it is written


def estimate_pod(
    job: Job,
    execution: Execution,
    source: ModelSource,
    frozen: FrozenModel | None,
    model: Footprint,
    memory: Memory,
    workers: int,
    shards: int,
) -> PodNeeds:
    """Estimates the needs of a pod that holds `workers` workers, each of which takes `memory`."""
    saved_by_a_worker = model.checkpoint_bytes() / shards
    # A pod that is terminated during a background save finishes that save before it makes the last one.
    grace = _SECONDS_TO_STOP + 2 * saved_by_a_worker / _SAVED_BYTES_PER_SECOND
    return PodNeeds(
        workers, _memory(job, execution, model, memory, workers), _disk(job, source, frozen, model), math.ceil(grace)
    )


def _memory(job: Job, execution: Execution, model: Footprint, memory: Memory, workers: int) -> dict[str, int]:
    if execution.device == "cpu":
        # A CPU worker's peak includes its process, and a run plans to use only a part of the memory that it finds.
        own = memory.peak - model.reward_model_bytes
        state = math.ceil(own**2 / usable(own))
        process = 0
    else:
        state = memory.host
        process = _CUDA_PROCESS_BYTES
    return {
        "workers": workers * state,
        "uploads": workers * _UPLOAD_BYTES,
        "export": _EXPORT_COPIES * (4 * model.largest_parameter() + _adapter_bytes(job, model)),
        "processes": workers * process + _LAUNCHER_BYTES,
    } | scoring_bytes(job, execution, model.reward_model_bytes, workers)


def _stored_dtype(source: ModelSource) -> torch.dtype:
    stored = source.config().dtype
    return stored if isinstance(stored, torch.dtype) else torch.float32


def _disk(job: Job, source: ModelSource, frozen: FrozenModel | None, model: Footprint) -> dict[str, int]:
    stored = _stored_dtype(source)
    export = _adapter_bytes(job, model)
    parameters = model.parameters() - export // 4  # the base model's, without the fp32 adapter
    if "model" in exported_folders(job):
        export += DTYPES.get(job.export.dtype, stored).itemsize * parameters
    # An export to object storage is written to the cache folder first, and then uploaded.
    is_staged = not Location.of(job.storage).is_local and not _is_on_the_volume(job.cluster, "XDG_CACHE_HOME")
    downloaded = stored.itemsize * parameters if _is_downloaded(job, source.files, job.model.init_from or "") else 0
    if frozen and _is_downloaded(job, frozen.source.files):
        frozen_model = meta_model(frozen.source.config(), frozen.source.trust_remote_code)
        downloaded += _stored_dtype(frozen.source).itemsize * frozen_model.num_parameters()
    return {
        "base_model": downloaded,
        "export": export if is_staged else 0,
        "data_and_logs": DATA_AND_LOG_BYTES,
    }


def _adapter_bytes(job: Job, model: Footprint) -> int:
    return 4 * model.parameters(trained_only=True) if "adapter" in exported_folders(job) else 0


def _is_downloaded(job: Job, files: Files, earlier_run: str = "") -> bool:
    """Tells whether the weights are copied to the pod's own disk."""
    locations = (files.location, earlier_run)
    if any("://" in location for location in locations) and not _is_on_the_volume(job.cluster, "XDG_CACHE_HOME"):
        return True
    is_on_the_hub = files.revision is not None
    return is_on_the_hub and not _is_on_the_volume(job.cluster, "HF_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME")


def _is_on_the_volume(cluster: ClusterSection, *variables: str) -> bool:
    """Tells whether the first of `variables` that the job sets puts a cache on the pods' shared volume."""
    folder = next((cluster.env[name] for name in variables if name in cluster.env), cluster.model_cache or "")
    return bool(cluster.volume_claim) and PurePosixPath(folder).is_relative_to(cluster.volume_path)
