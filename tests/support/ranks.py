"""Real processes in a real process group, kept for many cases, since starting them is what takes the time."""

import gc
import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from raytrain_app.errors import RaytrainError
from raytrain_app.parallel import mesh
from raytrain_app.planning.allocator import CPU_WORKER_ENVIRONMENT

_CONTEXT = multiprocessing.get_context("forkserver")
_MODELS = [f"transformers.models.{name}.modeling_{name}" for name in ("llama", "gpt2", "t5")]
_CONTEXT.set_forkserver_preload(["raytrain_app.backends.fsdp.starting", "tests.support.jobs", "peft", *_MODELS])
_pools, _meshes = {}, {}


@dataclass
class PlainHost:
    device: torch.device
    node: str
    cores: int = 1
    events: list = field(default_factory=list)
    registered: list = field(default_factory=list)
    reason: str | None = None
    on_event: Callable = lambda event: None

    def report(self, event):
        self.events.append(event)
        self.on_event(event)

    def stop_requested(self):
        return self.reason

    def register(self, checkpoint, metrics):
        self.registered.append(checkpoint.name)


def _kept_mesh(*args, **options):
    """DTensor's caches go on using the first of several equal meshes, so each mesh is made once and kept."""
    if repr(args) not in _meshes:
        _meshes[repr(args)] = DeviceMesh(*args, **options)
    return _meshes[repr(args)]


def _destroy_groups():
    """A run leaves its groups to the end of its process. Here their threads and sockets would add up."""
    kept = {dist.group.WORLD, *(group for each in _meshes.values() for group in each.get_all_groups())}
    for group in set(dist.distributed_c10d._world.pg_map) - kept:
        dist.destroy_process_group(group)


def _serve(rank, size, device, folder, connection):
    gc.freeze()  # or each collection walks, and so copies, all that the libraries made before the fork
    if sys.platform == "linux":  # with more ranks than cores, gloo's threads would preempt those that they wait for
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend, place = ("nccl", torch.device(device, rank)) if device == "cuda" else ("gloo", torch.device(device))
    dist.init_process_group(backend, Path(folder, "store").as_uri(), timedelta(seconds=300), size, rank)
    node = f"node{rank // 2 if size == 4 else 0}"  # four ranks pass for two nodes
    mesh.DeviceMesh = _kept_mesh
    while True:
        function, args = pickle.loads(connection.recv_bytes())
        try:
            reply = function(*args, PlainHost(place, node))
        except RaytrainError as error:
            reply = error
        except BaseException:
            reply = AssertionError(f"rank {rank}:\n{traceback.format_exc()}")
        connection.send_bytes(pickle.dumps(reply))
        connection.recv_bytes()  # every rank has finished, so no collective is under way
        _destroy_groups()


def _start_forkserver():
    with patch.dict(os.environ, CPU_WORKER_ENVIRONMENT):  # ranks allocate as Ray's workers do
        forkserver.ensure_running()


class Pool:
    def __init__(self, size, device="cpu"):
        _start_forkserver()
        self._folder = tempfile.TemporaryDirectory()
        self._processes, self._connections = [], []
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(target=_serve, args=(rank, size, device, self._folder.name, theirs), daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._connections.append(ours)

    def run(self, function, *args):
        """Calls `function(*args, host)` on every rank. Raises the first error, as a launcher would."""
        for connection in self._connections:
            connection.send_bytes(pickle.dumps((function, args)))
        replies = {}
        while pending := [connection for connection in self._connections if connection not in replies]:
            ready = wait(pending, timeout=600)
            assert ready, "the ranks hang"
            replies[ready[0]] = pickle.loads(ready[0].recv_bytes())
            if isinstance(replies[ready[0]], BaseException):
                raise replies[ready[0]]
        for connection in self._connections:
            connection.send_bytes(b"")
        return [replies[connection] for connection in self._connections]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def on_ranks(size, function, *args, device="cpu"):
    if (size, device) not in _pools:
        _pools[size, device] = Pool(size, device)
    try:
        return _pools[size, device].run(function, *args)
    except BaseException:
        _pools.pop((size, device)).close()  # the others may be stuck in a collective
        raise


def close_pools():
    while _pools:
        _pools.popitem()[1].close()


def on_a_new_process(function, *args):
    _start_forkserver()
    with ProcessPoolExecutor(1, _CONTEXT) as pool:  # unlike a Pool, it notices if the process dies
        return pool.submit(function, *args).result()
