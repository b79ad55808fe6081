"""Back ends: where tensors live. `parallel.device` chooses one."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Protocol

from raytrain_app.config.schema.job import Job

if TYPE_CHECKING:  # Ray's own processes import this module, and should not have to import transformers
    from raytrain_app.backends.planning import Planner
    from raytrain_app.planning.devices import Device
    from raytrain_app.training.spec import RunSpec
    from raytrain_app.training.worker import Host, Worker

_PACKAGES = {"auto": "fsdp", "cpu": "fsdp", "cuda": "fsdp", "xla": "xla"}


class Backend(Protocol):
    """A back end is a package with these functions. Importing the package must not need an optional library."""

    # Otherwise a worker drives several devices, which only it can count, through graphs that the back end compiles.
    WORKER_IS_ONE_DEVICE: bool
    EXTRAS: tuple[str, ...]  # those of raytrain's package that a worker needs

    def check(self, job: Job) -> None:
        """Raises `JobError` if the back end can't run this job."""

    def check_libraries(self) -> None:
        """Raises `JobError` if the back end can't run with this machine's libraries."""

    def accelerators(
        self, device: str, nodes: Sequence[Mapping[str, float]], may_grow: bool = False
    ) -> dict[str, float]:
        """Returns the Ray resources that a worker takes, given each node's. With none, a worker takes a CPU.

        `may_grow` means an external cluster, which other nodes may still join.
        """

    def environment(self, device: str) -> dict[str, str]:
        """Returns the environment variables of a worker's process."""

    def start(self, spec: "RunSpec", host: "Host") -> "Worker":
        """Resolves the settings that depend on the hardware, and loads the model. This is a collective."""

    def planner(self, job: Job, device: "Device | None") -> "Planner":
        """Places the job's workers on such devices, or else on this machine's."""


def backend_for(device: str) -> Backend:
    return import_module(f"{__name__}.{_PACKAGES[device]}")
