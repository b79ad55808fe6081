"""The fastest `micro_tokens` and recomputation that fit, and what else to change if nothing does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from raytrain_app.job.schema import Job, updated
from raytrain_app.model.units import recomputed
from raytrain_app.parallel.layout import Layout
from raytrain_app.planning.footprint import Footprint
from raytrain_app.planning.memory import Memory, estimate_memory
from raytrain_app.planning.workload import Packs, Workload

MICRO_TOKENS = {"cpu": (2048, 1024, 512, 256), "cuda": (16384, 8192, 4096, 2048, 1024, 512)}
_RECOMPUTE = ("none", 4, 2, "all")
# Each micro-batch gathers and reduces the whole model, which takes about as long as this many more tokens.
_TOKENS_PER_ROUND = {"cpu": 128, "cuda": 1024}


@dataclass(frozen=True)
class Estimate:
    job: Job  # with nothing left to resolve
    packs: Packs
    memory: Memory
    time: float  # of a step, in tokens' worth: it only ranks settings


@dataclass(frozen=True)
class Tuner:
    model: Footprint
    workload: Workload
    nodes: Sequence[str]  # of each rank
    _packs: dict[tuple[int, int], Packs] = field(default_factory=dict)

    def best(self, job: Job, room: float) -> Estimate:
        """Resolves `auto` to the fastest setting that fits in `room` bytes, or else to the smallest."""
        estimates: list[Estimate] = []
        for estimate in self._estimates(job):
            if not estimates and estimate.memory.peak <= room:
                return estimate  # the first is the fastest
            estimates.append(estimate)
        if fitting := [each for each in estimates if each.memory.peak <= room]:
            return min(fitting, key=lambda each: each.time)
        least = min(each.memory.peak for each in estimates)
        return min((each for each in estimates if each.memory.peak <= 1.02 * least), key=lambda each: each.time)

    def _estimates(self, job: Job) -> Iterator[Estimate]:
        train, device = job.train, job.parallel.device
        layout = Layout.of(self.nodes, job.parallel.context, job.parallel.shard)
        sizes: Sequence[Any] = MICRO_TOKENS[device] if train.micro_tokens == "auto" else [train.micro_tokens]
        for size in sizes:
            if (key := (size, layout.context)) not in self._packs:
                self._packs[key] = Packs.of(self.workload, self.model, layout, size)
            packs, blocks = self._packs[key], range(len(self.model.kept))
            for recompute in _RECOMPUTE if train.recompute == "auto" else [train.recompute]:
                resolved = updated(job, train={"micro_tokens": size, "recompute": recompute})
                again = len(blocks[recomputed(resolved.train.recompute)]) / max(1, len(blocks))
                tokens = (packs.step_terms[1] + packs.step_terms[3]) / layout.context
                time = tokens * (1 + again / 3) + packs.rounds * _TOKENS_PER_ROUND[device]
                yield Estimate(
                    resolved, packs, estimate_memory(resolved, self.model, layout, self.workload, packs), time
                )
