"""One rank, set up to compute: its groups, its shard of the model, and its part of any batch."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from raytrain_app.data.examples import Example
from raytrain_app.data.packing import Cost, Pack, deal
from raytrain_app.job.errors import counted
from raytrain_app.job.location import Location
from raytrain_app.job.schema import Job, updated
from raytrain_app.model.attention import fused
from raytrain_app.model.loading import DTYPES, load_sharded
from raytrain_app.model.micro_batch import Collator, MicroBatch
from raytrain_app.model.scorer import Scorer
from raytrain_app.model.source import ModelSource
from raytrain_app.model.units import cost_of
from raytrain_app.parallel.context import Peers
from raytrain_app.parallel.layout import Layout
from raytrain_app.parallel.mesh import Mesh, everyones, from_first
from raytrain_app.parallel.sharding import defer
from raytrain_app.parallel.stopwatch import Stopwatch
from raytrain_app.planning.choices import (
    Hardware,
    choose_precision,
    choose_threads,
    fit_layout,
    reusing_choices,
)
from raytrain_app.planning.devices import free_memory, has_fast_bf16
from raytrain_app.planning.footprint import Footprint
from raytrain_app.planning.memory import CPU_PROCESS_BYTES
from raytrain_app.reporting.events import Event, Notice
from raytrain_app.training.sizing import size_up
from raytrain_app.training.work import Work


class Host(Protocol):
    """All that a worker needs of whatever started it, besides a default process group."""

    device: torch.device
    node: str
    cores: int  # of the node

    def report(self, event: Event) -> None:
        """Called on rank 0 only."""

    def stop_requested(self) -> str | None:
        """Why the run should save and stop, if it should. Every rank asks equally often, and one reason is enough."""

    def register(self, checkpoint: Location, metrics: dict[str, Any]) -> None:
        """Called on every rank, once a checkpoint counts."""


@dataclass(frozen=True)
class Worker:
    work: Work
    host: Host
    job: Job  # with nothing left to resolve
    mesh: Mesh
    scorer: Scorer
    collator: Collator
    cost: Cost
    nodes: list[str]  # of each rank
    footprint: Footprint | None
    data_stopwatch: Stopwatch = field(default_factory=lambda: Stopwatch(torch.device("cpu")))

    @classmethod
    def start(cls, work: Work, host: Host) -> "Worker":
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
        return cls(work, host, job, mesh, scorer, collator, cost, nodes, sizing.model)

    @property
    def is_first(self) -> bool:
        return self.mesh.rank == 0

    def report(self, event: Event) -> None:
        if self.is_first:
            self.host.report(event)

    def packs(self, examples: Sequence[Example]) -> list[Pack]:
        """This rank's. Every rank works out the whole deal, and gets as many as the others."""
        capacity = int(self.job.train.micro_tokens) * self.mesh.layout.context if self.work.packed else 1
        with self.data_stopwatch.waiting():
            dealt = deal(examples, self.mesh.layout.data, capacity, self.cost, self.collator.share)
        return [packs[self.mesh.data_rank] for packs in dealt]

    def micro_batch(self, pack: Pack) -> MicroBatch:
        with self.data_stopwatch.waiting():
            return self.collator(pack)

    def expect(self, more_micro_batches: bool) -> None:
        """Replicas add their gradients up once, unless the sums so far may not wait on the device."""
        parallel = self.job.parallel
        defer(
            self.scorer,
            across_replicas=more_micro_batches and not parallel.offload,
            across_shards=more_micro_batches and parallel.reshard == "step",
        )

    def describe(self) -> str:
        train, parallel, layout = self.job.train, self.job.parallel, self.mesh.layout
        return (
            f"{counted(self.mesh.workers, f'{parallel.device} worker')} "
            f"(data {layout.data} x context {layout.context}; replicas {layout.replicas} x shards {layout.shards}), "
            f"{train.precision}, micro_tokens {train.micro_tokens}, recompute {train.recompute}, "
            f"threads {parallel.threads}{', sharing prefixes' * self.collator.share}"
        )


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
