"""The plan of a job on TPUs, where a worker is a host. It needs no `torch_xla`."""

import math
from statistics import fmean

from raytrain_app.backends.planning import JobToPlan
from raytrain_app.backends.xla.planning.memory import estimate_chip_memory, first_change_that_fits
from raytrain_app.backends.xla.refusals import check_job, check_planned_model
from raytrain_app.backends.xla.settings import execution_of
from raytrain_app.config.schema.job import Job
from raytrain_app.config.tpus import Slice
from raytrain_app.parallel.layout import Layout
from raytrain_app.planning.advice import nodes_of
from raytrain_app.planning.devices import Device, named_device
from raytrain_app.planning.estimates.duration import estimate_seconds
from raytrain_app.planning.estimates.pod import estimate_pod
from raytrain_app.planning.plan import Plan, rank_groups, shown_settings

_UNMEASURED = (
    "These figures have never been compared with a TPU's. XLA's compiler decides what is live, and what is sent."
)


class TpuPlanner:
    def __init__(self, job: Job, device: Device | None) -> None:
        if device and device.kind:
            job = job.derived(cluster={"tpu": device.name}, parallel={"device": "xla"})
        check_job(job)
        self._device = device or (named_device(job.cluster.tpu) if job.cluster.tpu else None)
        self._tpus = Slice.of(job.cluster.tpu, job.cluster.topology, job.parallel.workers)
        self.job = job.derived(parallel={"workers": self._tpus.hosts})
        self.notes: list[str] = []

    def plan(self, subject: JobToPlan) -> Plan:
        job = subject.job
        source = subject.source
        workload = subject.workload
        device = self._device
        tpus = self._tpus
        fixed_tokens = source.kind.fixed_tokens(source.config())
        execution = execution_of(job, tpus.hosts, tpus.chips, "bf16", fixed_tokens)
        model = subject.footprint(execution)
        check_planned_model(model)

        memory = estimate_chip_memory(execution, model, workload, tpus)
        room = device.room("xla") if device else None
        changes = []
        if room and memory.peak > room:
            changes = first_change_that_fits(job.cluster.tpu, execution, model, workload, tpus, room)
        layout = Layout.of_job(nodes_of(tpus.hosts, 1), execution)
        capacity = tpus.chips * execution.micro_tokens
        step_tokens = [sum(example.tokens for example in step) for step in workload.first_steps]
        seconds, basis = estimate_seconds(job, execution, model, workload, device, tpus.chips)
        return Plan(
            settings=shown_settings(execution),
            parameters=model.parameters(),
            trained_parameters=model.parameters(trained_only=True),
            steps=workload.steps,
            micro_batches=fmean(math.ceil(tokens / capacity) for tokens in step_tokens),
            nodes=[[host] for host in range(tpus.hosts)],
            **rank_groups(layout),
            peak_memory_bytes=memory.peak,
            memory_bytes=memory.parts,
            host_memory_bytes=memory.host,
            sent_bytes={},
            checkpoint_bytes=model.checkpoint_bytes(),
            device=device.name if device else None,
            device_room_bytes=room,
            fits=None if room is None else memory.peak <= room,
            changes=changes,
            notes=[_UNMEASURED],
            pod=estimate_pod(job, execution, source, None, model, memory, 1, layout.shards),
            seconds=seconds,
            seconds_basis=basis,
            chips_per_worker=tpus.chips_per_host,
        )
