"""The three ways of grouping the ranks: for examples, for parameters and for experts. Nothing here communicates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from raytrain_app.config.resolved import Execution
from raytrain_app.config.schema.parallel import ParallelSection, Shard
from raytrain_app.errors import JobError

Groups = list[list[int]]


@dataclass(frozen=True)
class Layout:
    context_groups: Groups  # one for each data rank; its members hold slices of the same examples
    shard_groups: Groups  # one for each replica; its members hold slices of the same parameters
    experts: int = 1  # the number of ranks among which each layer's experts are divided

    @classmethod
    def of_job(cls, nodes: Sequence[str], parallel: ParallelSection | Execution) -> "Layout":
        return cls.of(nodes, parallel.context, parallel.shard, parallel.experts)

    @classmethod
    def of(cls, nodes: Sequence[str], context: int, shard: Shard, experts: int = 1) -> "Layout":
        """Returns the layout for these settings. `nodes` names the node of each rank."""
        workers = len(nodes)
        context_groups = _consecutive_groups(workers, context)
        if shard == "data":
            return cls(context_groups, [list(ranks) for ranks in zip(*context_groups, strict=True)], experts)
        if shard == "node":
            return cls(context_groups, _by_node(nodes), experts)
        size = shard if isinstance(shard, int) else {"all": workers, "context": context, "none": 1}[shard]
        return cls(context_groups, _consecutive_groups(workers, size), experts)

    @property
    def data(self) -> int:
        return len(self.context_groups)

    @property
    def context(self) -> int:
        return len(self.context_groups[0])

    @property
    def replicas(self) -> int:
        return len(self.shard_groups)

    @property
    def shards(self) -> int:
        return len(self.shard_groups[0])

    @property
    def expert_grid(self) -> list[Groups]:
        """The ranks by [replica][shard][share of the experts]. A replica is the fewest shard groups that will do."""
        size = math.lcm(self.shards, self.experts)
        ranks = [rank for group in self.shard_groups for rank in group]
        replicas = (sorted(ranks[start : start + size]) for start in range(0, len(ranks), size))
        return [[members[at : at + self.experts] for at in range(0, size, self.experts)] for members in replicas]

    @property
    def expert_groups(self) -> Groups:
        """The groups whose members hold different experts, and exchange tokens."""
        return [group for replica in self.expert_grid for group in replica]

    @property
    def expert_shards(self) -> int:
        """The number of ranks over which one share of the experts is sharded further."""
        return math.lcm(self.shards, self.experts) // self.experts

    def describe(self) -> str:
        experts = f"; experts {self.experts} x shards {self.expert_shards}" if self.experts > 1 else ""
        return f"data {self.data} x context {self.context}; replicas {self.replicas} x shards {self.shards}{experts}"

    @property
    def first_replica(self) -> list[int]:
        """The ranks that together hold one copy of every parameter, divided experts included."""
        return [rank for group in self.expert_grid[0] for rank in group]

    def gathers_once(self, reshard: bool | str) -> bool:
        """Tells whether units stay gathered through a step. Without sharding, gathering would only repeat a cast."""
        return reshard == "step" or (reshard is False and self.shards == 1)

    def describe_shard_groups(self, nodes: Sequence[str]) -> str:
        def abridged(items: Sequence[object], separator: str = ", ") -> str:
            return separator.join(map(str, items if len(items) <= 4 else [*items[:2], "...", items[-1]]))

        def described(ranks: list[int]) -> str:
            return f"[{abridged(ranks)}] on {abridged(list(dict.fromkeys(nodes[rank] for rank in ranks)))}"

        groups = [described(ranks) for ranks in self.shard_groups]
        return f"Shard groups: {abridged(groups, '; ')}"


def group_by_rank(groups: Groups) -> dict[int, int]:
    return {rank: number for number, ranks in enumerate(groups) for rank in ranks}


def _consecutive_groups(workers: int, size: int) -> Groups:
    return [list(range(start, start + size)) for start in range(0, workers, size)]


def _by_node(nodes: Sequence[str]) -> Groups:
    ranks = sorted(range(len(nodes)), key=lambda rank: nodes.index(nodes[rank]))
    groups = [list(members) for _, members in groupby(ranks, key=nodes.__getitem__)]
    if len(set(map(len, groups))) > 1:
        raise JobError(
            f"parallel.shard: node needs as many workers on each node, but they have {list(map(len, groups))}; "
            "use all, or a number that divides the workers."
        )
    return groups
