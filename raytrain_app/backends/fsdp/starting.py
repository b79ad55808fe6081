"""Setting a rank up: its groups, its settings for the hardware, and its shard of the model."""

import gc
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import torch

from raytrain_app.backends.fsdp.compile_trial import compile_fault
from raytrain_app.backends.fsdp.cuda import configure_cuda, expert_faults, kernel_faults, on_every_rank
from raytrain_app.backends.fsdp.engine import FsdpEngine
from raytrain_app.backends.fsdp.loading import load_sharded
from raytrain_app.backends.fsdp.sizing import choose_memory_settings
from raytrain_app.config.resolved import Execution
from raytrain_app.data.batching.packing import Cost
from raytrain_app.data.batching.sampler import sampler_for
from raytrain_app.errors import counted
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.load.base import DTYPES
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.packed.attention.spans import PORTABLE, Kernels
from raytrain_app.model.transforms.batch_norm import StepStatistics
from raytrain_app.model.transforms.compiling import Compiler
from raytrain_app.model.transforms.experts import has_experts
from raytrain_app.model.transforms.experts.products import trust_kernel
from raytrain_app.model.transforms.units import cost_of
from raytrain_app.parallel.context import ContextParallelGroup
from raytrain_app.parallel.layout import Layout
from raytrain_app.parallel.mesh import Mesh, all_gather_objects, on_rank_zero
from raytrain_app.planning.choices import Hardware, choose_precision, choose_threads, earlier_choices, fit_layout
from raytrain_app.planning.devices import free_memory, has_fast_bf16
from raytrain_app.planning.estimates.memory import CPU_PROCESS_BYTES
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Host, Worker


def start_worker(spec: RunSpec, host: Host) -> Worker:
    job = spec.job
    device = host.device
    if device.type == "cuda":
        configure_cuda()
    own_memory = CPU_PROCESS_BYTES if device.type == "cpu" else 0
    local = Hardware(host.node, host.cores, device.type, has_fast_bf16(device), free_memory(device), own_memory)
    hardware = all_gather_objects(local)
    nodes = [worker.node for worker in hardware]

    fitted = fit_layout(job.parallel, nodes)
    precision = choose_precision(job.train.precision, spec.source.config(), hardware)
    threads = choose_threads(job.parallel, local, hardware)
    untuned = Execution.of(job, device=device.type, precision=precision, threads=threads, **fitted)
    kept = earlier_choices(job, untuned, spec.earlier)
    untuned = replace(untuned, **kept)
    torch.set_num_threads(untuned.threads)

    mesh = Mesh.of(Layout.of_job(nodes, untuned), device, job.parallel.timeout)
    report: Report = host.report if mesh.rank == 0 else lambda _: None
    for key, size in fitted.items():
        wanted = getattr(job.parallel, key)
        if key != "workers" and wanted != size:
            report(Notice(f"parallel.{key}: {wanted} does not fit {counted(len(nodes), 'worker')}; using {size}."))
    if len(set(nodes)) > 1:
        report(Notice(mesh.layout.describe_shard_groups(nodes)))

    sizing = on_rank_zero(lambda: choose_memory_settings(spec, untuned, set(kept), hardware, report))
    sources = [spec.source]
    if spec.teacher:
        sources.append(spec.teacher.source)
    for source in sources:
        report(Notice(f"Loading {source.files.location}"))
        _fetch_weights(source, mesh)
    execution = replace(sizing.execution, threads=untuned.threads)  # nodes may differ in their cores
    engine = _load_engine(spec, execution, mesh, sizing.model.cost if sizing.model else None, report)
    execution = replace(execution, compile=engine.compiler is not None)
    spec = spec.executed_as(execution)
    return Worker(spec, execution, host, mesh, engine, nodes, sizing.model, sizing.saves_in_background)


def _fetch_weights(source: ModelSource, mesh: Mesh) -> None:
    """Downloads the weights. Ranks meet every few seconds, so that no collective times out on a slow download."""
    with ThreadPoolExecutor(1) as pool:
        download = pool.submit(source.files.weight_paths)
        while True:
            is_done = bool(wait([download], timeout=5).done and download.result())
            if mesh.gather(is_done).all():
                return


