"""Estimates a worker's memory by adding up what is live at each point of a step where it may peak."""

import math
from dataclasses import dataclass

import numpy as np

from raytrain_app.config.resolved import Execution
from raytrain_app.config.schema.job import Job
from raytrain_app.model.loss.chunked import rows_in_a_chunk
from raytrain_app.model.packed.attention.buckets import GPU_SCORES
from raytrain_app.model.packed.attention.portable import KEYS_WORTH_RECOMPUTING, QUERY_BLOCK
from raytrain_app.model.transforms.units import recomputed
from raytrain_app.parallel.layout import Layout
from raytrain_app.planning.estimates.footprint import DECODER_TOKENS, SCORES, TOKENS, Footprint
from raytrain_app.planning.estimates.parameters import (
    Unit,
    gathered_in_training,
    gathered_units,
    local_share,
    pinned_padding,
    temporary_weight_bytes,
)
from raytrain_app.planning.workload import Packs, Workload

CPU_PROCESS_BYTES = 540 << 20  # Python, torch, transformers and Ray, before the model is loaded
# glibc's heap never shrinks, and a freed block is often the wrong size to reuse. Whatever the model, it was measured to
# waste these fractions of the parts that are not live at the peak, and of all that a step allocates and frees.
_NOT_REUSED, _FRAGMENTATION = 0.45, 0.2
_WITHOUT_SCORES = np.array([1, 1, 0, 1, 0, 0])  # a mask over `terms`: the CUDA kernels save no attention scores
_MIXER_GRADIENTS = 0.25  # a guess at what a mixer's backward pass holds, as a share of what its forward pass saved
_CPU_FLOPS = 1e11  # a laptop's FLOP/s, used only to guess whether a run lasts until a timed checkpoint


@dataclass(frozen=True)
class Memory:
    """A worker's memory in bytes. The parts peak at different times, so `peak` is less than their sum."""

    parts: dict[str, int]
    peak: int
    host: int  # what a GPU worker keeps in CPU memory
    optional_copy: int = 0  # what a CPU worker would need besides, to save checkpoints in the background

    def with_checkpoint_copy(self) -> "Memory":
        return Memory(self.parts | {"checkpoint_copy": self.optional_copy}, self.peak + self.optional_copy, self.host)


