"""Which failures are tried again, and what is said of them."""

import errno
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from raytrain_app import JobError, RunError
from raytrain_app.config.schema.parallel import ParallelSection
from raytrain_app.launch.failures import TransientFailure, diagnose, giving_up
from raytrain_app.launch.request import Request
from raytrain_app.launch.resource_errors import ResourceErrors
from raytrain_app.planning.choices import choose_placement
from raytrain_app.storage.location import Location

ray_train = pytest.importorskip("ray.train")  # a GPU host without Ray still collects this file

PARALLEL = ParallelSection(workers=2)
REQUEST = Request(b"", choose_placement(PARALLEL, 0, False), PARALLEL, Location("/runs/job"), Path("ray.log"))
ECHO = RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:4242")


def diagnosed(*errors):
    return diagnose(ray_train.WorkerGroupError("", dict(enumerate(errors))), len(errors), REQUEST)


@pytest.mark.parametrize(
    "failure",
    [
        RuntimeError("The size of tensor a (3) must match the size of tensor b (4)"),
        RuntimeError("CUDA error: device-side assert triggered"),
        NotImplementedError("no kernel for this type"),
        FileNotFoundError(errno.ENOENT, "No such file or directory"),
        KeyError("socket"),
    ],
)
def test_an_exception_that_would_recur_is_told_and_not_its_echo(failure):
    error = diagnosed(ECHO, failure)
    assert isinstance(error, RunError) and str(error).startswith(f"Worker 1 failed: {type(failure).__name__}: ")


@pytest.mark.parametrize(
    "failure",
    [
        ECHO,
        dist.DistBackendError("unhandled system error"),
        RuntimeError("CUDA error: uncorrectable ECC error encountered"),
        OSError(errno.ESTALE, "Stale file handle"),
    ],
)
def test_a_fault_of_the_network_or_the_hardware_is_retried_without_advice_on_memory(failure):
    failure = diagnosed(failure)
    assert isinstance(failure, TransientFailure) and "memory" not in str(giving_up(failure, REQUEST))


def test_a_disk_that_is_too_full_for_rays_own_files_is_named_and_not_retried():
    error = diagnose(ray_train.ControllerError(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))), 2, REQUEST)
    assert isinstance(error, RunError) and "No space left on device" in str(error)


def test_a_disk_that_fills_while_the_job_is_prepared_fails_the_run_and_not_the_job():
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    for error in (full, JobError(f"model.path: can't read it ({full}); check its files.")):
        with pytest.raises(RunError, match=r"A disk is full \(No space left on device\)"), ResourceErrors():
            raise error


@pytest.mark.parametrize(("free", "is_named"), [(4096, True), (1 << 30, False)])
def test_a_full_temporary_folder_is_named_when_ray_dies_without_a_word(monkeypatch, free, is_named):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free))
    with pytest.raises(RunError, match="Ray failed") as raised, ResourceErrors():
        raise RunError("Ray failed: The current node timed out during startup.")
    assert ("No space left on device" in str(raised.value)) == is_named
