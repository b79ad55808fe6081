"""The result of `raytrain plan`."""

import math
from dataclasses import dataclass, field
from typing import Any, TypedDict

from raytrain_app.config.resolved import Execution
from raytrain_app.parallel.layout import Groups, Layout

DATA_AND_LOG_BYTES = 5 << 30  # an allowance of disk, for a pod's copies of the data and tokens, and for Ray's logs
_SHOWN = {
    "parallel": ("workers", "device", "context", "shard", "experts", "reshard"),
    "train": ("precision", "micro_tokens", "recompute", "share_prefixes", "compile"),
}


@dataclass(frozen=True)
class PodNeeds:
    """What one pod, or one node, needs for its workers. Memory and disk are in bytes, by part."""

    workers: int
    memory: dict[str, int]
    disk: dict[str, int]
    grace_seconds: int

    @property
    def memory_bytes(self) -> int:
        return sum(self.memory.values())

    @property
    def disk_bytes(self) -> int:
        return sum(self.disk.values())


@dataclass(frozen=True)
class InferenceNeeds:
    """What each worker needs to generate or to score. Memory is in bytes, by part."""

    workers: int
    memory_bytes: dict[str, int]
    peak_memory_bytes: int
    replies: int  # that a worker generates at once, if each is as long as the longest; 0 if the model only scores
    gathers_once: bool  # otherwise every layer is gathered again for every token
    fits: bool | None


@dataclass(frozen=True)
class OnlineStep:
    """What each step of an online objective does."""

    prompts: int
    group_size: int
    reply_tokens: int  # the most in a reply, or in all the turns of an episode
    updates: int
    has_reference: bool  # which scores the replies once
    sampling: InferenceNeeds | None  # beside the training state; None if a server samples

    @property
    def decoding_passes(self) -> int:
        """The forward passes in which a worker samples its share of the replies."""
        if self.sampling is None:
            return 0
        own_replies = math.ceil(self.prompts * self.group_size / self.sampling.workers)
        return math.ceil(own_replies / self.sampling.replies) * self.reply_tokens


@dataclass(frozen=True)
class Plan:
    """A job as it would run. Sizes are in bytes, and per worker unless noted. See docs/planning.md."""

    settings: dict[str, Any]  # the resolved value of each `auto`, by job key
    parameters: int
    trained_parameters: int
    steps: int | None
    micro_batches: float  # in a step, on average
    nodes: list[list[int]]  # the ranks on each node
    shard_groups: list[list[int]]
    context_groups: list[list[int]]
    peak_memory_bytes: int
    memory_bytes: dict[str, int]  # by part
    host_memory_bytes: int
    sent_bytes: dict[str, dict[str, int]]  # per step, by kind of tensor: `within_nodes` and `across_nodes`
    checkpoint_bytes: int  # of all workers together
    device: str | None
    device_room_bytes: int | None
    fits: bool | None  # None if no device was given
    changes: list[dict[str, Any]]  # ways to make the job fit, each with `overrides` and `peak_memory_bytes`
    notes: list[str]
    pod: PodNeeds | None = None
    seconds: float | None = None  # of all steps
    seconds_basis: str = ""  # what that estimate rests on, or why there is none
    expert_groups: list[list[int]] = field(default_factory=list)  # empty unless the experts are divided
    chips_per_worker: int | None = None  # on TPUs, where a worker is a host, and the memory is that of one chip
    generation: InferenceNeeds | None = None  # in the run's evaluations, if they generate
    prediction: InferenceNeeds | None = None  # of `predict` and `evaluate`, on the fewest workers that it fits
    online: OnlineStep | None = None

    def layout(self) -> Layout:
        return Layout(self.context_groups, self.shard_groups, self.settings["parallel.experts"])

    def groups_by_name(self) -> dict[str, Groups]:
        """Returns each grouping of the ranks that the job uses, under the name that the user sees."""
        groups = {"shard group": self.shard_groups, "context group": self.context_groups}
        if self.expert_groups:
            groups["expert group"] = self.expert_groups
        return groups


class RankGroups(TypedDict):
    shard_groups: Groups
    context_groups: Groups
    expert_groups: Groups


def rank_groups(layout: Layout) -> RankGroups:
    """Returns the fields of a `Plan` that list the layout's groups."""
    return {
        "shard_groups": layout.shard_groups,
        "context_groups": layout.context_groups,
        "expert_groups": layout.expert_groups if layout.experts > 1 else [],
    }


def shown_settings(execution: Execution) -> dict[str, Any]:
    return {f"{section}.{key}": getattr(execution, key) for section, keys in _SHOWN.items() for key in keys}
