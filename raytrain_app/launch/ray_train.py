"""A request as a `TorchTrainer` run, on a Ray that is already connected."""

import pickle
import shutil
import signal
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import ray
import torch
import torch.distributed as dist
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError, get_context
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.util.queue import Queue

from raytrain_app.job.errors import RaytrainError, RunError, first_line
from raytrain_app.launch.request import Request
from raytrain_app.planning.allocator import CPU_WORKER_ENVIRONMENT
from raytrain_app.planning.choices import usable_cores
from raytrain_app.reporting.events import Event

_BACKENDS = {"cpu": "gloo", "cuda": "nccl"}


def fit(request: Request, report: Callable[[Event], None]) -> bytes:
    """Returns the first worker's pickled result."""
    scratch = f".ray-{uuid.uuid4().hex[:8]}"  # Ray Train's own bookkeeping, which no later run should find
    with _relay(report) as (events, results), _interruptible():
        trainer = TorchTrainer(
            _on_worker,
            train_loop_config={"request": ray.put(request), "events": events},
            torch_config=(_MeetAtFile if request.rendezvous else TorchConfig)(backend=_BACKENDS[request.device]),
            scaling_config=_scaling(request),
            run_config=RunConfig(
                name=scratch,
                storage_path=str(request.folder),
                failure_config=FailureConfig(max_failures=0),
                worker_runtime_env={"env_vars": CPU_WORKER_ENVIRONMENT} if request.device == "cpu" else None,
            ),
        )
        try:
            trainer.fit()
        except TrainingFailedError as error:
            raise _explained(error, request) from None
        finally:
            shutil.rmtree(request.folder / scratch, ignore_errors=True)
    return results[0]


def _scaling(request: Request) -> ScalingConfig:
    if request.device == "cuda":
        return ScalingConfig(num_workers=request.workers, use_gpu=True)
    # One machine can't grow, so its workers share what CPUs it has. A cluster gives each a whole one.
    cpus = ray.cluster_resources().get("CPU", 0)
    must_share = 0 < cpus < request.workers and sum(node["Alive"] for node in ray.nodes()) == 1
    share = int(1000 * cpus / request.workers) / 1000 if must_share else 1
    return ScalingConfig(num_workers=request.workers, resources_per_worker={"CPU": share})


class _NoRendezvous(Backend):
    share_cuda_visible_devices = True


class _MeetAtFile(TorchConfig):
    """Leaves the process group to the workers. torch's TCP rendezvous would listen on every interface."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _NoRendezvous


@dataclass
class _RayHost:
    device: torch.device
    node: str
    cores: int
    events: Queue

    def report(self, event: Event) -> None:
        self.events.put(event)


def _on_worker(config: dict) -> None:
    request: Request = ray.get(config["request"])
    task, work = pickle.loads(request.task)
    rank = get_context().get_world_rank()
    device = get_device() if request.device == "cuda" else torch.device("cpu")
    if request.rendezvous:
        dist.init_process_group(
            _BACKENDS[request.device], request.rendezvous.as_uri(), world_size=request.workers, rank=rank
        )
    node_id = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
    cores = min(usable_cores(), int(node["Resources"].get("CPU", 1)))
    result = task(work, _RayHost(device, f"{node['NodeManagerHostname']} ({node_id[:8]})", cores, config["events"]))
    if rank == 0:
        config["events"].put(pickle.dumps(result))


@contextmanager
def _relay(report: Callable[[Event], None]) -> Iterator[tuple[Queue, list[bytes]]]:
    """A queue from the first worker to here. `ray.train.report` would stop all ranks at a barrier each step."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    queue = Queue(actor_options={"num_cpus": 0, "label_selector": here})
    results: list[bytes] = []

    def relay() -> None:
        with suppress(ray.exceptions.RayError):
            while (item := queue.get()) is not None:
                results.append(item) if isinstance(item, bytes) else report(item)

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield queue, results
    finally:
        with suppress(ray.exceptions.RayError):
            queue.put(None)
            thread.join()
            queue.shutdown(force=True)


@contextmanager
def _interruptible() -> Iterator[None]:
    """On Ctrl-C, Ray Train aborts the run and then exits with 0, and it never gives the signal back."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit:
        raise KeyboardInterrupt from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)


def _explained(error: TrainingFailedError, request: Request) -> RaytrainError:
    with request.log.open("a", encoding="utf-8") as log:
        print(error, file=log)
    failures = getattr(error, "worker_failures", {})
    if ours := [failure for failure in failures.values() if isinstance(failure, RaytrainError)]:
        return ours[0]
    # One rank's fault breaks the others' connections to it. Name the fault, not its echoes.
    ranked = sorted(failures.items(), key=lambda item: "gloo" in str(item[1]).lower())
    who, cause = (f"Worker {ranked[0][0]}", ranked[0][1]) if ranked else ("Ray Train", error)
    advice = ""
    if "memory" in str(cause).lower():
        advice = " To use less memory, lower train.micro_tokens, set train.recompute: all, or add workers."
    return RunError(f"{who} failed: {type(cause).__name__}: {first_line(cause)}.{advice} See {request.log}")
