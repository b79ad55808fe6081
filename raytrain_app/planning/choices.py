"""Resolves the settings that may be `auto`."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytrain_app.config.resolved import Execution
from raytrain_app.config.schema.fields import Auto
from raytrain_app.config.schema.job import ClusterSection, Job
from raytrain_app.config.schema.parallel import ParallelSection
from raytrain_app.config.schema.train import TrainSection
from raytrain_app.errors import JobError, counted, either

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_T5_FAMILY = ("t5", "mt5", "umt5", "longt5", "switch_transformers")
_GPUS_PER_NODE = 8
_MOST_STEPS = 2**63 - 1

ONE_PASS = "model.batch_norm: batch needs each worker's share of a step in one pass"


@dataclass(frozen=True)
class Placement:
    workers: int
    device: str  # never auto
    most: int | None = None  # the maximum workers of an elastic run, for which `workers` is the minimum
    may_grow: bool = field(default=False, compare=False)  # on an external cluster, which other nodes may join


@dataclass(frozen=True)
class Hardware:
    """The hardware that one worker runs on."""

    node: str
    cores: int  # of its node, shared with the other workers there
    device: str
    has_fast_bf16: bool
    free_memory: int = 0  # of its GPU, or of its node
    own_memory: int = 0  # the part of the memory estimate that the worker already holds


def choose_learning_rate(job: Job, config: "PretrainedConfig", method_default: float) -> float:
    train = job.train
    default = 3e-4 if config.model_type in _T5_FAMILY else method_default
    of_objective = job.objective_settings.default_learning_rate
    if of_objective:
        default = round(of_objective * 10, 12) if job.model.lora else of_objective
    rate = default if train.learning_rate == "auto" else train.learning_rate
    if train.min_learning_rate > rate:
        raise JobError(
            f"train.min_learning_rate: {train.min_learning_rate:g} is above the learning rate of {rate:g}; "
            f"give a rate, not a ratio, such as {rate / 10:g}."
        )
    return rate


def choose_balancing_loss(train: TrainSection, config: "PretrainedConfig") -> float:
    if train.balancing_loss != "auto":
        return train.balancing_loss
    coefficient = getattr(config.get_text_config(), "router_aux_loss_coef", None)
    if not coefficient:
        raise JobError("train.balancing_loss: this model's config has no router_aux_loss_coef; give a number, or 0.")
    return float(coefficient)


def choose_steps(train: TrainSection, per_epoch: int) -> int:
    steps = train.steps or round(train.epochs * per_epoch, 6)
    if steps > _MOST_STEPS:
        key = "steps" if train.steps else "epochs"
        raise JobError(f"train.{key}: a run can have at most {_MOST_STEPS:.1e} steps; use a smaller number.")
    return max(1, math.ceil(steps))


def tokens_for_one_pass(batch_size: int, asked: Auto | int, devices: int, example_tokens: int) -> int:
    """Returns a `micro_tokens` that holds a device's whole share of a step, and refuses one that is set lower."""
    examples = math.ceil(batch_size / devices)
    if asked == "auto":
        return examples * example_tokens
    if asked < examples * example_tokens:
        raise JobError(
            f"{ONE_PASS}, but train.micro_tokens of {asked} is too few for {counted(examples, 'example')} of "
            f"{example_tokens} tokens; set it to auto, add workers, lower train.batch_size, or use frozen."
        )
    return asked


def choose_placement(parallel: ParallelSection, gpus: int, may_grow: bool) -> Placement:
    """Chooses the device and the number of workers. `may_grow` means an external cluster, which may autoscale."""
    device = parallel.device
    if device == "auto":
        device = "cuda" if gpus else "cpu"
    least = math.lcm(*parallel.group_sizes().values())
    # On the CPU, one worker with all the cores beats several with one each.
    automatic = gpus if device == "cuda" and gpus else least
    if isinstance(parallel.workers, list):
        workers, most = parallel.workers
        if may_grow:
            return Placement(workers, device, most, may_grow)
        workers = max(workers, min(most, gpus if device == "cuda" else usable_cores()))
    else:
        workers = automatic if parallel.workers == "auto" else parallel.workers
    if device == "cuda" and workers > gpus and not may_grow:
        raise JobError(
            f"parallel.workers: {workers} on cuda needs a GPU each, and this machine has {gpus}; "
            "use fewer workers, or parallel.device: cpu."
        )
    if not isinstance(parallel.workers, list):
        problem = parallel.layout_problem(workers)
        if problem:
            raise JobError(problem)
    return Placement(workers, device, may_grow=may_grow)


