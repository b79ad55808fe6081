"""Joining what someone else started: torchrun's ranks, the caller's Ray, or the one named by RAY_ADDRESS."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from raytrain_app.job.errors import RunError, first_line


def torchrun_rank(variable: str = "RANK") -> int | None:
    """None unless torchrun started this process. Kubeflow and Slurm scripts set RANK for other processes too."""
    return int(os.environ[variable]) if "TORCHELASTIC_RUN_ID" in os.environ else None


def has_cluster() -> bool:
    has_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return has_ray or os.environ.get("RAY_ADDRESS", "") not in ("", "local")


@contextmanager
def connected(*, quietly: bool = False) -> Iterator[None]:
    import ray

    if ray.is_initialized():
        yield
        return
    try:
        options = {"log_to_driver": False, "logging_level": logging.ERROR} if quietly else {}
        ray.init(address="auto", **options)  # which is RAY_ADDRESS
    except Exception as error:  # no one type covers an unreachable cluster and a refused token
        raise RunError(f"Can't join the Ray cluster in RAY_ADDRESS ({first_line(error)}); mend or unset it.") from None
    try:
        yield
    finally:
        ray.shutdown()
