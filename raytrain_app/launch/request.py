"""What it takes to start a group of workers."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Request:
    task: bytes  # pickled, so that Ray's own processes carry it without importing transformers
    workers: int
    device: str
    folder: Path
    log: Path
    rendezvous: Path | None = None  # on one machine, a file to meet at in place of a port
