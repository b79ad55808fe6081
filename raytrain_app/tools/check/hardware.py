"""Checks of the devices, the network and the storage. Every rank calls each check, and gets the same result."""

import time
import zlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist

from raytrain_app.errors import counted
from raytrain_app.model.load.base import DTYPES
from raytrain_app.parallel import compat
from raytrain_app.parallel.mesh import all_gather_objects
from raytrain_app.planning.devices import measured_flops, rated_flops
from raytrain_app.storage.location import Location, cause_of
from raytrain_app.tools.check import transport
from raytrain_app.tools.check.results import Check
from raytrain_app.training.worker import Worker

T = TypeVar("T")

STORAGE_ADVICE = "Check its space and permissions, and that every node mounts it or has its credentials."
_WRITTEN_BYTES = 32 << 20  # by each worker
_GATHERED_BYTES = {"cpu": 16 << 20, "cuda": 256 << 20}
_GATHERS = 3
_MIN_OF_RATED = 0.3  # a healthy GPU reaches 0.6 to 0.9, and a T4 at its power limit about 0.4


def check_storage(folder: Location, node: str) -> Check:
    """Has all ranks write a file at once, as in a save. Each rank then reads the next rank's file."""
    rank = dist.get_rank()
    workers = dist.get_world_size()
    content = np.random.default_rng(rank).bytes(_WRITTEN_BYTES)
    problems: list[str] = []

    def on_every_rank(action: Callable[[], T], verb: str) -> list[T]:
        result = None
        problem = None
        try:
            result = action()
        except OSError as error:
            problem = f"node {node} can't {verb} {folder} ({cause_of(error)})"
        outcomes = all_gather_objects((result, problem))
        problems.extend(problem for _, problem in outcomes if problem)
        return [result for result, _ in outcomes if result is not None]

    def write() -> float:
        started = time.perf_counter()
        (folder / f"speed-{rank}").write_bytes(content)
        return time.perf_counter() - started

    written = all_gather_objects(zlib.crc32(content))
    seconds = on_every_rank(write, "write to")
    next_file = folder / f"speed-{(rank + 1) % workers}"
    read = on_every_rank(lambda: zlib.crc32(next_file.read_bytes()), "read another worker's file in")
    on_every_rank((folder / f"speed-{rank}").delete, "delete in")
    if problems or read != written[1:] + written[:1]:
        problem = problems[0] if problems else f"what was written to {folder} came back changed"
        return Check("storage", False, problem, STORAGE_ADVICE)
    speed = workers * _WRITTEN_BYTES / max(seconds)
    detail = f"writes {speed / 1e6:,.0f} MB/s from {counted(workers, 'worker')}, and reads back what was written"
    return Check("storage", True, detail, figures={"written_bytes_per_second": round(speed)})


def check_matmul(worker: Worker) -> Check:
    """Compares the slowest worker's matrix products with the rated speed of its device."""
    mesh = worker.mesh
    precision = worker.execution.precision
    mesh.gather(0)  # workers that share cores have to measure at the same time
    measured = measured_flops(mesh.device, DTYPES[precision])
    rated = rated_flops(mesh.device, DTYPES[precision])
    flops_by_rank = mesh.gather(measured, rated or 0)
    slowest = int(flops_by_rank[:, 0].argmin())
    measured, rated = flops_by_rank[slowest].tolist()
    detail = f"{measured / 1e12:.3g} TFLOP/s in {precision} on the slowest worker"
    if rated:
        detail += f", {measured / rated:.0%} of the maker's figure"
    advice = f"Look for throttling or another process on worker {slowest}'s GPU, on node {worker.nodes[slowest]}."
    return Check.of("matmul", measured >= _MIN_OF_RATED * rated, detail, advice, flops=round(measured))


def check_groups(worker: Worker) -> Iterator[Check]:
    """Yields a check for each kind of group that has more than one member."""
    mesh = worker.mesh
    groups = {
        "shard": mesh.parameters.get_group("shard"),
        "replica": mesh.parameters.get_group("replica"),
        "context": mesh.context_group,
    }
    if mesh.experts is not None:
        groups["expert"] = mesh.experts.get_group("experts")
    for name, group in groups.items():
        if group is None or group.size() == 1:
            continue
        outcome = (_wrong_collective(group, mesh.device), _bandwidth(group, mesh.device))
        outcomes = all_gather_objects(outcome, mesh.host_group)
        bandwidth = min(speed for _, speed in outcomes)
        detail = f"all-gathers {bandwidth / 1e9:.3g} GB/s among {group.size()} workers"
        wrong = [(rank, collective) for rank, (collective, _) in enumerate(outcomes) if collective]
        if wrong:
            rank, collective = wrong[0]
            detail = f"{collective} gives wrong values on worker {rank}, on node {worker.nodes[rank]}"
        advice = "Don't train here. Test the network and the driver with nccl-tests, or replace that node."
        yield Check.of(f"{name} group", not wrong, detail, advice, all_gather_bytes_per_second=round(bandwidth))


def check_transport(worker: Worker) -> Check:
    """Reports NCCL's transports. Call it after `check_groups`, since NCCL connects its channels at their first use."""
    mesh = worker.mesh
    if mesh.device.type != "cuda":
        return Check("transport", True, "gloo, over TCP" if mesh.workers > 1 else "none, for one worker")
    logs = all_gather_objects(transport.transports_in(transport.own_log()), mesh.host_group)
    return transport.transport_check({name for found in logs for name in found}, mesh.workers)


def _wrong_collective(group: dist.ProcessGroup, device: torch.device) -> str | None:
    """Returns the name of a collective that gives wrong values, if any. Small integers make every sum exact."""
    size = group.size()
    member = group.rank()
    table = (torch.arange(size)[:, None] * 7 + torch.arange(size * 64)).remainder(101).float()  # a row for each member
    local = table[member].to(device)
    gathered = local.new_empty(table.numel())
    scattered = local.new_empty(64)
    reduced = local.clone()
    compat.all_gather(gathered, local, group)
    compat.reduce_scatter(scattered, local, group)
    dist.all_reduce(reduced, group=group)
    exchanged = torch.empty_like(local)
    dist.all_to_all_single(exchanged, local, group=group)
    results = {
        "all-gather": (gathered, table.flatten()),
        "reduce-scatter": (scattered, table.sum(0).view(size, 64)[member]),
        "all-reduce": (reduced, table.sum(0)),
        "all-to-all": (exchanged, table.view(size, size, 64)[:, member].flatten()),
    }
    return next((name for name, (found, wanted) in results.items() if not torch.equal(found.cpu(), wanted)), None)


def _bandwidth(group: dist.ProcessGroup, device: torch.device) -> float:
    """Returns the bytes that each rank receives per second, which nccl-tests calls the bus bandwidth."""
    local = torch.zeros(_GATHERED_BYTES[device.type] // 4 // group.size(), device=device)
    gathered = local.new_empty(group.size() * len(local))
    seconds = []
    for _ in range(1 + _GATHERS):
        started = time.perf_counter()
        compat.all_gather(gathered, local, group)
        gathered[0].item()  # reading it waits for a GPU
        seconds.append(time.perf_counter() - started)
    return (gathered.nbytes - local.nbytes) / min(seconds[1:])
