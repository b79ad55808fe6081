"""The bytes that a worker sends in a step, if every collective goes round a ring."""

from collections.abc import Sequence

from raytrain_app.job.schema import Job
from raytrain_app.model.units import recomputed
from raytrain_app.parallel.layout import Groups, Layout
from raytrain_app.planning.footprint import Footprint
from raytrain_app.planning.memory import Unit
from raytrain_app.planning.workload import Packs


def estimate_traffic(
    job: Job, model: Footprint, layout: Layout, nodes: Sequence[str], packs: Packs
) -> dict[str, dict[str, int]]:
    """By what is sent, the mean worker's bytes `within_nodes` and `across_nodes`."""
    root, *units = (Unit.of(shapes, layout.shards) for shapes in (model.root, *model.units))
    gathered = model.element * (root.total + sum(unit.total for unit in units) * (1 + (job.parallel.reshard is True)))
    gradients = 4 * sum(unit.trained for unit in (root, *units))
    keys = model.keys @ packs.step_terms  # [blocks]. Their gradients go back in fp32.
    keys = keys.sum() * (1 + 4 / model.element) + keys[recomputed(job.train.recompute)].sum()
    same_shard = [list(ranks) for ranks in zip(*layout.shard_groups, strict=True)]
    times = 1 if job.parallel.reshard == "step" else packs.rounds
    replica_times = times if job.parallel.offload else 1
    wholes = {
        "parameters": (times * gathered, layout.shard_groups),
        "gradients": (times * gradients, layout.shard_groups),
        "replicas": (replica_times * 2 * gradients / layout.shards, same_shard),  # a reduce-scatter and an all-gather
        "keys_and_values": (keys, layout.context_groups),
    }
    return {name: _sent(whole, groups, nodes) for name, (whole, groups) in wholes.items()}


def _sent(whole: float, groups: Groups, nodes: Sequence[str]) -> dict[str, int]:
    """In gathering or scattering `whole` bytes, each member passes all but one piece to the next."""
    size = len(groups[0])
    crossings = sum(nodes[ranks[at - 1]] != nodes[rank] for ranks in groups for at, rank in enumerate(ranks))
    sent, share = whole * (size - 1) / size, crossings / len(nodes)
    return {"within_nodes": round(sent * (1 - share)), "across_nodes": round(sent * share)}
