"""Estimates a TPU chip's memory under the XLA back end, and finds changes that would make a job fit."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from raytrain_app.config.resolved import Execution
from raytrain_app.config.tpus import CHIPS, Slice, shard_size
from raytrain_app.model.transforms.units import recomputed
from raytrain_app.parallel.layout import Layout
from raytrain_app.planning.estimates.footprint import DECODER_TOKENS, TOKENS, Footprint
from raytrain_app.planning.estimates.memory import Memory
from raytrain_app.planning.estimates.parameters import Unit, gathered_units
from raytrain_app.planning.workload import Workload

QUERY_BLOCK = 256  # of the blockwise attention kernel
_LESS_MEMORY: dict[str, Any] = {"parallel.shard": "all", "train.recompute": "all", "train.micro_tokens": 512}


def estimate_chip_memory(execution: Execution, model: Footprint, workload: Workload, tpus: Slice) -> Memory:
    """Estimates what is live as the backward pass begins, for full rows. The compiler's fusions only lower it."""
    shards = shard_size(execution.shard, tpus.chips, tpus.hosts)
    itemsize = model.itemsize
    root, *units = gathered_units(model, Layout.of(["chip"], 1, "all"), offload=True)
    trained, frozen = Unit.sum([root, *units])
    largest = max(units, key=lambda unit: unit.gathered_bytes(itemsize), default=Unit(0, 0))
    gathered = 0
    if shards > 1:
        gathered = root.gathered_bytes(itemsize) + 2 * largest.gathered_bytes(itemsize)

    examples = [example for step in (*workload.first_steps, workload.heaviest) for example in step]
    longest = max(example.tokens for example in examples)
    share_of_step = max(map(len, workload.first_steps)) / tpus.chips
    tokens = max(longest, min(execution.micro_tokens, math.ceil(share_of_step) * 2 * longest))
    per_token = np.isin(np.arange(model.saved.shape[1]), (TOKENS, DECODER_TOKENS))
    by_block = tokens * (model.saved @ per_token + model.mixed)
    scores = 5 * 4 * model.heads * QUERY_BLOCK * tokens  # about five fp32 copies of one block's
    if not model.packed or model.mixed.any() or examples[0].decoder_tokens:  # eager attention saves its scores
        by_block += (4 + itemsize) * model.heads * tokens * longest
    is_recomputed = np.zeros(len(by_block), bool)
    is_recomputed[recomputed(execution.recompute)] = True
    in_blocks = np.where(is_recomputed, tokens * model.inputs @ per_token, by_block).sum()
    saved = in_blocks + tokens * model.outside @ per_token
    working_copy = itemsize if itemsize < 4 else 0  # in fp32, the model computes with the master weights

    parts = {
        "parameters": ((4 + working_copy) * trained + frozen) / shards,
        "gradients": 4 * trained / shards,
        "optimizer": model.optimizer_bytes / shards,
        "gathered_units": gathered + itemsize * (root.trained + largest.trained),
        "activations": saved + by_block[is_recomputed].max(initial=0) + scores,
        "logits": tokens * model.vocabulary * (itemsize + 2 * 4),
    }
    on_host = model.checkpoint_bytes() * min(1, tpus.chips_per_host / shards)  # a checkpoint's copy
    return Memory({name: int(size) for name, size in parts.items()}, int(sum(parts.values())), int(on_host))


def first_change_that_fits(
    chip: str | None, execution: Execution, model: Footprint, workload: Workload, tpus: Slice, room: int
) -> list[dict[str, Any]]:
    """Returns the first change that fits on the same slice, or else on the smallest larger one."""
    for overrides, changed, larger in _changes(chip, execution, tpus):
        peak = estimate_chip_memory(changed, model, workload, larger).peak
        if peak <= room:
            return [{"overrides": overrides, "peak_memory_bytes": peak, "changes_result": False}]
    return []


def _changes(chip: str | None, execution: Execution, tpus: Slice) -> Iterator[tuple[list[str], Execution, Slice]]:
    resizings: list[tuple[list[str], Slice]] = [([], tpus)]
    topologies = CHIPS[chip].topologies if chip else ()
    for topology in topologies:
        other = Slice.of(chip, topology, "auto")
        if other.chips > tpus.chips:
            resizings.append(([f"cluster.topology={topology}", "parallel.workers=auto"], other))
    for overrides, resized in resizings:
        changed = execution
        yield overrides, changed, resized
        for key, value in _LESS_MEMORY.items():
            name = key.partition(".")[2]
            if getattr(changed, name) != value:
                overrides = [*overrides, f"{key}={value}"]
                changed = replace(changed, **{name: value})
                yield overrides, changed, resized
