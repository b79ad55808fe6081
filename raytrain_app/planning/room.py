"""Tells whether the workers have room for another copy of a model."""

from collections import Counter

import torch
import torch.distributed as dist

from raytrain_app.config.schema.job import Job
from raytrain_app.model.load.base import DTYPES
from raytrain_app.model.load.building import meta_model
from raytrain_app.model.load.source import ModelSource
from raytrain_app.parallel.mesh import all_gather_objects
from raytrain_app.planning.choices import Hardware, choose_precision
from raytrain_app.planning.devices import free_memory, has_fast_bf16
from raytrain_app.planning.estimates.generation import SHARE_FOR_WEIGHTS


def can_stay_gathered(job: Job, source: ModelSource, device: torch.device, node: str) -> bool:
    """Tells whether sharded workers have room for a frozen model's shard and all of it too. This is a collective."""
    workers = dist.get_world_size()
    if workers == 1 and not job.parallel.offload:  # frozen weights are then used in place
        return False
    hardware = all_gather_objects(Hardware(node, 1, device.type, has_fast_bf16(device)))
    itemsize = DTYPES[choose_precision(job.train.precision, source.config(), hardware)].itemsize
    return fits_every_worker(source, itemsize * (1 / workers + 1 / SHARE_FOR_WEIGHTS), device, node)


def fits_every_worker(
    source: ModelSource,
    bytes_per_parameter: float,
    device: torch.device,
    node: str,
    group: dist.ProcessGroup | None = None,
) -> bool:
    """Tells whether the model fits each worker's free memory, which CPU workers share. This is a collective."""
    needed = bytes_per_parameter * meta_model(source.config(), source.trust_remote_code).num_parameters()
    free_by_rank = all_gather_objects((node, free_memory(device)), group)
    workers_on = Counter(each for each, _ in free_by_rank)
    return all(needed < free / (workers_on[each] if device.type == "cpu" else 1) for each, free in free_by_rank)