def estimate_memory(
    job: Job, execution: Execution, model: Footprint, layout: Layout, workload: Workload, packs: Packs
) -> Memory:
    """Estimates a worker's memory. In these formulas, 4 is the bytes of an fp32 element."""
    shards = layout.shards
    itemsize = model.itemsize
    on_cpu = execution.device == "cpu"

    # The sharded state.
    trained, frozen = local_share(model, layout, execution.shards_frozen)
    optimizer = model.optimizer_bytes * trained // max(1, model.parameters(trained_only=True))
    state = {"parameters": 4 * trained + frozen, "gradients": 4 * trained, "optimizer": optimizer}
    checkpoint_copy = 4 * trained + optimizer
    host = 0 if on_cpu else checkpoint_copy
    if execution.offload and not on_cpu:
        host += sum(state.values()) + pinned_padding(model, layout)
        state = dict.fromkeys(state, 0)

    # Unsharded parameters and gradients.
    root, *units = gathered_in_training(model, layout, execution)
    largest = max(units, key=lambda unit: unit.gathered_bytes(itemsize), default=Unit(0, 0))
    root_bytes = root.gathered_bytes(itemsize)
    unit_bytes = largest.gathered_bytes(itemsize)
    reshards = execution.reshard is True
    gathered = root_bytes + (unit_bytes if reshards else sum(unit.gathered_bytes(itemsize) for unit in units))
    prefetched = unit_bytes if shards > 1 else 0  # the next unit, in its flat all-gather buffer
    most_trained = max((unit.trained for unit in units), default=0)
    unit_grads = (itemsize + 4) * most_trained  # a unit's unsharded gradients, and their fp32 copy for the reduction
    head_grad = itemsize * model.vocabulary * model.hidden if model.head_is_trained else 0  # before any reduction
    # The embeddings' gradient is dense. If they are tied, it is added to the head's gradient, into a third tensor.
    tied_grads = 2 * head_grad if model.head_is_tied else 0
    root_reduction = max(
        root_bytes + itemsize * root.trained + tied_grads + 4 * most_trained,
        root.trained * (4 + max(itemsize, 4 / shards)),
    )
    root_grads = 4 * root.trained // shards
    if execution.trains_in_place:  # nothing is reduced, and the head's gradient takes the embeddings' in place
        root_grads = 4 * gathered_units(model, layout, offload=False)[0].trained
        root_reduction = root_grads + (head_grad if model.head_is_tied else 0)

    # What a micro-batch holds from earlier ones, and what it holds by the end of its backward pass.
    held_at_start = state["gradients"] if packs.accumulates else 0
    held_at_end = max(held_at_start, state["gradients"] - root_grads)
    if packs.accumulates and layout.gathers_once(execution.reshard) and not execution.trains_in_place:
        if execution.reshard == "step":  # gradients stay unsharded too, until the step's last backward pass
            held_at_start = held_at_end = 4 * sum(unit.trained for unit in (root, *units))
        held_at_end += gathered - root_bytes

    saved, temporary = _activations(execution, model, layout, packs)
    temporary += temporary_weight_bytes(model, layout)
    logits = _logits(execution, model, layout, packs)
    gathered_at_head = root_bytes if reshards else gathered
    peaks = {
        "gathering the root": held_at_start + root_bytes * (2 if shards > 1 else 1) + prefetched,
        "the head": held_at_start + gathered_at_head + prefetched + saved + logits + head_grad,
        "the last block, backward": held_at_start + gathered + prefetched + saved + temporary + head_grad + unit_grads,
        "the first block, backward": held_at_end + root_bytes + unit_bytes + temporary + head_grad + unit_grads,
        "reducing the root": held_at_end + root_reduction,
    }
    # AdamW creates its state at the end of the first step, so a one-step run never holds it beside activations.
    is_one_step = workload.steps == 1
    transient = max(*peaks.values(), state["gradients"] + (state["optimizer"] if is_one_step else 0))
    peak = state["parameters"] + (0 if is_one_step else state["optimizer"]) + transient
    parts: dict[str, float] = {
        **state,
        "gathered_units": max(gathered + prefetched + head_grad + unit_grads, root_reduction),
        "activations": saved + temporary,
        "logits": logits,
    }
    if job.online and job.online.keeps_starting_weights:
        on_host = 4 * trained if execution.offload and not on_cpu else 0
        parts["reference"] = 4 * trained - on_host
        peak += parts["reference"]
        host += on_host
    if model.reward_model_bytes:
        parts["reward_model"] = model.reward_model_bytes
        peak += model.reward_model_bytes
    if model.teacher:
        parts["teacher"], teacher_on_host = _teacher(execution, model.teacher, layout, packs)
        peak += parts["teacher"]
        host += teacher_on_host
    if on_cpu:
        not_live = 0 if is_one_step else max(0, sum(parts.values()) - peak)
        wasted = _NOT_REUSED * not_live + _FRAGMENTATION * transient
        parts |= {"checkpoint_copy": 0, "process": CPU_PROCESS_BYTES + wasted}
        peak += parts["process"]
    sizes = {name: int(size) for name, size in parts.items()}
    return Memory(sizes, int(peak), int(host), optional_copy=checkpoint_copy if on_cpu else 0)


def _teacher(execution: Execution, teacher: Footprint, layout: Layout, packs: Packs) -> tuple[float, int]:
    """Returns the bytes that a teacher adds on the device and on the host. Its root stays gathered for its head."""
    root, *units = (unit.frozen_bytes for unit in gathered_units(teacher, layout, execution.offload))
    shard = local_share(teacher, layout).frozen_bytes
    gathered = root + 2 * max(units, default=0)
    running = gathered + _logits(execution, teacher, layout, packs)
    if execution.offload and execution.device != "cpu":
        return running, shard + pinned_padding(teacher, layout)
    return shard + running, 0