def choose_workers_per_node(
    cluster: ClusterSection, parallel: ParallelSection, device: str, least: int, most: int
) -> int:
    if cluster.workers_per_node != "auto":
        if most % cluster.workers_per_node:
            sizes = either(size for size in range(1, min(most, 64) + 1) if most % size == 0)
            raise JobError(
                f"cluster.workers_per_node: {cluster.workers_per_node} does not divide {counted(most, 'worker')}; "
                f"use {sizes}, or change parallel.workers."
            )
        return cluster.workers_per_node
    groups = parallel.group_sizes().values()

    def fits(size: int) -> bool:
        """Tells whether every group would lie inside one node, or be made of whole nodes."""
        return least % size == most % size == 0 and all(size % group == 0 or group % size == 0 for group in groups)

    return max(filter(fits, range(1, _GPUS_PER_NODE + 1))) if device == "cuda" else 1


def fit_layout(parallel: ParallelSection, nodes: Sequence[str]) -> dict[str, Any]:
    """Returns the layout keys. An elastic run lowers its group sizes until they divide the workers."""

    def largest(asked: int) -> int:
        return max(size for size in range(1, min(asked, len(nodes)) + 1) if len(nodes) % size == 0)

    context = parallel.context
    shard = parallel.shard
    experts = parallel.experts
    if isinstance(parallel.workers, list):
        node_sizes = set(Counter(nodes).values())
        if shard == "node" and len(node_sizes) > 1:
            shard = max(node_sizes)
        context = largest(context)
        shard = largest(shard) if isinstance(shard, int) else shard
        experts = math.gcd(experts, len(nodes))  # which still divides a layer's experts
    return {"workers": len(nodes), "context": context, "shard": shard, "experts": experts}


def earlier_choices(job: Job, execution: Execution, earlier: Job | None) -> dict[str, Any]:
    """Returns the earlier values of `auto` if the layout is the same, as dropout masks and rounding depend on them."""
    layout = ("workers", "device", "context", "shard", "experts")
    if earlier is None or any(getattr(execution, key) != getattr(earlier.parallel, key) for key in layout):
        return {}
    values = {
        "threads": (job.parallel.threads, earlier.parallel.threads),
        "micro_tokens": (job.train.micro_tokens, earlier.train.micro_tokens),
        "recompute": (job.train.recompute, earlier.train.recompute),
        "reshard": (job.parallel.reshard, earlier.parallel.reshard),
    }
    return {key: chosen for key, (asked, chosen) in values.items() if asked == "auto" and chosen != "auto"}


def refuse_overflowing_precision(precision: str, config: "PretrainedConfig") -> None:
    if precision == "fp16" and config.model_type in _T5_FAMILY:
        raise JobError("train.precision: T5's activations overflow fp16; use bf16 or fp32.")


def choose_precision(asked: str, config: "PretrainedConfig", workers: Sequence[Hardware]) -> str:
    on_cuda = workers[0].device == "cuda"
    slow = next((worker for worker in workers if not worker.has_fast_bf16), None)
    if asked == "bf16" and on_cuda and slow:
        raise JobError(f"train.precision: the GPUs of node {slow.node} have no bf16; use fp16 or fp32.")
    if asked != "auto":
        return asked
    if slow is None:
        return "bf16"
    return "fp16" if on_cuda and config.model_type not in _T5_FAMILY else "fp32"


def choose_threads(parallel: ParallelSection, local: Hardware, workers: Sequence[Hardware]) -> int:
    if parallel.threads != "auto":
        return parallel.threads
    return max(1, local.cores // sum(worker.node == local.node for worker in workers))


def usable_cores() -> int:
    """Returns the number of cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, int(quota) // int(period)))
    except (OSError, ValueError):  # no such file, or no quota
        return cores
