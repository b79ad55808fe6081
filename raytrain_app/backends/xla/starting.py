"""Setting the worker up: its devices, the values of its `auto` settings, and the model."""

import torch
import torch.distributed as dist
import torch_xla.backends

from raytrain_app.backends.xla.attention import can_read_rows, flash
from raytrain_app.backends.xla.devices import Devices
from raytrain_app.backends.xla.engines.classifier import ClassifierEngine
from raytrain_app.backends.xla.engines.packed import PackedEngine
from raytrain_app.backends.xla.engines.padded import XlaEngine
from raytrain_app.backends.xla.engines.rows import RowShapes
from raytrain_app.backends.xla.engines.shapes import Shapes
from raytrain_app.backends.xla.loading import load
from raytrain_app.backends.xla.settings import execution_of
from raytrain_app.config.resolved import Execution
from raytrain_app.model.limits import position_limit
from raytrain_app.model.packed.attention.verification import head_dim_of
from raytrain_app.parallel.layout import Layout
from raytrain_app.parallel.mesh import Mesh, all_gather_objects
from raytrain_app.planning.workload import Workload
from raytrain_app.reporting.events import Notice
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Host, Worker

_SAMPLED_EVAL_EXAMPLES = 2048
_EXPERIMENTAL = (
    "Warning: the XLA back end is experimental. Its flash kernel and its slices of several hosts have never run on a "
    "TPU, so run raytrain check with this job first."
)
_REHEARSAL = (
    "Warning: virtual CPU devices can't span processes, so each worker computes the whole step. This only rehearses "
    "a slice of several hosts, which is experimental; on a real one, run raytrain check with this job first."
)


def start_worker(spec: RunSpec, host: Host) -> Worker:
    def say(text: str) -> None:
        if dist.get_rank() == 0:
            host.report(Notice(text))

    devices = Devices.start(spec.job.parallel.shard)
    job = spec.job
    config = spec.source.config()
    fixed_tokens = spec.source.kind.fixed_tokens(config)
    precision = "fp32" if devices.kind == "CPU" else "bf16"
    execution = execution_of(job, devices.share.hosts, devices.count, precision, fixed_tokens, host.cores)
    torch.set_num_threads(execution.threads)
    if devices.kind == "TPU" and execution.precision == "fp32":  # or it would multiply in bf16 all the same
        torch_xla.backends.set_mat_mul_precision("highest")
    nodes = all_gather_objects(host.node)
    say(_REHEARSAL if devices.is_rehearsal else _EXPERIMENTAL)
    say(f"Loading {spec.source.files.location}")
    limit = position_limit(config)
    positions = None if limit.kind == "usual" else limit.tokens
    shapes = Shapes(devices.count, execution.micro_tokens, job.train.batch_size, positions, fixed_tokens)
    spec = spec.executed_as(execution)
    engine = _engine(spec, execution, devices, shapes)
    for name, fault in engine.kernel_faults().items():
        if fault:
            say(f"Warning: the {name} attention kernel is not used, since {fault}. The blockwise one is slower.")
    # All hosts run one SPMD graph on the same examples, as the ranks of one context-parallel group do. The results
    # that they exchange are on the CPU.
    mesh = Mesh.of(Layout.of(nodes, len(nodes), "all"), torch.device("cpu"), job.parallel.timeout)
    return Worker(spec, execution, host, mesh, engine, nodes, None)


def _engine(spec: RunSpec, execution: Execution, devices: Devices, shapes: Shapes) -> XlaEngine:
    job = spec.job
    loaded = load(spec, execution, devices)
    config = loaded.plain.config
    if spec.source.kind.head == "classes":
        return ClassifierEngine(job, execution, devices, loaded, shapes)
    if not (spec.packed and can_read_rows(loaded.plain)):
        return XlaEngine(job, execution, devices, loaded, shapes)
    faults = {}
    if devices.kind == "TPU" and execution.precision == "bf16":  # the kernel multiplies in bf16, whatever it is given
        by_host = all_gather_objects(flash.fault(devices, head_dim_of(config)))
        faults["flash"] = next(filter(None, by_host), None)
    rows = _row_shapes(spec, devices, execution.micro_tokens)
    return PackedEngine(job, execution, devices, loaded, shapes, rows, faults)


def _row_shapes(spec: RunSpec, devices: Devices, micro_tokens: int) -> RowShapes:
    """Fits the shapes to the run's first steps, or to the eval data if it only evaluates."""
    lengths = [examples.token_counts().tolist() for examples in (spec.eval, spec.train) if examples is not None]
    steps = [lengths[0][:_SAMPLED_EVAL_EXAMPLES] if lengths else [1]]
    if spec.train is not None:
        first_steps = Workload.of_examples(spec.job, spec.train).first_steps
        steps = [[example.tokens for example in step] for step in first_steps]
    longest = max(map(max, lengths), default=1)
    return RowShapes.fitted(steps, longest, devices.count, micro_tokens)
