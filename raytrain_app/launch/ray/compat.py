"""The shim for Ray's private interfaces and undocumented settings."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from pyarrow import fs
from ray._private.ray_constants import DASHBOARD_ADDRESS, KV_NAMESPACE_DASHBOARD
from ray.experimental.internal_kv import _internal_kv_put
from ray.train.backend import Backend
from ray.train.torch import TorchConfig

from raytrain_app.config.environment import environment
from raytrain_app.storage.location import Location

# Ray Train's own list of checkpoints. It refuses to start if a checkpoint on the list has since been pruned.
BOOKKEEPING_FILES = ("checkpoint_manager_snapshot.json", ".validate_storage_marker")


class TorchConfigWithSetUp(TorchConfig):
    """Runs `before_rendezvous` in each worker. If `rendezvous` is set, the workers make the process group themselves.

    torch's TCP rendezvous would listen on every interface.
    """

    rendezvous: str | None = None
    before_rendezvous: Callable[[], None]

    @property
    def backend_cls(self) -> type[Backend]:
        base: Any = Backend if self.rendezvous else super().backend_cls

        class WithSetUp(base):
            share_cuda_visible_devices = True

            def on_start(self, workers: Any, config: TorchConfigWithSetUp) -> None:
                workers.execute(config.before_rendezvous)
                super().on_start(workers, config)

        return WithSetUp


def train_deadlines(seconds: float) -> AbstractContextManager[None]:
    """Sets timeouts for Ray Train's barriers, which by default have none, and for a worker that no longer answers."""
    names = {"RAY_TRAIN_COLLECTIVE_TIMEOUT_S", "RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S"} - set(os.environ)
    return environment(dict.fromkeys(names, str(seconds)))


def is_this_node_draining() -> bool:
    """Tells whether this process's node has been told to go. Ray Train watches only the nodes of its workers."""
    return ray.get_runtime_context().get_node_id() in ray._private.state.state.get_draining_nodes()


def init_offline(scratch: Path, python: str, **options: Any) -> None:
    """Starts a Ray head that does not query the cloud's metadata service, and runs its own services with `python`.

    Ray has no setting for either. It skips the query if its home has a bootstrap file, and it uses `sys.executable`.
    Nor has it one to leave out the autoscaler and the dashboard's server, which take 150 MiB.
    """
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    with (
        environment({"HOME": str(scratch)}),
        patch.object(sys, "executable", python),
        patch("ray._private.node.Node.start_monitor"),
        patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init(address="local", _temp_dir=str(scratch), **options)
    # Ray Train would wait for a missing address. One that is not valid fails at once, and opens no connection.
    _internal_kv_put(DASHBOARD_ADDRESS, ":0", namespace=KV_NAMESPACE_DASHBOARD)


def opened_for_ray(location: Location) -> tuple[fs.FileSystem, str]:
    filesystem, path = location.opened()
    if not location.is_local:
        filesystem = _WithoutFolders(location)
    return filesystem, path


class _WithoutFolders(fs.SubTreeFileSystem):
    """Keeps Ray Train from making folders in object storage, which takes rights on each prefix above the run."""

    def __init__(self, location: Location) -> None:
        super().__init__("", location.opened()[0])
        self._location = location

    def create_dir(self, path: str, *, recursive: bool = True) -> None:
        pass

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._location,)
