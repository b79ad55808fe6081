"""Chooses the fastest `micro_tokens` and gradient checkpointing (`recompute`) that fit in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from raytrain_app.config.schema.job import Job, Recompute, updated
from raytrain_app.model.transforms.units import recomputed
from raytrain_app.parallel.layout import Layout
from raytrain_app.planning.choices import tokens_for_one_pass
from raytrain_app.planning.estimates.footprint import Footprint
from raytrain_app.planning.estimates.memory import Memory, estimate_memory
from raytrain_app.planning.workload import Packs, Workload

MICRO_TOKENS = {"cpu": (2048, 1024, 512, 256), "cuda": (16384, 8192, 4096, 2048, 1024, 512)}
_RECOMPUTE: tuple[Recompute, ...] = ("none", 4, 2, "all")
# Each micro-batch gathers and reduces the whole model, which takes about as long as this many more tokens.
_TOKENS_PER_MICRO_BATCH = {"cpu": 128, "cuda": 1024}
_WORTH_MORE_MEMORY = 0.95  # a larger micro-batch has to cut the tokens computed to below this fraction
# Per worker. This is about six minutes on an H100, where saving a sixth repays a minute of compiling.
_FLOPS_WORTH_COMPILING = 1.5e17


@dataclass(frozen=True)
class Estimate:
    job: Job  # with nothing left to resolve
    packs: Packs
    memory: Memory
    time: float  # a step's time, counted in tokens; used only to rank settings


@dataclass(frozen=True)
class Tuner:
    model: Footprint
    workload: Workload
    nodes: Sequence[str]  # of each rank
    _packs: dict[tuple[int, int, bool], Packs] = field(default_factory=dict)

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

    def with_speed_settings(self, estimate: Estimate, room: float) -> Estimate:
        """Resolves `train.compile`. An unsharded GPU with room also turns `reshard` off, to cast weights less often."""
        job = estimate.job
        on_cuda = job.parallel.device == "cuda"
        if job.train.compile == "auto":
            step_flops = self.model.step_flops(self.workload.first_steps[0])
            is_long = step_flops * (self.workload.steps or 0) / len(self.nodes) >= _FLOPS_WORTH_COMPILING
            can_compile = self.model.packed and job.parallel.wrap == "block" and not self.model.reads_images
            job = updated(job, train={"compile": on_cuda and is_long and can_compile})
        layout = Layout.of_job(self.nodes, job.parallel)
        if on_cuda and layout.shards == 1 and job.parallel.reshard is True and not job.parallel.offload:
            no_reshard = updated(job, parallel={"reshard": False})
            memory = estimate_memory(no_reshard, self.model, layout, self.workload, estimate.packs)
            if memory.peak <= room:
                return replace(estimate, job=no_reshard, memory=memory)
        return replace(estimate, job=job)

    def _estimates(self, job: Job) -> Iterator[Estimate]:
        # With dropout, `auto` doesn't share: examples that shared a prefix would share its dropout masks too.
        share = not self.model.is_random if job.train.share_prefixes == "auto" else job.train.share_prefixes
        job = updated(job, train={"share_prefixes": self.model.can_share_prefixes and share})
        blocks = range(len(self.model.saved))
        layout = Layout.of_job(self.nodes, job.parallel)
        for size in self._sizes(job, layout):
            packs = self._packs_at(job, layout, size)
            overhead = packs.micro_batches * _TOKENS_PER_MICRO_BATCH[job.parallel.device]
            for recompute in _RECOMPUTE if job.train.recompute == "auto" else [job.train.recompute]:
                resolved = updated(job, train={"micro_tokens": size, "recompute": recompute})
                recomputed_share = len(blocks[recomputed(recompute)]) / max(1, len(blocks))
                time = packs.step_tokens / layout.context * (1 + recomputed_share / 3) + overhead
                memory = estimate_memory(resolved, self.model, layout, self.workload, packs)
                yield Estimate(resolved, packs, memory, time)

    def _sizes(self, job: Job, layout: Layout) -> list[int]:
        """Returns the `micro_tokens` to try, largest first. Extra-large sizes have to save on repeated prefixes."""
        if job.model.batch_norm == "batch":
            return [tokens_for_one_pass(job, layout.data, self.workload.first_steps[0][0].tokens)]
        if job.train.micro_tokens != "auto":
            return [job.train.micro_tokens]
        sizes = list(MICRO_TOKENS[job.parallel.device])
        for larger in (2 * sizes[0], 4 * sizes[0], 8 * sizes[0]) if job.train.share_prefixes else ():
            tokens, fewer_tokens = (self._packs_at(job, layout, size).step_tokens for size in (sizes[0], larger))
            if fewer_tokens < _WORTH_MORE_MEMORY * tokens:
                sizes.insert(0, larger)
        return sizes

    def _packs_at(self, job: Job, layout: Layout, size: int) -> Packs:
        share = job.train.share_prefixes is True
        key = (size, layout.context, share)
        if key not in self._packs:
            self._packs[key] = Packs.of(self.workload, self.model, layout, size, share)
        return self._packs[key]
