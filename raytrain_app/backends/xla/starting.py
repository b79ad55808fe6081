"""Setting the worker up: its devices, the values of its `auto` settings, and the model."""

from dataclasses import replace

import torch
import torch_xla.backends
from torch.distributed.device_mesh import DeviceMesh

from raytrain_app.backends.xla.classifier import ClassifierEngine
from raytrain_app.backends.xla.devices import Devices
from raytrain_app.backends.xla.engine import XlaEngine
from raytrain_app.backends.xla.loading import load
from raytrain_app.backends.xla.shapes import Shapes
from raytrain_app.job.schema import Job, updated
from raytrain_app.model.heads import classifies_images, gives_classes
from raytrain_app.model.images.processor import Processor
from raytrain_app.model.limits import position_limit
from raytrain_app.parallel.layout import Layout
from raytrain_app.parallel.mesh import Mesh
from raytrain_app.parallel.stopwatch import Stopwatch
from raytrain_app.planning.choices import tokens_for_one_pass
from raytrain_app.reporting.events import Notice
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Host, Worker

_MICRO_TOKENS = 2048


def start_worker(spec: RunSpec, host: Host) -> Worker:
    devices = Devices.start(shards=spec.job.parallel.shard not in ("none", "context"))
    config, job = spec.source.config(), spec.job
    image_tokens = Processor.of(config).tokens_per_image() if classifies_images(config) else None
    if image_tokens and job.model.batch_norm == "batch":
        job = updated(job, train={"micro_tokens": tokens_for_one_pass(job, devices.count, image_tokens)})
    job = _resolved(job, devices, host)
    torch.set_num_threads(int(job.parallel.threads))
    if devices.kind == "TPU" and job.train.precision == "fp32":  # or it would multiply in bf16 all the same
        torch_xla.backends.set_mat_mul_precision("highest")
    host.report(Notice(f"Loading {spec.source.files.location}"))
    limit = position_limit(config)
    positions = None if limit.kind == "usual" else limit.tokens
    shapes = Shapes(devices.count, int(job.train.micro_tokens), job.train.batch_size, positions, image_tokens)
    spec = replace(spec, job=job)
    engine = (ClassifierEngine if gives_classes(config) else XlaEngine)(job, devices, load(spec, devices), shapes)
    # To the loop, this is a lone worker whose results are on the CPU.
    cpu = torch.device("cpu")
    mesh = Mesh(Layout.of([host.node], 1, "all"), 0, cpu, DeviceMesh("cpu", [0]), None, Stopwatch(cpu))
    return Worker(spec, host, mesh, engine, [host.node], None)


def _resolved(job: Job, devices: Devices, host: Host) -> Job:
    precision = "fp32" if devices.kind == "CPU" else "bf16"
    defaults = {"precision": precision, "micro_tokens": _MICRO_TOKENS, "recompute": "none"}
    chosen = {key: value for key, value in defaults.items() if getattr(job.train, key) == "auto"}
    threads = host.cores if job.parallel.threads == "auto" else job.parallel.threads
    chosen |= {"share_prefixes": False, "compile": False}  # XLA compiles whole steps itself
    return updated(job, train=chosen, parallel={"workers": 1, "threads": threads})
