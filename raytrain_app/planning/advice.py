"""Suggests changes that would make a job take less memory, the cheapest first."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from raytrain_app.config.resolved import Execution
from raytrain_app.config.schema.job import Job
from raytrain_app.config.schema.model import LoraSection
from raytrain_app.errors import JobError
from raytrain_app.parallel.layout import Layout
from raytrain_app.planning.devices import Device
from raytrain_app.planning.estimates.footprint import Footprint
from raytrain_app.planning.estimates.parameters import padded_share
from raytrain_app.planning.tuning import Tuner

_MAX_WORKERS = 1024
WAITS_FOR_SAVES = "There is no room for a copy of the state, so training waits while a checkpoint is written."


def nodes_of(workers: int, per_node: int) -> list[str]:
    return [f"node {rank // per_node}" for rank in range(workers)]


def changes_that_fit(
    execution: Execution, tuner: Tuner, room: float, per_node: int, retrace: Callable[[Job], Footprint]
) -> list[dict[str, Any]]:
    """Returns up to three changes, each with its `overrides` and `peak_memory_bytes`.

    LoRA, or QLoRA if that is not enough, comes last and has `changes_result`, since it makes a different run.
    """

    def first_fit(start: Execution, workers: int, job: Job = tuner.job) -> dict[str, Any] | None:
        model = tuner.model if job is tuner.job else retrace(job)
        resized = Tuner(job, model, tuner.workload, nodes_of(workers, per_node))
        for layout in _layouts(replace(start, workers=workers), per_node, model):
            fit = resized.best(layout, {"micro_tokens", "recompute"}, room)
            if fit.memory.peak <= room:
                return {
                    "overrides": _overrides(_by_section(tuner.job, execution), _by_section(job, fit.execution)),
                    "peak_memory_bytes": fit.memory.peak,
                    "changes_result": job is not tuner.job,
                }
        return None

    workers = len(tuner.nodes)
    on_same_workers = first_fit(execution, workers)
    found = [on_same_workers]
    if not on_same_workers and execution.device == "cuda" and not execution.offload:
        found.append(first_fit(replace(execution, offload=True), workers))
    if execution.device == "cuda" or workers > per_node:  # on one machine, more CPU workers share the same memory
        counts = (workers << doublings for doublings in range(1, 11))
        on_more_workers = (first_fit(execution, count) for count in counts if count <= _MAX_WORKERS)
        found.append(next(filter(None, on_more_workers), None))
    if not on_same_workers:
        with_adapters = (first_fit(execution, workers, smaller) for smaller in _smaller_methods(tuner.job))
        with suppress(JobError):  # LoRA's default targets don't suit every model
            found.append(next(filter(None, with_adapters), None))
    return list(filter(None, found))


def notes_on_sharding(model: Footprint, layout: Layout) -> list[str]:
    """Returns a note wherever the layout takes more memory than it has to, or than is estimated."""
    notes = []
    padding = padded_share(model, layout)
    if padding > 1.25:
        notes.append(f"Padding parameters to {layout.shards} shards makes them {padding:.1f} times as big; try fewer.")
    if layout.experts > 1:
        notes.append("This assumes evenly loaded experts. A worker with busier experts holds more activations.")
    elif model.expert_count and layout.shards > 1:
        notes.append("Every worker gathers every expert. To send tokens to the experts instead, set parallel.experts.")
    return notes


def notes_on_kernels(model: Footprint, execution: Execution, device: Device | None) -> list[str]:
    """Returns a note if fused experts will run on a GPU without a kernel of their own."""
    has_no_kernel = execution.precision != "bf16" or (device is not None and device.lacks_grouped_kernel)
    if not (model.expert_count and execution.device == "cuda" and has_no_kernel):
        return []
    return [
        "torch's grouped matmul is one kernel only in bf16 on an H100, H200 or B200. Here it loops over the experts, "
        "and waits for the GPU in each product, so expect a longer time than estimated."
    ]


def _smaller_methods(job: Job) -> Iterator[Job]:
    if job.model.batch_norm == "batch" or job.model.weights == "random":  # neither goes with an adapter
        return
    if not job.model.lora:
        job = job.derived(model={"lora": LoraSection(), "freeze": []})
        yield job
    if not job.model.quantize:
        yield job.derived(model={"quantize": "nf4"})


def _layouts(execution: Execution, per_node: int, model: Footprint) -> Iterator[Execution]:
    """Yields the given layout, and then layouts that use less memory and more communication."""
    workers = execution.workers
    yield execution
    execution = replace(execution, reshard=True)
    yield execution
    if workers > per_node and workers % per_node == 0:  # fewer shards may take less memory, by padding experts less
        yield replace(execution, shard="node")
    if workers > 1:
        execution = replace(execution, shard="all")
        yield execution
    for ranks in (per_node, workers):
        experts = math.gcd(model.expert_count, ranks, workers)
        if model.expert_count and experts > execution.experts:  # a worker then gathers only its own experts
            execution = replace(execution, experts=experts)
            yield execution
    for context in (execution.context << doublings for doublings in range(1, 6)):
        if model.can_split and workers % context == 0:
            yield replace(execution, context=context)


def _by_section(job: Job, execution: Execution) -> dict[str, dict[str, Any]]:
    return {"model": dict(job.model), **execution.by_section()}


def _overrides(old: dict[str, dict[str, Any]], new: dict[str, dict[str, Any]]) -> list[str]:
    return [
        f"{section}.{key}={'{}' if key == 'lora' else str(value).lower()}"
        for section, values in new.items()
        for key, value in values.items()
        if value != old[section][key]
    ]
