"""Estimates the bytes that a worker sends in a step, assuming ring collectives."""

from collections.abc import Sequence

from raytrain_app.job.schema import Job
from raytrain_app.model.units import recomputed
from raytrain_app.parallel.layout import Groups, Layout
from raytrain_app.planning.footprint import Footprint
from raytrain_app.planning.memory import padded_units
from raytrain_app.planning.workload import Packs


def estimate_traffic(
    job: Job, model: Footprint, layout: Layout, nodes: Sequence[str], packs: Packs
) -> dict[str, dict[str, int]]:
    """Returns the mean bytes per worker, `within_nodes` and `across_nodes`, for each kind of tensor sent."""
    root, *units = padded_units(model, layout.shards)
    gathers = 2 if job.parallel.reshard is True else 1  # a resharded unit is gathered again for the backward pass
    root_bytes, *unit_bytes = (unit.gathered_bytes(model.itemsize) for unit in (root, *units))
    parameters = root_bytes + gathers * sum(unit_bytes)
    parameters += model.extra_passes * (root_bytes + sum(unit_bytes))
    if model.teacher:
        parameters += sum(unit.frozen_bytes for unit in padded_units(model.teacher, layout.shards)[1:])
    gradients = 4 * sum(unit.trained for unit in (root, *units))
    kv_by_block = model.kv @ packs.step_terms
    # The gradients of keys and values go back in fp32, and a recomputed block gathers its keys and values again.
    kv = kv_by_block.sum() * (1 + 4 / model.itemsize) + kv_by_block[recomputed(job.train.recompute)].sum()
    replica_groups = [list(ranks) for ranks in zip(*layout.shard_groups, strict=True)]
    syncs = 1 if job.parallel.reshard == "step" else packs.micro_batches
    all_reduces = syncs if job.parallel.offload else 1  # each is a reduce-scatter and an all-gather
    return {
        "parameters": _ring_bytes(syncs * parameters, layout.shard_groups, nodes),
        "gradients": _ring_bytes(syncs * gradients, layout.shard_groups, nodes),
        "replicas": _ring_bytes(all_reduces * 2 * gradients / layout.shards, replica_groups, nodes),
        "keys_and_values": _ring_bytes(kv, layout.context_groups, nodes),
    }


def _ring_bytes(total: float, groups: Groups, nodes: Sequence[str]) -> dict[str, int]:
    """Returns what a rank sends to gather or scatter `total` bytes: all but one shard, to the next rank in the ring."""
    size = len(groups[0])
    sent = total * (size - 1) / size
    crossings = sum(nodes[ranks[at - 1]] != nodes[rank] for ranks in groups for at, rank in enumerate(ranks))
    across = crossings / len(nodes)
    return {"within_nodes": round(sent * (1 - across)), "across_nodes": round(sent * across)}
