"""Chooses the fastest `micro_tokens`, gradient checkpointing (`recompute`) and `reshard` that fit in memory."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Literal

from raytrain_app.config.resolved import Execution
from raytrain_app.config.schema.fields import Auto
from raytrain_app.config.schema.job import Job
from raytrain_app.model.transforms.units import recomputed
from raytrain_app.parallel.layout import Layout
from raytrain_app.planning.choices import tokens_for_one_pass
from raytrain_app.planning.estimates.footprint import Footprint
from raytrain_app.planning.estimates.memory import Memory, estimate_memory, saves_during_training
from raytrain_app.planning.workload import Packs, Workload

MICRO_TOKENS = {"cpu": (2048, 1024, 512, 256), "cuda": (16384, 8192, 4096, 2048, 1024, 512)}
_RECOMPUTE: tuple[Literal["none", "all"] | int, ...] = ("none", 4, 2, "all")
# Each micro-batch gathers and reduces the whole model, which takes about as long as this many more tokens.
_TOKENS_PER_MICRO_BATCH = {"cpu": 128, "cuda": 1024}
_TOKENS_PER_MICRO_BATCH_IN_PLACE = 32  # on a CPU, where it only adds to the gradients
# A CPU's memory is shared with the rest of its machine, so a lone worker gives up 1% of its speed for 2% of its memory.
_WEIGHT_OF_CPU_MEMORY = 1 / 2
_SHARE_WITHOUT_GATHERING = 0.25  # a guess at what is left of that, for launching kernels, if the base is held whole
_WORTH_MORE_MEMORY = 0.95  # a larger micro-batch has to cut the tokens computed to below this fraction
# Per worker. This is about six minutes on an H100, where saving a sixth repays a minute of compiling.
_FLOPS_WORTH_COMPILING = 1.5e17


@dataclass(frozen=True)
class Estimate:
    execution: Execution
    packs: Packs
    memory: Memory
    time: float  # a step's time, counted in tokens; used only to rank settings
    saves_in_background: bool = True  # which takes a copy of the state


@dataclass(frozen=True)
class Tuner:
    """Tunes the keys of an `Execution` that are open, which are some of those in `open_keys(job)`."""

    job: Job
    model: Footprint
    workload: Workload
    nodes: Sequence[str]  # of each rank
    _packs: dict[tuple[int, int, bool], Packs] = field(default_factory=dict)

    def best(self, execution: Execution, keys: Set[str], room: float) -> Estimate:
        """Returns the fastest values of `keys` that fit in `room` bytes, or else the smallest.

        A lone CPU worker takes smaller micro-batches than the fastest, where that saves much memory for little time.
        """
        is_frugal = execution.device == "cpu" and execution.workers == 1
        estimates: list[Estimate] = []
        for estimate in self._estimates(execution, keys):
            if not estimates and estimate.memory.peak <= room and not is_frugal:
                return estimate  # the first is the fastest
            estimates.append(estimate)
        fitting = [each for each in estimates if each.memory.peak <= room]
        if fitting:
            fastest = min(fitting, key=lambda each: each.time)
            if not is_frugal:
                return fastest
            other_sizes = (each for each in fitting if each.execution.recompute == fastest.execution.recompute)
            return min(other_sizes, key=lambda each: each.time * each.memory.peak**_WEIGHT_OF_CPU_MEMORY)
        least = min(each.memory.peak for each in estimates)
        return min((each for each in estimates if each.memory.peak <= 1.02 * least), key=lambda each: each.time)

    def with_speed_settings(self, estimate: Estimate, keys: Set[str], room: float) -> Estimate:
        """Resolves `train.compile`, and spends any room that is left on speed.

        An unsharded GPU turns `reshard` off, to cast weights less often. A CPU worker saves in the background.
        """
        execution = estimate.execution
        on_cuda = execution.device == "cuda"
        if "compile" in keys:
            updates = self.job.objective_settings.updates_per_step
            step_flops = updates * self.model.step_flops(self.workload.first_steps[0])
            is_long = step_flops * (self.workload.steps or 0) / len(self.nodes) >= _FLOPS_WORTH_COMPILING
            can_compile = self.model.can_compile and execution.wrap == "block"
            execution = replace(execution, compile=on_cuda and is_long and can_compile)
        layout = Layout.of_job(self.nodes, execution)
        if on_cuda and layout.shards == 1 and "reshard" in keys and not execution.offload:
            no_reshard = replace(execution, reshard=False)
            memory = estimate_memory(self.job, no_reshard, self.model, layout, self.workload, estimate.packs)
            if memory.peak <= room:
                return replace(estimate, execution=no_reshard, memory=memory)
        memory = estimate.memory
        if memory.optional_copy and memory.peak + memory.optional_copy > room:
            return replace(estimate, execution=execution, saves_in_background=False)
        if memory.optional_copy and saves_during_training(self.job, self.model, self.workload):
            memory = memory.with_checkpoint_copy()
        return replace(estimate, execution=execution, memory=memory)

    def waits_for_saves(self, estimate: Estimate) -> bool:
        """Tells whether lack of room for a copy of the state is expected to hold training up."""
        return not estimate.saves_in_background and saves_during_training(self.job, self.model, self.workload)

    def _estimates(self, execution: Execution, keys: Set[str]) -> Iterator[Estimate]:
        # With dropout, `auto` doesn't share: examples that shared a prefix would share its dropout masks too.
        share = not self.model.is_random if "share_prefixes" in keys else execution.share_prefixes
        execution = replace(execution, share_prefixes=self.model.can_share_prefixes and share)
        blocks = range(len(self.model.saved))
        layout = Layout.of_job(self.nodes, execution)
        recomputes = _RECOMPUTE if "recompute" in keys else [execution.recompute]
        for size in self._sizes(execution, keys, layout):
            packs = self._packs_at(layout, size, execution.share_prefixes)
            for recompute, reshard in product(recomputes, self._reshards(execution, keys, layout)):
                candidate = replace(execution, micro_tokens=size, recompute=recompute, reshard=reshard)
                overhead = packs.micro_batches * self._tokens_per_micro_batch(candidate)
                recomputed_share = len(blocks[recomputed(recompute)]) / max(1, len(blocks))
                time = packs.step_tokens / layout.context * (1 + recomputed_share / 3) + overhead
                memory = estimate_memory(self.job, candidate, self.model, layout, self.workload, packs)
                yield Estimate(candidate, packs, memory, time)

    def _reshards(self, execution: Execution, keys: Set[str], layout: Layout) -> list[bool | Literal["step"]]:
        """Returns the `reshard` to try, fastest first. GPUs gather no frozen base that each of them can hold."""
        if "reshard" not in keys:
            return [execution.reshard]
        is_gathered = execution.device == "cuda" and layout.shards > 1 and not execution.offload
        return ["step", True] if is_gathered and self.job.model.lora else [True]

    def _tokens_per_micro_batch(self, execution: Execution) -> float:
        if execution.device == "cpu" and execution.trains_in_place:
            return _TOKENS_PER_MICRO_BATCH_IN_PLACE
        holds_the_base = self.job.model.lora and not execution.shards_frozen
        return _TOKENS_PER_MICRO_BATCH[execution.device] * (_SHARE_WITHOUT_GATHERING if holds_the_base else 1)

    def _sizes(self, execution: Execution, keys: Set[str], layout: Layout) -> list[int]:
        """Returns the `micro_tokens` to try, largest first. Extra-large sizes have to save on repeated prefixes."""
        asked: Auto | int = "auto" if "micro_tokens" in keys else execution.micro_tokens
        if self.job.model.batch_norm == "batch":
            example_tokens = self.workload.first_steps[0][0].tokens
            return [tokens_for_one_pass(self.job.train.batch_size, asked, layout.data, example_tokens)]
        if asked != "auto":
            return [asked]
        sizes = list(MICRO_TOKENS[execution.device])
        if not execution.share_prefixes:
            return sizes
        for larger in (2 * sizes[0], 4 * sizes[0], 8 * sizes[0]):
            tokens = self._packs_at(layout, sizes[0], share=True).step_tokens
            if self._packs_at(layout, larger, share=True).step_tokens < _WORTH_MORE_MEMORY * tokens:
                sizes.insert(0, larger)
        return sizes

    def _packs_at(self, layout: Layout, size: int, share: bool) -> Packs:
        key = (size, layout.context, share)
        if key not in self._packs:
            self._packs[key] = Packs.of(self.workload, self.model, layout, size, share)
        return self._packs[key]
