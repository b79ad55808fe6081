"""Estimates the bytes that a worker sends in a step, assuming ring collectives."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from raytrain_app.config.resolved import Execution
from raytrain_app.model.transforms.units import recomputed
from raytrain_app.parallel.layout import Groups, Layout
from raytrain_app.planning.estimates.footprint import Footprint
from raytrain_app.planning.estimates.parameters import Sharded, Unit, sharded_parts
from raytrain_app.planning.plan import OnlineStep
from raytrain_app.planning.workload import Packs


def estimate_traffic(
    execution: Execution,
    model: Footprint,
    layout: Layout,
    nodes: Sequence[str],
    packs: Packs,
    online: OnlineStep | None,
) -> dict[str, dict[str, int]]:
    """Returns the mean bytes per worker, `within_nodes` and `across_nodes`, for each kind of tensor sent."""
    syncs = 1 if execution.reshard == "step" else packs.micro_batches
    all_reduces = syncs if execution.offload else 1  # each is a reduce-scatter and an all-gather
    gathers = 2 if execution.reshard is True else 1  # a resharded unit is gathered again for the backward pass
    updates = online.updates if online else 1
    reference_passes = int(online.has_reference) if online else 0
    sampling = online.sampling if online else None
    sent: dict[str, NDArray[np.float64]] = defaultdict(lambda: np.zeros(2))
    parts = sharded_parts(model, layout)
    for part in parts if execution.shards_frozen else map(Sharded.without_frozen, parts):
        root_bytes, *unit_bytes = (unit.gathered_bytes(model.itemsize) for unit in part.units)
        parameters = root_bytes + gathers * sum(unit_bytes) + model.extra_passes * (root_bytes + sum(unit_bytes))
        gradients = 4 * Unit.sum(part.units).trained
        whole = root_bytes + sum(unit_bytes)
        gathered = updates * parameters + reference_passes * whole
        sent["parameters"] += syncs * gathered * _ring(part.shard_groups, nodes)
        sent["gradients"] += updates * syncs * gradients * _ring(part.shard_groups, nodes)
        sent["replicas"] += updates * all_reduces * 2 * gradients / part.shards * _ring(part.replica_groups, nodes)
        if online and sampling:
            gathered = whole if sampling.gathers_once else root_bytes + online.decoding_passes * sum(unit_bytes)
            sent["parameters_to_sample"] += gathered * _ring(part.shard_groups, nodes)
    if model.teacher:
        for part in sharded_parts(model.teacher, layout):
            frozen_bytes = Unit.sum(part.units[1:]).frozen_bytes
            sent["parameters"] += syncs * frozen_bytes * _ring(part.shard_groups, nodes)

    def in_a_step(by_block: NDArray[np.float64], gradient_size: float = 1) -> float:
        """Adds to the forward pass's bytes those of their gradients, and those that a recomputed block sends again."""
        in_an_update = by_block.sum() * (1 + gradient_size) + by_block[recomputed(execution.recompute)].sum()
        return updates * in_an_update + reference_passes * by_block.sum()

    kv = in_a_step(model.kv @ packs.step_terms, gradient_size=4 / model.itemsize)  # their gradients are fp32
    sent["keys_and_values"] = kv * _ring(layout.context_groups, nodes)
    # Rows travel there and back. Experts are taken to be evenly loaded.
    if model.mixer_inputs.any():
        mixed = 2 * in_a_step(model.mixer_inputs * packs.step_tokens) / layout.context
        sent["tokens_to_mixers"] = mixed * _all_to_all(layout.context_groups, nodes)
    if layout.experts > 1:
        by_block = model.routed @ packs.step_terms
        routed = 2 * (in_a_step(by_block) + (by_block.sum() if sampling else 0)) / layout.context
        sent["tokens_to_experts"] = routed * _all_to_all(layout.expert_groups, nodes)
    return {kind: {"within_nodes": round(each[0]), "across_nodes": round(each[1])} for kind, each in sent.items()}


def _ring(groups: Groups, nodes: Sequence[str]) -> NDArray[np.float64]:
    """Returns the shares of a gathered tensor that a rank sends within and across nodes, to the next in the ring."""
    size = len(groups[0])
    crossings = sum(nodes[ranks[at - 1]] != nodes[rank] for ranks in groups for at, rank in enumerate(ranks))
    across = crossings / len(nodes)
    return (size - 1) / size * np.array([1 - across, across])


def _all_to_all(groups: Groups, nodes: Sequence[str]) -> NDArray[np.float64]:
    """Returns the shares of its rows that a rank sends within and across nodes, if all of its group get as many."""
    size = len(groups[0])
    by_node = [count for ranks in groups for count in Counter(nodes[rank] for rank in ranks).values()]
    beside = sum(count * count for count in by_node) / len(nodes)  # a rank's group members on its node, itself included
    return np.array([beside - 1, size - beside]) / size
