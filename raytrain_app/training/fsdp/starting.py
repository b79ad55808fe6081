"""Setting a rank up: its groups, its settings for the hardware, and its shard of the model."""

from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch

from raytrain_app.job.errors import counted
from raytrain_app.job.schema import Job, updated
from raytrain_app.model.attention import fused
from raytrain_app.model.loading import DTYPES, load_sharded
from raytrain_app.model.micro_batch import Collator
from raytrain_app.model.source import ModelSource
from raytrain_app.model.units import cost_of
from raytrain_app.parallel.context import Peers
from raytrain_app.parallel.layout import Layout
from raytrain_app.parallel.mesh import Mesh, everyones, from_first
from raytrain_app.parallel.stopwatch import Stopwatch
from raytrain_app.planning.choices import (
    Hardware,
    choose_precision,
    choose_threads,
    fit_layout,
    reusing_choices,
)
from raytrain_app.planning.devices import free_memory, has_fast_bf16
from raytrain_app.planning.memory import CPU_PROCESS_BYTES
from raytrain_app.reporting.events import Notice
from raytrain_app.training.fsdp.engine import FsdpEngine
from raytrain_app.training.sizing import size_up
from raytrain_app.training.work import Work
from raytrain_app.training.worker import Host, Worker


def start_worker(work: Work, host: Host) -> Worker:
    config, device = work.source.config(), host.device
    own = CPU_PROCESS_BYTES * (device.type == "cpu")
    mine = Hardware(host.node, host.cores, device.type, has_fast_bf16(device), free_memory(device), own)
    hardware = everyones(mine)
    nodes, asked = [each.node for each in hardware], work.job.parallel
    job = updated(work.job, parallel={**fit_layout(asked, nodes), "device": device.type})
    job = reusing_choices(job, work.earlier)
    torch.set_num_threads(threads := choose_threads(job, mine, hardware))
    job = updated(job, train={"precision": choose_precision(job, config, hardware)}, parallel={"threads": threads})
    layout = Layout.of(nodes, job.parallel.context, job.parallel.shard)
    mesh = Mesh.of(layout, device, asked.timeout)
    for key in ("context", "shard"):
        if mesh.rank == 0 and (wanted := getattr(asked, key)) != (fitted := getattr(job.parallel, key)):
            workers = counted(len(nodes), "worker")
            host.report(Notice(f"parallel.{key}: {wanted} does not fit {workers}; using {fitted}."))
    if mesh.rank == 0 and len(set(nodes)) > 1:
        host.report(Notice(layout.describe_shard_groups(nodes)))
    sizing = from_first(lambda: size_up(work, job, hardware, host.report))
    job = job.model_copy(update={"train": sizing.job.train})
    if mesh.rank == 0:
        host.report(Notice(f"Loading {work.source.files.location}"))
    _fetch_weights(work.source, mesh)
    scorer = load_sharded(job, work.source, work.packed, mesh)
    peers = Peers(layout.context, (mesh.context_rank,), mesh.context_group, mesh.stopwatch.waiting)
    use_fused = work.packed and _fused_kernel_works(job, config, mesh, host)
    collator = Collator(config, device, work.packed, peers, use_fused, job.train.share_prefixes is True)
    cost = sizing.model.cost if sizing.model else cost_of(scorer.model)
    engine = FsdpEngine(job, mesh, scorer, collator, cost, Stopwatch(torch.device("cpu")))
    return Worker(work, host, job, mesh, engine, nodes, sizing.model, engine.data_stopwatch)


def _fetch_weights(source: ModelSource, mesh: Mesh) -> None:
    """Ranks meet every few seconds meanwhile, so no collective times out waiting for a slow node's download."""
    with ThreadPoolExecutor(1) as pool:
        download, everyone_has = pool.submit(source.files.weight_paths), False
        while not everyone_has:
            has = bool(wait([download], timeout=5).done and download.result())
            everyone_has = bool(mesh.gather(has).all())


def _fused_kernel_works(job: Job, config: Any, mesh: Mesh, host: Host) -> bool:
    if mesh.device.type != "cuda" or job.train.precision == "fp32":
        return False
    config = config.get_text_config()
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    fault = fused.fault(mesh.device, DTYPES[job.train.precision], head_dim)
    faults = mesh.gather(fault is not None).sum()
    if faults and mesh.rank == 0:
        cause = fault or "it failed on another worker"
        host.report(Notice(f"Warning: using the slower, portable attention kernel, not the fused one ({cause})."))
    return not faults
