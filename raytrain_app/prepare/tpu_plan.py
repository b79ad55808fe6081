"""The plan of a job on TPUs, where a worker is a host. It needs no `torch_xla`."""

import math
from statistics import fmean

from raytrain_app.backends import backend_for
from raytrain_app.config.schema.job import Job, updated
from raytrain_app.config.tpus import Slice
from raytrain_app.errors import JobError
from raytrain_app.model.load.source import source_of
from raytrain_app.parallel.layout import Layout
from raytrain_app.planning.advice import nodes_of
from raytrain_app.planning.choices import tokens_for_one_pass
from raytrain_app.planning.devices import Device, named_device
from raytrain_app.planning.estimates.duration import estimate_seconds
from raytrain_app.planning.estimates.pod import estimate_pod
from raytrain_app.planning.plan import Plan, shown_settings
from raytrain_app.planning.tpu import changes_that_fit, estimate_chip_memory, with_xla_settings
from raytrain_app.prepare.model import can_pack_with, check_against_model, method_notes, sized, with_batch_norm
from raytrain_app.prepare.sampling import sampled_workload, with_sampled_settings

_UNMEASURED = (
    "These figures have never been compared with a TPU's. XLA's compiler decides what is live, and what is sent."
)


def make_tpu_plan(job: Job, device: Device | None) -> Plan:
    if device and device.kind:
        job = updated(job, cluster={"tpu": device.name}, parallel={"device": "xla"})
    device = device or (named_device(job.cluster.tpu) if job.cluster.tpu else None)
    backend_for("xla").check(job)
    tpus = Slice.of(job.cluster.tpu, job.cluster.topology, job.parallel.workers)
    if problem := job.parallel.layout_problem(tpus.hosts):
        raise JobError(problem)
    job = with_sampled_settings(updated(job, parallel={"workers": tpus.hosts}))
    source, tokenizer = source_of(job, weights=False)
    check_against_model(job, source)
    job = with_batch_norm(job, source)
    notes = list(method_notes(job, source))
    packed = can_pack_with(job.parallel, source, None, notes.append, first_layers_only=True)
    workload, guesses = sampled_workload(job, source.config(), source.vocabulary(tokenizer))
    if job.model.batch_norm == "batch":
        one_pass = tokens_for_one_pass(job, tpus.chips, workload.first_steps[0][0].tokens)
        job = updated(job, train={"micro_tokens": one_pass})
    job = with_xla_settings(job, precision="bf16")
    model = sized(job, source, packed)
    if model.expert_count:
        raise JobError("parallel.device: xla does not train mixtures of experts; plan for a GPU.")

    memory, room = estimate_chip_memory(job, model, workload, tpus), device.room("xla") if device else None
    layout = Layout.of_job(nodes_of(tpus.hosts, 1), job.parallel)
    capacity = tpus.chips * int(job.train.micro_tokens)
    seconds, basis = estimate_seconds(job, model, workload, device, tpus.chips)
    return Plan(
        settings=shown_settings(job),
        parameters=model.parameters(),
        trained_parameters=model.parameters(trained_only=True),
        steps=workload.steps,
        micro_batches=fmean(math.ceil(sum(each.tokens for each in step) / capacity) for step in workload.first_steps),
        nodes=[[host] for host in range(tpus.hosts)],
        shard_groups=layout.shard_groups,
        context_groups=layout.context_groups,
        peak_memory_bytes=memory.peak,
        memory_bytes=memory.parts,
        host_memory_bytes=memory.host,
        sent_bytes={},
        checkpoint_bytes=model.checkpoint_bytes(),
        device=device.name if device else None,
        device_room_bytes=room,
        fits=None if room is None else memory.peak <= room,
        changes=changes_that_fit(job, model, workload, tpus, room) if room and memory.peak > room else [],
        notes=[*notes, *guesses, _UNMEASURED],
        pod=estimate_pod(job, source, None, model, memory, 1, layout.shards),
        seconds=seconds,
        seconds_basis=basis,
        chips_per_worker=tpus.chips_per_host,
    )