def _load_engine(spec: RunSpec, execution: Execution, mesh: Mesh, cost: Cost | None, report: Report) -> FsdpEngine:
    """Loads the model, compiled if the job says so and compiled code proves equal to eager. This is a collective."""
    job = spec.job
    kernels = _trusted_kernels(spec, execution, mesh, report)
    faults_of_experts = _try_expert_kernel(spec, execution, mesh, report) if mesh.device.type == "cuda" else {}
    context = ContextParallelGroup(
        mesh.layout.context, (mesh.context_rank,), mesh.context_group, mesh.stopwatch.waiting
    )
    config = spec.source.config()
    collator = kind_of(config).collator(
        config,
        mesh.device,
        spec.packed,
        context=context,
        kernels=kernels,
        share_prefixes=execution.share_prefixes,
        keep_tails=has_experts(config),
        augment=job.data.augment,
    )
    teacher = None
    if spec.teacher:
        teacher = load_sharded(spec.of_frozen_model(), execution.for_frozen_model(), mesh).eval()
    uses_dropout = job.objective_settings.uses_dropout

    def load(compiler: Compiler | None) -> FsdpEngine:
        root = load_sharded(spec, execution, mesh, compiler)
        pack_cost = cost or cost_of(root.model)
        statistics = None
        if job.model.batch_norm == "batch":
            statistics = StepStatistics(root.model, mesh.stopwatch.waiting)
        return FsdpEngine(
            execution,
            job.train.weight_decay,
            mesh,
            root,
            collator,
            pack_cost,
            compiler,
            teacher,
            uses_dropout,
            statistics,
            faults_of_experts,
        )

    def warn(fault: str) -> None:
        report(Notice(f"Warning: training in eager mode, without torch.compile ({fault})."))

    if not execution.compile:
        return load(None)
    assert spec.train is not None
    fault: str | None
    if not spec.packed:
        fault = "this model trains unpacked"
    elif spec.source.kind.cannot_compile:
        fault = spec.source.kind.cannot_compile
    elif execution.wrap != "block":
        fault = "it needs parallel.wrap: block"
    elif not kernels.bucketed:
        fault = "it needs the bucketed attention kernel"
    else:
        report(Notice("Compiling the model, and comparing it with eager mode. This may take a few minutes."))
        compiler = Compiler()
        engine = load(compiler)
        first_rows = sampler_for(job, spec.train.rows_by_source()).rows(1)
        fault = compile_fault(engine, spec.objective, spec.train.take_rows(first_rows))
        if not fault:
            compiler.on_fault = warn if mesh.rank == 0 else warnings.warn
            return engine
        del engine, compiler
        gc.collect()  # the model refers to itself, and there may be no room for two
    warn(fault)
    return load(None)


def _trusted_kernels(spec: RunSpec, execution: Execution, mesh: Mesh, report: Report) -> Kernels:
    """Returns the kernels that work on every rank. This is a collective."""
    if not spec.source.kind.reads_tokens:
        return PORTABLE
    if not spec.packed or (mesh.device.type == "cpu" and not execution.compile):
        return PORTABLE  # which is the fastest kernel in eager mode on a CPU
    faults = kernel_faults(spec.source.config(), mesh, DTYPES[execution.precision])
    for name, fault in faults.items():
        if fault:
            report(Notice(f"Warning: using a slower attention kernel than the {name} one ({fault})."))
    return Kernels(**{name: not fault for name, fault in faults.items()})


def _try_expert_kernel(spec: RunSpec, execution: Execution, mesh: Mesh, report: Report) -> dict[str, str | None]:
    """Turns the grouped matmul off unless it works on every rank, and returns its fault. This is a collective."""
    trust_kernel(True)
    own_faults = expert_faults(spec.source.config(), mesh.device, DTYPES[execution.precision])
    if spec.teacher and not own_faults:
        own_faults = expert_faults(spec.teacher.source.config(), mesh.device, DTYPES[execution.precision])
    faults = on_every_rank(own_faults, mesh)
    for fault in filter(None, faults.values()):
        trust_kernel(False)
        report(Notice(f"Warning: looping over the experts, which is slower than the grouped matmul ({fault})."))
    return faults
