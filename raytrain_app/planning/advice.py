"""Changes that would make a job fit, the cheapest first."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from raytrain_app.job.schema import Job, LoraSection, updated
from raytrain_app.planning.footprint import Footprint
from raytrain_app.planning.tuning import Estimate, Tuner

_MOST_WORKERS, _MOST_CHANGES = 1024, 3


def nodes_of(workers: int, per_node: int) -> list[str]:
    return [f"node {rank // per_node}" for rank in range(workers)]


def changes_that_fit(
    job: Job, tuner: Tuner, room: float, per_node: int, retrace: Callable[[Job], Footprint] | None = None
) -> list[dict[str, Any]]:
    """Each has its `overrides` and their `peak_memory_bytes`. `job` is as it was estimated, with nothing `auto`.

    Those that need `retrace` are LoRA, which is another run, and is offered last.
    """
    free = updated(job, train={"micro_tokens": "auto", "recompute": "auto"})

    def fitting(start: Job, tuner: Tuner, workers: int) -> Estimate | None:
        tuner = Tuner(tuner.model, tuner.workload, nodes_of(workers, per_node))
        estimates = (tuner.best(each, room) for each in _layouts(start, workers, per_node, tuner.model.packed))
        return next((each for each in estimates if each.memory.peak <= room), None)

    workers, found = len(tuner.nodes), []
    if estimate := fitting(free, tuner, workers):
        found.append(estimate)
    elif job.parallel.device == "cuda" and not job.parallel.offload:
        found += filter(None, [fitting(updated(free, parallel={"offload": True}), tuner, workers)])
    more = (fitting(free, tuner, workers << times) for times in range(1, 11) if workers << times <= _MOST_WORKERS)
    if job.parallel.device == "cuda" or workers > per_node:  # on one machine, more CPU workers share the same memory
        found += filter(None, [next(filter(None, more), None)])
    if retrace and not job.model.lora and not estimate:
        adapted = updated(free, model={"lora": LoraSection()})
        found += filter(None, [fitting(adapted, replace(tuner, model=retrace(adapted)), workers)])
    return [
        {"overrides": _overrides(job, each.job), "peak_memory_bytes": each.memory.peak}
        for each in found[:_MOST_CHANGES]
    ]


def _layouts(job: Job, workers: int, per_node: int, may_split: bool) -> Iterator[Job]:
    """Its own, and then ones that hold less and less, and exchange more and more."""
    yield (job := updated(job, parallel={"workers": workers}))
    yield (job := updated(job, parallel={"reshard": True}))
    if workers > per_node and workers % per_node == 0:  # less may be more, where few experts are padded to many shards
        yield updated(job, parallel={"shard": "node"})
    if workers > 1:
        yield (job := updated(job, parallel={"shard": "all"}))
    for context in (job.parallel.context << times for times in range(1, 6)):
        if may_split and workers % context == 0:
            yield updated(job, parallel={"context": context})


def _overrides(old: Job, new: Job) -> list[str]:
    return [
        f"{section}.{key}={'{}' if key == 'lora' else str(value).lower()}"
        for section in ("model", "parallel", "train")
        for key, value in getattr(new, section)
        if value != getattr(getattr(old, section), key)
    ]
