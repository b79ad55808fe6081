"""A job's plan, from its model's config and a sample of its data. No weights are read, and no worker starts."""

import math
from functools import partial

import torch

from raytrain_app.config.schema.job import Job, updated
from raytrain_app.errors import JobError
from raytrain_app.model.load.source import source_of
from raytrain_app.parallel.layout import Layout
from raytrain_app.planning import choices
from raytrain_app.planning.advice import changes_that_fit, nodes_of
from raytrain_app.planning.devices import Device, free_memory, has_fast_bf16, named_device
from raytrain_app.planning.estimates.duration import estimate_seconds
from raytrain_app.planning.estimates.memory import CPU_PROCESS_BYTES
from raytrain_app.planning.estimates.parameters import padded_share
from raytrain_app.planning.estimates.pod import estimate_pod
from raytrain_app.planning.estimates.traffic import estimate_traffic
from raytrain_app.planning.plan import Plan, shown_settings
from raytrain_app.planning.tuning import Tuner
from raytrain_app.prepare.frozen_model import frozen_model
from raytrain_app.prepare.model import can_pack_with, check_against_model, method_notes, sized, with_batch_norm
from raytrain_app.prepare.sampling import sampled_workload, with_sampled_settings
from raytrain_app.prepare.tpu_plan import make_tpu_plan

MOST_WORKERS = 1 << 16


def make_plan(job: Job, device_name: str | None) -> Plan:
    device = named_device(device_name) if device_name else None
    if ((device and device.kind) or job.parallel.device) == "xla":
        return make_tpu_plan(job, device)
    job, per_node, notes = _place_workers(job, device)
    workers, kind = job.parallel.workers, job.parallel.device
    assert isinstance(workers, int)
    nodes = nodes_of(workers, per_node)
    device = device or _local_device(kind, min(workers, per_node))

    job = with_sampled_settings(job)
    source, tokenizer = source_of(job, weights=False)
    frozen = frozen_model(job, source, tokenizer, weights=False)
    teacher = frozen if frozen and frozen.is_teacher else None
    config = source.config()
    choices.refuse_overflowing_precision(job.train.precision, config)
    has_bf16 = has_fast_bf16(torch.device("cpu")) if kind == "cpu" else not device or device.has_bf16
    hardware = choices.Hardware(device.name if device else "", 1, kind, has_bf16)
    job = updated(job, train={"precision": choices.choose_precision(job.train.precision, config, [hardware])})
    check_against_model(job, source)
    job = with_batch_norm(job, source)
    notes += method_notes(job, source)
    packed = can_pack_with(job.parallel, source, frozen, notes.append, first_layers_only=True)
    workload, guesses = sampled_workload(job, config, source.vocabulary(tokenizer))

    traced = partial(sized, source=source, packed=packed, teacher=teacher)
    model = traced(job)
    room = device.room(kind) if device else None
    tuner = Tuner(model, workload, nodes)
    estimate = tuner.with_speed_settings(tuner.best(job, math.inf if room is None else room), room or 0)
    job = estimate.job
    fits = None if room is None else estimate.memory.peak <= room
    layout = Layout.of_job(nodes, job.parallel)
    if (padding := padded_share(model, layout)) > 1.25:
        notes.append(f"Padding parameters to {layout.shards} shards makes them {padding:.1f} times as big; try fewer.")
    if layout.experts > 1:
        notes.append("This assumes evenly loaded experts. A worker with busier experts holds more activations.")
    elif model.expert_count and layout.shards > 1:
        notes.append("Every worker gathers every expert. To send tokens to the experts instead, set parallel.experts.")
    seconds, basis = estimate_seconds(job, model, workload, device, workers)
    return Plan(
        settings=shown_settings(job),
        parameters=model.parameters(),
        trained_parameters=model.parameters(trained_only=True),
        steps=workload.steps,
        micro_batches=estimate.packs.micro_batches,
        nodes=[list(range(first, min(workers, first + per_node))) for first in range(0, workers, per_node)],
        shard_groups=layout.shard_groups,
        context_groups=layout.context_groups,
        peak_memory_bytes=estimate.memory.peak,
        memory_bytes=estimate.memory.parts,
        host_memory_bytes=estimate.memory.host,
        sent_bytes=estimate_traffic(job, model, layout, nodes, estimate.packs),
        checkpoint_bytes=model.checkpoint_bytes(),
        device=device.name if device else None,
        device_room_bytes=room,
        fits=fits,
        changes=changes_that_fit(job, tuner, room, per_node, traced) if room is not None and not fits else [],
        notes=notes + guesses,
        pod=estimate_pod(job, source, frozen, model, estimate.memory, per_node, layout.shards),
        seconds=seconds,
        seconds_basis=basis,
        expert_groups=layout.expert_groups if layout.experts > 1 else [],
    )


def _place_workers(job: Job, device: Device | None) -> tuple[Job, int, list[str]]:
    """Returns the job with its workers and device resolved, the workers per node, and notes on those choices."""
    gpus = torch.cuda.device_count()
    notes = []
    kind = (device and device.kind) or job.parallel.device
    if kind == "auto":  # a device given by its size is a GPU, and a cluster's manifest would ask for GPUs
        kind = "cuda" if gpus or device or job.cluster.image else "cpu"
    parallel = job.parallel.model_copy(update={"device": kind})
    workers = choices.choose_placement(parallel, gpus, may_grow=True).workers
    if parallel.workers == "auto" and isinstance(job.cluster.workers_per_node, int):
        workers = math.lcm(workers, job.cluster.workers_per_node)
    if workers > MOST_WORKERS:
        raise JobError(f"parallel.workers: a plan is for {MOST_WORKERS:,} at most; use fewer.")
    if isinstance(parallel.workers, list):
        notes.append("This is the elastic run at its smallest, when each worker holds the most.")
    is_local = kind == "cpu" and not job.cluster.image and job.cluster.workers_per_node == "auto"
    most = parallel.workers[1] if isinstance(parallel.workers, list) else workers
    per_node = workers if is_local else choices.choose_workers_per_node(job.cluster, parallel, kind, workers, most)
    fitted = choices.fit_layout(parallel, nodes_of(workers, per_node))
    return updated(job, parallel={**fitted, "device": kind}), per_node, notes


def _local_device(kind: str, workers: int) -> Device | None:
    if kind == "cpu":
        return Device("this machine", (free_memory(torch.device("cpu")) + CPU_PROCESS_BYTES) // workers, kind)
    if not torch.cuda.device_count():
        return None
    gpu = torch.cuda.get_device_properties(0)
    return Device(gpu.name, gpu.total_memory, kind, gpu.major >= 8)
