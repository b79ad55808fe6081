"""One attempt: a `TorchTrainer` run on a fixed number of workers, on a Ray that is already connected.

Local workers rendezvous through a file, since torch's TCP rendezvous listens on every interface.
"""

import pickle
import shlex
import sys
import threading
import time
import uuid
from contextlib import suppress
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from raytrain_app.backends import backend_for
from raytrain_app.errors import JobError, first_line
from raytrain_app.launch.failures import Stalled
from raytrain_app.launch.ray import worker
from raytrain_app.launch.ray.compat import BOOKKEEPING_FILES, TorchConfigWithSetUp, opened_for_ray, train_deadlines
from raytrain_app.launch.ray.mailbox import Mailbox
from raytrain_app.launch.ray.worker import Started, TaskResult, WorkerHeartbeat
from raytrain_app.launch.request import START_SECONDS, Request, process_group_backend
from raytrain_app.storage.location import storage_errors

_SLICE_LABELS = {"topology": "ray.io/tpu-topology", "accelerator_type": "ray.io/accelerator-type"}
_SECONDS_TO_END = 30
_SECONDS_TO_GIVE_UP = 5


def scaling_config(workers: int, per_worker: dict[str, float], nodes: list[dict[str, Any]]) -> ScalingConfig:
    """For several TPU hosts, names their slice's kind. Ray Train then reserves the hosts of one slice together."""
    slice_options = {}
    if "TPU" in per_worker and workers > 1:
        hosts = (node for node in nodes if node["Alive"] and node["Resources"].get("TPU") == per_worker["TPU"])
        labels: dict[str, str] = next((host["Labels"] for host in hosts), {})
        slice_options = {option: labels.get(label) for option, label in _SLICE_LABELS.items()}
    try:
        return ScalingConfig(
            num_workers=workers,
            use_gpu="GPU" in per_worker,
            use_tpu="TPU" in per_worker,
            resources_per_worker=per_worker,
            **slice_options,
        )
    except ValueError as error:
        raise JobError(
            f"parallel.workers: {workers} must be the hosts of one TPU slice, whose Ray nodes have the labels "
            f"{' and '.join(_SLICE_LABELS.values())} ({first_line(error)})"
        ) from None


class TrainerRun:
    """Runs `fit` in a thread. In the main thread it would take over Ctrl-C, abort without saving, and exit with 0."""

    def __init__(self, request: Request, workers: int, per_worker: dict[str, float]) -> None:
        self._request = request
        self._workers = workers
        self._per_worker = per_worker
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._is_done = False
        self._rank_zero: ActorHandle | None = None  # set while rank 0's task runs
        self._last_message_at = 0.0
        self.error: BaseException | None = None

    def __enter__(self) -> "TrainerRun":
        self._scaling = scaling_config(self._workers, self._per_worker, ray.nodes())
        with storage_errors(self._request.folder):
            self._clear_bookkeeping()
        this_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self._mailbox = ray.remote(num_cpus=0, label_selector=this_node)(Mailbox).remote()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        ray.kill(self._mailbox)  # this ends any workers that are left
        if isinstance(self.error, Stalled):  # a frozen worker can't end itself
            ray.kill(self._rank_zero)
        # An attempt that is given up may be waiting for nodes that are leaving too.
        self._thread.join(_SECONDS_TO_END if self._is_done or self.error else _SECONDS_TO_GIVE_UP)
        if not self._thread.is_alive() and (self.error is None or self._request.folder.is_local):
            with suppress(OSError):
                self._clear_bookkeeping()

    def receive(self, reason_to_stop: str | None) -> list[Any] | None:
        """Returns rank 0's new messages after a short wait, or None once the attempt is over and all are delivered."""
        if self._is_done:
            return None
        self._is_done = not self._thread.is_alive()
        try:
            posted = ray.get(self._mailbox.collect.remote(reason_to_stop, 0 if self._is_done else 1))
        except ray.exceptions.RayActorError as error:
            self.error = error
            return None
        messages = [pickle.loads(item) for item in posted]
        self._detect_stall(messages)  # before the caller handles them, so that a slow caller is not taken for a stall
        return [item for item in messages if not isinstance(item, Started | WorkerHeartbeat)]

    def _detect_stall(self, messages: list[Any]) -> None:
        """Ends the attempt if rank 0 is frozen, and so sends nothing, or reports that it makes no progress."""
        for item in messages:
            if isinstance(item, Started):
                self._rank_zero = item.actor
            elif isinstance(item, TaskResult):
                self._rank_zero = None
        if messages:
            self._last_message_at = time.monotonic()
        timeout = self._request.parallel.timeout
        max_silence = timeout + worker.heartbeat_interval(timeout) + worker.STALL_MARGIN_SECONDS
        is_frozen = time.monotonic() - self._last_message_at > max_silence
        is_stuck = bool(messages) and messages[-1] == WorkerHeartbeat(is_stuck=True)
        if self._rank_zero and not self.error and (is_frozen or is_stuck):
            self.error = Stalled(is_frozen)
            self._is_done = True

    def _run(self) -> None:
        try:
            with train_deadlines(self._request.parallel.timeout + START_SECONDS):
                self._trainer().fit()
        except BaseException as error:
            self.error = self.error or error

    def _trainer(self) -> TorchTrainer:
        request = self._request
        device = self._request.placement.device
        timeout = int(request.parallel.timeout + START_SECONDS)
        config = TorchConfigWithSetUp(process_group_backend(device), timeout_s=timeout)
        config.before_rendezvous = worker.before_rendezvous
        if self._workers == 1:
            config.rendezvous = worker.ALONE
        elif request.rendezvous:
            config.rendezvous = (request.rendezvous / uuid.uuid4().hex).as_uri()
        filesystem, storage = opened_for_ray(request.folder.parent)
        return TorchTrainer(
            worker.on_worker,
            train_loop_config={"request": ray.put(request), "mailbox": self._mailbox, "rendezvous": config.rendezvous},
            torch_config=config,
            scaling_config=self._scaling,
            run_config=RunConfig(
                name=request.folder.name,
                storage_path=storage,
                storage_filesystem=filesystem,
                failure_config=FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0),
                worker_runtime_env=self._runtime_env(),
            ),
        )

    def _runtime_env(self) -> dict[str, Any] | None:
        device = self._request.placement.device
        env_vars = backend_for(device).environment(device)
        runtime: dict[str, Any] = {}
        if env_vars:
            runtime["env_vars"] = env_vars
        # A local Ray would fork its workers, and CUDA can't be used in a fork once an import has looked for it.
        if self._request.rendezvous and device != "cpu":
            runtime["py_executable"] = shlex.quote(sys.executable)
        return runtime or None

    def _clear_bookkeeping(self) -> None:
        for name in BOOKKEEPING_FILES:
            (self._request.folder / name).delete()