def _activations(execution: Execution, model: Footprint, layout: Layout, packs: Packs) -> tuple[float, float]:
    """Returns the bytes that the forward pass saves, and the temporary bytes of one block's backward pass."""
    context = layout.context
    packed_on_cuda = execution.device == "cuda" and model.packed
    is_recomputed = np.zeros(len(model.saved), bool)
    is_recomputed[recomputed(execution.recompute)] = True
    tokens = packs.terms[:, TOKENS]  # [packs]
    kv = packs.terms @ model.kv.T  # [packs, blocks]; every rank of a context group holds the whole pack's
    saved_terms = packs.saved_terms * _WITHOUT_SCORES if packed_on_cuda else packs.saved_terms
    by_block = (saved_terms @ model.saved.T + kv * (context - 1)) / context  # [packs, blocks]
    # With shared prefixes, each chunk of an example gets its own copy of the keys and values that it attends to.
    copied_tokens = np.where(packs.shared_tokens > 0, packs.shared_tokens + tokens, 0) * (2 if context > 1 else 1)
    by_block += np.outer(copied_tokens, model.kv[:, TOKENS])
    # Token mixers see whole examples, shared prefixes included, so the longest example is not split.
    mixed = np.outer(np.maximum((tokens + packs.shared_tokens) / context, packs.longest), model.mixed)
    by_block += mixed
    inputs = packs.terms @ model.inputs.T / context
    saved = np.where(is_recomputed, inputs, by_block).sum(1) + saved_terms @ model.outside / context
    if context > 1 and execution.device == "cpu":  # the attention masks of the rank's slices, shared by all blocks
        saved += model.itemsize * packs.terms[:, SCORES] / (2 * context)
    # A block's backward pass holds what it recomputes, and gradients of about twice the size of its largest tensor.
    temporary = np.where(is_recomputed, by_block, 0) + 2 * saved_terms @ model.largest.T / context
    temporary += _MIXER_GRADIENTS * mixed
    if context > 1:
        temporary += 3 * kv
    if packed_on_cuda:
        # Flash attention writes the gradients of the keys and values for each query head, beside their sums over heads.
        attended_tokens = np.maximum(copied_tokens, tokens)
        temporary += np.outer(attended_tokens, model.kv[:, TOKENS]) * (model.heads / model.kv_heads + 1)
    return saved.max(), temporary.max(initial=0) + _attention_scores(execution, model, packs)


def _attention_scores(execution: Execution, model: Footprint, packs: Packs) -> float:
    """Returns the bytes that a kernel holds at once if it materialises attention scores: about five fp32 copies."""
    saves_scores = model.saved[:, SCORES].any()
    query_block = model.heads * min(QUERY_BLOCK, packs.max_length) * packs.max_length
    if model.packed and execution.device == "cuda" and (saves_scores or model.itemsize == 4):
        bucket = min(GPU_SCORES, 2 * model.heads * packs.terms[:, TOKENS].max() * packs.max_length)
        return 5 * 4 * max(query_block, bucket)
    if model.packed and saves_scores and packs.max_length > KEYS_WORTH_RECOMPUTING:
        return 5 * 4 * query_block
    return 0


def _logits(execution: Execution, model: Footprint, layout: Layout, packs: Packs) -> float:
    """Returns the bytes that the head and the loss hold at once."""
    if not model.packed:  # the model's own logits for every token, and the loss's fp32 copies for the targets
        return model.vocabulary * (2 * model.itemsize * packs.max_length + 3 * 4 * packs.max_targets)
    # Targets come late in an example, so a rank of a context group may get up to twice the mean number,
    # but no more than its share of the tokens.
    tokens = (packs.terms[:, TOKENS] + packs.terms[:, DECODER_TOKENS] + packs.shared_tokens).max()
    targets = min(packs.max_targets, min(2 * packs.max_targets, tokens) / layout.context)
    chunk_rows = min(targets, rows_in_a_chunk(execution.device, model.vocabulary, model.head_is_trained))
    is_half = model.itemsize < 4
    chunk = chunk_rows * model.vocabulary * (2 * 4 + (model.itemsize if is_half else 0))
    sums_in_fp32 = model.head_is_trained and is_half and targets > chunk_rows  # the head's gradient, over the chunks
    fp32_head_grad = 4 * model.vocabulary * model.hidden if sums_in_fp32 else 0
    return chunk + 2 * targets * model.hidden * model.itemsize + fp32_head_grad


def saves_during_training(job: Job, model: Footprint, workload: Workload) -> bool:
    """Tells whether a checkpoint is saved before the last step. Only such a background save copies the state."""
    steps = workload.steps or math.inf
    updates = steps * job.objective_settings.updates_per_step
    seconds = updates * model.step_flops(workload.first_steps[0]) / _CPU_FLOPS
    intervals = {"epoch": steps / job.train.epochs if job.train.steps is None else 0, None: math.inf}
    given = (job.checkpoint.every, job.eval.every)
    if any(isinstance(each, float) for each in given):  # a fraction of the run
        return True
    every = min(each if isinstance(each, int | float) else intervals[each] for each in given)
    return every < steps or seconds > 60 * (job.checkpoint.minutes or math.inf)
