"""The checks that run on the workers, in order."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from raytrain_app.backends import backend_for
from raytrain_app.backends.tasks import start_with_references
from raytrain_app.errors import counted
from raytrain_app.parallel.mesh import on_rank_zero
from raytrain_app.reporting.events import Notice
from raytrain_app.tools.check import generation, hardware, numerics, online_run, whole_run
from raytrain_app.tools.check.results import Check, Checking
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Host, QuietHost, Worker


def run_checks(spec: RunSpec, host: Host) -> list[Check]:
    """Runs the checks. Every rank calls this, in a default process group, and gets the same results."""
    done: list[Check] = []
    for item in _checks(spec, host):
        if isinstance(item, Check):
            done.append(item)
        elif dist.get_rank() == 0:
            host.report(Checking(f"Checking {item}", item, tuple(done)))
    return done


def _checks(spec: RunSpec, host: Host) -> Iterator[str | Check]:
    """Yields the name of each part as it begins, and its results. It stops where the rest would prove nothing."""
    yield "storage"
    storage = hardware.check_storage(spec.folder.path.parent, host.node)
    yield storage
    if not storage.ok:  # the other checks read the model from this storage
        return

    yield "workers"
    worker = _start(_with_train(spec, compile=False), QuietHost(host))
    precision = worker.execution.precision
    yield on_rank_zero(lambda: _describe_workers(worker))
    if backend_for(worker.execution.device).WORKER_IS_ONE_DEVICE:  # any other would measure its host's CPU
        yield hardware.check_matmul(worker)
    yield "collectives"
    groups = list(hardware.check_groups(worker))
    yield from groups
    yield hardware.check_transport(worker)
    if not all(group.ok for group in groups):
        return

    yield precision
    advice = f"Don't train here: the result would be wrong. {numerics.VERSIONS_ADVICE}"
    yield from numerics.check_kernels(worker)
    yield numerics.check_step(precision, worker, advice)
    workers = [worker]
    if precision != "fp32":
        yield "fp32"
        exact = _start(_with_train(spec, precision="fp32", compile=False), QuietHost(host))
        yield numerics.check_step("fp32", exact, advice)
        workers.append(exact)
    # XLA's generator neither samples nor gives log-probabilities.
    if spec.job.objective_settings.generates and backend_for(worker.execution.device).WORKER_IS_ONE_DEVICE:
        yield "generation"
        yield from map(generation.check_generator, workers)
    if _may_compile(spec, host):
        yield "compile"
        yield _check_compiled(_with_train(spec, precision=precision, compile=True), host)

    yield "resume"
    eager = _with_train(spec, precision=precision, compile=False)
    checks = online_run if spec.job.online else whole_run
    yield checks.check_resume(eager, host)
    yield "export"
    yield checks.check_export(eager, host)


def _start(spec: RunSpec, host: Host) -> Worker:
    worker = start_with_references(spec, host)
    assert worker
    return worker


def _with_train(spec: RunSpec, **train: Any) -> RunSpec:
    return replace(spec, job=spec.job.derived(train=train))


def _describe_workers(worker: Worker) -> Check:
    device = worker.mesh.device
    versions = worker.spec.record.versions
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else worker.execution.device.upper()
    layout = worker.engine.describe().partition("),")[0] + ")"
    libraries = ", ".join(f"{name} {versions[name]}" for name in ("torch", "transformers"))
    detail = f"{layout} on {counted(len(set(worker.nodes)), 'node')}; {kind}; {libraries}"
    return Check("workers", True, detail, figures={"workers": worker.mesh.workers, "device": kind})


def _may_compile(spec: RunSpec, host: Host) -> bool:
    """Tells whether the real run might compile. For `auto` that also depends on the run's length, unknown here."""
    if spec.source.kind.cannot_compile or not backend_for(spec.job.parallel.device).WORKER_IS_ONE_DEVICE:
        return False
    if spec.job.train.compile == "auto":
        return host.device.type == "cuda" and spec.packed and spec.job.parallel.wrap == "block"
    return spec.job.train.compile


def _check_compiled(spec: RunSpec, host: Host) -> Check:
    quiet = QuietHost(host)
    worker = _start(spec, quiet)
    advice = "Set train.compile: false, or give every node the C and C++ compilers that torch.compile needs."
    if worker.execution.compile:
        return numerics.check_step("compile", worker, advice)
    notices = [event.text for event in quiet.events if isinstance(event, Notice)]
    warning = on_rank_zero(lambda: [text for text in notices if "torch.compile" in text][-1])
    return Check("compile", False, warning.removeprefix("Warning: ").rstrip("."), advice)
