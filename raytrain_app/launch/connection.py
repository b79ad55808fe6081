"""Detecting and joining what is already running: torchrun, the caller's Ray, RAY_ADDRESS or `ray symmetric-run`."""

import argparse
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from raytrain_app.errors import RunError, first_line


def torchrun_rank(variable: str = "RANK") -> int | None:
    """Returns the rank, or None outside torchrun. Kubeflow and Slurm scripts set RANK for other processes too."""
    return int(os.environ[variable]) if "TORCHELASTIC_RUN_ID" in os.environ else None


def has_cluster() -> bool:
    """Tells whether there is a Ray to join, so that no local Ray is needed."""
    has_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return has_ray or _cluster_address() not in (None, "local")


def _cluster_address() -> str | None:
    """Returns RAY_ADDRESS, or else the address on the command line of a `ray symmetric-run` ancestor, which sets none.

    Any other Ray that happens to run on this machine may be someone else's, and is never joined.
    """
    address = os.environ.get("RAY_ADDRESS")
    if address:
        return address
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--address")
    with suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            words = ancestor.cmdline()
            if "symmetric-run" in words[:4] and "--" in words:
                options, _ = parser.parse_known_args(words[: words.index("--")])
                return options.address
    return None


@contextmanager
def connected(*, quietly: bool = False) -> Iterator[None]:
    """Connects to the cluster for the length of the context, unless the caller is connected already."""
    import ray

    if ray.is_initialized():
        yield
        return
    try:
        options = {"log_to_driver": False, "logging_level": logging.ERROR} if quietly else {}
        ray.init(address=_cluster_address(), **options)
    except Exception as error:  # no single exception type covers an unreachable cluster and a refused token
        if not os.environ.get("RAY_ADDRESS"):
            raise RunError(f"Can't join the cluster of ray symmetric-run ({first_line(error)}); see its log.") from None
        raise RunError(f"Can't join the Ray cluster in RAY_ADDRESS ({first_line(error)}); mend or unset it.") from None
    try:
        yield
    finally:
        ray.shutdown()
