"""Suggests changes that would make a job fit in memory, the cheapest first."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from raytrain_app.config.schema.job import Job, updated
from raytrain_app.config.schema.model import LoraSection
from raytrain_app.errors import JobError
from raytrain_app.planning.estimates.footprint import Footprint
from raytrain_app.planning.tuning import Estimate, Tuner

_MAX_WORKERS = 1024


def nodes_of(workers: int, per_node: int) -> list[str]:
    return [f"node {rank // per_node}" for rank in range(workers)]


def changes_that_fit(
    job: Job, tuner: Tuner, room: float, per_node: int, retrace: Callable[[Job], Footprint]
) -> list[dict[str, Any]]:
    """Returns up to three changes, each with its `overrides` and `peak_memory_bytes`. `job` has no `auto` left.

    LoRA, or QLoRA if that is not enough, comes last and has `changes_result`, since it makes a different run.
    """

    def first_fit(start: Job, model: Footprint, workers: int) -> Estimate | None:
        resized = Tuner(model, tuner.workload, nodes_of(workers, per_node))
        estimates = (resized.best(layout, room) for layout in _layouts(start, workers, per_node, model))
        return next((estimate for estimate in estimates if estimate.memory.peak <= room), None)

    untuned = updated(job, train={"micro_tokens": "auto", "recompute": "auto"})
    workers = len(tuner.nodes)
    on_same_workers = first_fit(untuned, tuner.model, workers)
    found = [on_same_workers]
    if not on_same_workers and job.parallel.device == "cuda" and not job.parallel.offload:
        found.append(first_fit(updated(untuned, parallel={"offload": True}), tuner.model, workers))
    if job.parallel.device == "cuda" or workers > per_node:  # on one machine, more CPU workers share the same memory
        counts = (workers << doublings for doublings in range(1, 11))
        on_more_workers = (first_fit(untuned, tuner.model, count) for count in counts if count <= _MAX_WORKERS)
        found.append(next(filter(None, on_more_workers), None))
    if not on_same_workers:
        with_adapters = (first_fit(smaller, retrace(smaller), workers) for smaller in _smaller_methods(untuned))
        with suppress(JobError):  # LoRA's default targets don't suit every model
            found.append(next(filter(None, with_adapters), None))
    return [
        {
            "overrides": _overrides(job, fit.job),
            "peak_memory_bytes": fit.memory.peak,
            "changes_result": fit.job.model != job.model,
        }
        for fit in found
        if fit
    ]


def _smaller_methods(job: Job) -> Iterator[Job]:
    if job.model.batch_norm == "batch" or job.model.weights == "random":  # neither goes with an adapter
        return
    if not job.model.lora:
        job = updated(job, model={"lora": LoraSection(), "freeze": []})
        yield job
    if not job.model.quantize:
        yield updated(job, model={"quantize": "nf4"})


def _layouts(job: Job, workers: int, per_node: int, model: Footprint) -> Iterator[Job]:
    """Yields the job's own layout, and then layouts that use less memory and more communication."""
    job = updated(job, parallel={"workers": workers})
    yield job
    job = updated(job, parallel={"reshard": True})
    yield job
    if workers > per_node and workers % per_node == 0:  # fewer shards may take less memory, by padding experts less
        yield updated(job, parallel={"shard": "node"})
    if workers > 1:
        job = updated(job, parallel={"shard": "all"})
        yield job
    for ranks in (per_node, workers) if model.expert_count else ():  # a worker then gathers only its own experts
        if (experts := math.gcd(model.expert_count, ranks, workers)) > job.parallel.experts:
            job = updated(job, parallel={"experts": experts})
            yield job
    for context in (job.parallel.context << doublings for doublings in range(1, 6)):
        if model.packed and not model.reads_images and workers % context == 0:
            yield updated(job, parallel={"context": context})


def _overrides(old: Job, new: Job) -> list[str]:
    return [
        f"{section}.{key}={'{}' if key == 'lora' else str(value).lower()}"
        for section in ("model", "parallel", "train")
        for key, value in getattr(new, section)
        if value != getattr(getattr(old, section), key)
    ]
