"""The plan of a job on CPUs or GPUs."""

import math
from functools import partial

import torch

from raytrain_app.backends.planning import JobToPlan
from raytrain_app.config.resolved import Execution, open_keys
from raytrain_app.config.schema.job import Job
from raytrain_app.errors import JobError
from raytrain_app.generation.limits import eval_limit, sampling_limit
from raytrain_app.parallel.layout import Layout
from raytrain_app.planning.advice import (
    WAITS_FOR_SAVES,
    changes_that_fit,
    nodes_of,
    notes_on_kernels,
    notes_on_sharding,
)
from raytrain_app.planning.choices import (
    Hardware,
    choose_placement,
    choose_precision,
    choose_workers_per_node,
    fit_layout,
)
from raytrain_app.planning.devices import Device, free_memory, has_fast_bf16
from raytrain_app.planning.estimates.duration import estimate_seconds
from raytrain_app.planning.estimates.generation import InferenceEstimate
from raytrain_app.planning.estimates.memory import CPU_PROCESS_BYTES
from raytrain_app.planning.estimates.pod import estimate_pod
from raytrain_app.planning.estimates.traffic import estimate_traffic
from raytrain_app.planning.plan import Plan, rank_groups, shown_settings
from raytrain_app.planning.tuning import Tuner
from raytrain_app.planning.workload import Workload

MOST_WORKERS = 1 << 16


class FsdpPlanner:
    def __init__(self, job: Job, device: Device | None) -> None:
        self.job, self._per_node, self.notes = _place_workers(job, device)
        assert isinstance(self.job.parallel.workers, int)
        self._workers = self.job.parallel.workers
        self._device = device or _local_device(self.job.parallel.device, min(self._workers, self._per_node))

    def plan(self, subject: JobToPlan) -> Plan:
        job = subject.job
        workload = subject.workload
        kind = job.parallel.device
        device = self._device
        workers = self._workers
        per_node = self._per_node
        has_bf16 = not device or device.has_bf16
        if kind == "cpu":
            has_bf16 = has_fast_bf16(torch.device("cpu"))
        hardware = Hardware(device.name if device else "", 1, kind, has_bf16)
        precision = choose_precision(job.train.precision, subject.source.config(), [hardware])
        untuned = Execution.of(job, workers=workers, device=kind, precision=precision)

        model = subject.footprint(untuned)
        nodes = nodes_of(workers, per_node)
        room = device.room(kind) if device else None
        tuner = Tuner(job, model, workload, nodes)
        fitting = tuner.best(untuned, open_keys(job), math.inf if room is None else room)
        estimate = tuner.with_speed_settings(fitting, open_keys(job), room or 0)
        execution = estimate.execution
        changes = []
        if room is not None and estimate.memory.peak > room:
            changes = changes_that_fit(execution, tuner, room, per_node, partial(subject.footprint, execution))

        layout = Layout.of_job(nodes, execution)
        inference = InferenceEstimate(job, execution, model, workload, room, _reply_limit(job, workload))
        generation = inference.during_training(layout, estimate.memory) if _evaluates_replies(job) else None
        online = inference.online_step(layout, estimate.memory)
        generating = filter(None, (generation, online.sampling if online else None))
        peak = max([estimate.memory.peak, *(needs.peak_memory_bytes for needs in generating)])
        notes = [*notes_on_sharding(model, layout), *notes_on_kernels(model, execution, device)]
        if tuner.waits_for_saves(estimate) and room is not None and peak <= room:
            notes.append(WAITS_FOR_SAVES)
        seconds, basis = estimate_seconds(job, execution, model, workload, device, workers, online)
        return Plan(
            settings=shown_settings(execution),
            parameters=model.parameters(),
            trained_parameters=model.parameters(trained_only=True),
            steps=workload.steps,
            micro_batches=estimate.packs.micro_batches,
            nodes=[list(range(first, min(workers, first + per_node))) for first in range(0, workers, per_node)],
            **rank_groups(layout),
            peak_memory_bytes=peak,
            memory_bytes=estimate.memory.parts,
            host_memory_bytes=estimate.memory.host,
            sent_bytes=estimate_traffic(execution, model, layout, nodes, estimate.packs, online),
            checkpoint_bytes=model.checkpoint_bytes(),
            device=device.name if device else None,
            device_room_bytes=room,
            fits=None if room is None else peak <= room,
            changes=changes,
            notes=notes,
            pod=estimate_pod(
                job, execution, subject.source, subject.frozen, model, estimate.memory, per_node, layout.shards
            ),
            seconds=seconds,
            seconds_basis=basis,
            generation=generation,
            prediction=inference.of_export(),
            online=online,
        )


def _evaluates_replies(job: Job) -> bool:
    return bool(job.eval.metrics or (job.online and (job.data.eval or job.data.eval_fraction)))


def _reply_limit(job: Job, workload: Workload) -> int:
    """Returns the higher of the limits in an evaluation and in `predict`. A chat's replies count as one."""
    targets = [example.targets for example in workload.examples]
    if job.online:  # whose made-up replies reach their limit
        return max(*targets, 0 if job.eval.max_new_tokens == "auto" else job.eval.max_new_tokens)
    longest = None if workload.is_made_up else max(targets)
    return max(eval_limit(job, longest), sampling_limit(job, longest))


def _place_workers(job: Job, device: Device | None) -> tuple[Job, int, list[str]]:
    """Returns the job with its workers and device resolved, the workers per node, and notes on those."""
    gpus = torch.cuda.device_count()
    notes = []
    kind = (device and device.kind) or job.parallel.device
    if kind == "auto":  # a device given by its size is a GPU, and a cluster's manifest would ask for GPUs
        kind = "cuda" if gpus or device or job.cluster.image else "cpu"
    parallel = job.derived(parallel={"device": kind}).parallel
    workers = choose_placement(parallel, gpus, may_grow=True).workers
    if parallel.workers == "auto" and isinstance(job.cluster.workers_per_node, int):
        workers = math.lcm(workers, job.cluster.workers_per_node)
    if workers > MOST_WORKERS:
        raise JobError(f"parallel.workers: a plan is for {MOST_WORKERS:,} at most; use fewer.")
    if isinstance(parallel.workers, list):
        notes.append("This is the elastic run at its smallest, when each worker holds the most.")
    is_local = kind == "cpu" and not job.cluster.image and job.cluster.workers_per_node == "auto"
    most = parallel.workers[1] if isinstance(parallel.workers, list) else workers
    per_node = workers if is_local else choose_workers_per_node(job.cluster, parallel, kind, workers, most)
    fitted = fit_layout(parallel, nodes_of(workers, per_node))
    return job.derived(parallel={**fitted, "device": kind}), per_node, notes


def _local_device(kind: str, workers: int) -> Device | None:
    if kind == "cpu":
        memory = free_memory(torch.device("cpu")) + CPU_PROCESS_BYTES
        return Device("this machine", memory // workers, kind)
    if not torch.cuda.device_count():
        return None
    gpu = torch.cuda.get_device_properties(0)
    return Device(gpu.name, gpu.total_memory, kind, gpu.major >= 8)
