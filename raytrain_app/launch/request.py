"""The settings with which a group of workers is started."""

from dataclasses import dataclass
from pathlib import Path

from raytrain_app.config.schema.parallel import ParallelSection
from raytrain_app.planning.choices import Placement
from raytrain_app.storage.location import Location

POD_CPUS = "RAYTRAIN_CPUS"  # a variable for the CPUs of a node that offers Ray only one for each worker
START_SECONDS = 120  # added to a deadline that covers starting processes and importing libraries


@dataclass(frozen=True)
class Request:
    task: bytes  # pickled, so that Ray's own processes carry it without importing transformers
    placement: Placement
    parallel: ParallelSection  # for its deadlines and retries
    folder: Location
    log: Path
    rendezvous: Path | None = None  # on a single machine, a folder for a file rendezvous instead of a TCP port


def process_group_backend(device: str) -> str:
    """Returns the `torch.distributed` backend for workers on this kind of device."""
    return "nccl" if device == "cuda" else "gloo"
