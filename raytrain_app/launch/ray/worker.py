"""The code that runs in each Ray Train worker, and the messages that rank 0 posts to the supervisor."""

import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import count
from typing import Any

import ray
import ray.train
import torch
import torch.distributed as dist
from ray.actor import ActorHandle
from ray.train.torch import get_device

from raytrain_app.episodes.environments.pool import OPEN_POOL
from raytrain_app.launch.ray.compat import opened_for_ray
from raytrain_app.launch.ray.environments import ActorPool
from raytrain_app.launch.request import POD_CPUS, START_SECONDS, Request, process_group_backend
from raytrain_app.parallel.network import choose_gloo_interface, is_loopback
from raytrain_app.planning.choices import usable_cores
from raytrain_app.reporting.events import PREEMPTED, Event
from raytrain_app.reporting.streams import protect_output
from raytrain_app.storage.location import Location
from raytrain_app.training.watchdog import Watchdog

ALONE = "alone"
STALL_MARGIN_SECONDS = 5  # lets a collective time out first, since that shows which worker stalled
_terminated = threading.Event()


@dataclass(frozen=True)
class Started:
    actor: ActorHandle  # rank 0's handle, with which the supervisor kills rank 0 if it freezes


@dataclass(frozen=True)
class TaskResult:
    value: bytes


@dataclass(frozen=True)
class WorkerHeartbeat:
    is_stuck: bool  # the process runs, but its step or evaluation makes no progress


def heartbeat_interval(timeout: float) -> float:
    """Returns the seconds between heartbeats. They are rare, since anything else that runs slows CPU workers down."""
    return min(timeout / 4, 10)


@contextmanager
def _sending_heartbeats(timeout: float, send: Callable[[WorkerHeartbeat], object]) -> Iterator[None]:
    """Sends heartbeats from a thread. A lone worker needs them, since no collective times out when it stalls."""
    has_ended = threading.Event()

    def beat() -> None:
        while not has_ended.wait(heartbeat_interval(timeout)):
            send(WorkerHeartbeat(watchdog.overdue() > STALL_MARGIN_SECONDS))

    with Watchdog(timeout) as watchdog:
        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            has_ended.set()


def before_rendezvous() -> None:
    """Sets up a worker from its main thread, since the training loop's thread can't install signal handlers."""
    with suppress(ValueError):
        signal.signal(signal.SIGTERM, lambda *_: _terminated.set())
    address = ray.util.get_node_ip_address()
    if not is_loopback(address):  # a Ray that is on loopback has one node
        choose_gloo_interface(address)


@dataclass
class _RayHost:
    device: torch.device
    node: str
    cores: int
    mailbox: ActorHandle
    sequence_numbers: Iterator[int] = field(default_factory=count)  # an atomic counter, since two threads post
    reason: str | None = None

    def report(self, event: Event) -> None:
        self.post(event)

    def post(self, item: Event | Started | WorkerHeartbeat | TaskResult) -> ray.ObjectRef:
        pickled = pickle.dumps(item)
        return self.mailbox.post.remote(next(self.sequence_numbers), pickled)

    def stop_requested(self) -> str | None:
        is_preempted = ray.train.get_preemption_info() is not None or _terminated.is_set()
        return self.reason or (PREEMPTED if is_preempted else None)

    def register(self, checkpoint: Location, metrics: dict[str, Any]) -> None:
        filesystem, path = opened_for_ray(checkpoint)
        ray_checkpoint = ray.train.Checkpoint(path, filesystem) if dist.get_rank() == 0 else None
        ray.train.report(metrics, ray_checkpoint, checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD)

    def listen(self) -> None:
        """Listens for stop requests. Exits once the supervisor kills the mailbox, so Ray Train ends all workers."""
        with suppress(ray.exceptions.RayActorError):
            while True:
                self.reason = ray.get(self.mailbox.new_reason_to_stop.remote())
        os._exit(1)


def on_worker(config: dict[str, Any]) -> None:
    """Runs the request's task in this worker. Rank 0 also posts its events and its result to the supervisor."""
    protect_output()
    request: Request = ray.get(config["request"])
    context = ray.train.get_context()
    device_type = request.placement.device
    rank = context.get_world_rank()
    node_id = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
    host = _RayHost(
        get_device() if device_type == "cuda" else torch.device("cpu"),
        f"{node['NodeManagerHostname']} ({node_id[:8]})",
        min(usable_cores(), int(os.environ.get(POD_CPUS) or node["Resources"].get("CPU", 1))),
        config["mailbox"],
    )
    if rank == 0:
        threading.Thread(target=host.listen, daemon=True).start()
    OPEN_POOL.set(ActorPool)
    task, spec = pickle.loads(request.task)
    rendezvous = config["rendezvous"]
    if rendezvous:
        timeout = timedelta(seconds=request.parallel.timeout + START_SECONDS)
        backend = process_group_backend(device_type)
        workers = context.get_world_size()
        if rendezvous == ALONE:
            dist.init_process_group(backend, None, timeout, workers, rank, dist.HashStore())
        else:
            dist.init_process_group(backend, rendezvous, timeout, workers, rank)
    result = None
    if rank == 0:
        host.post(Started(ray.get_runtime_context().current_actor))
    try:
        with _sending_heartbeats(request.parallel.timeout, host.post) if rank == 0 else nullcontext():
            result = task(spec, host)
    finally:
        if rank == 0:  # waiting for the last message also flushes the earlier reports
            ray.get(host.post(TaskResult(pickle.dumps(result))))
