"""Why an attempt failed, and whether another could do better."""

import re
from dataclasses import dataclass

from raytrain_app.job.errors import OutOfMemory, RaytrainError, RunError, first_line
from raytrain_app.launch.request import Request

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|running low on memory|bad_alloc|allocating device buffer", re.I
)
_TIMED_OUT = re.compile(r"timed out|timeout", re.I)
LESS_MEMORY = "lower train.micro_tokens or eval.batch_size, set train.recompute: all, or add workers"


@dataclass(frozen=True)
class Mishap:
    """A failure of the cluster and not of the job."""

    cause: str


def diagnose(error: BaseException, workers: int, request: Request) -> RaytrainError | Mishap:
    failures: dict[int, BaseException] = dict(sorted(getattr(error, "worker_failures", {}).items()))
    if ours := [failure for failure in failures.values() if isinstance(failure, RaytrainError)]:
        return ours[0]
    # One rank's fault breaks the others' connections to it. Name the fault, not its echoes.
    lost = [rank for rank, failure in failures.items() if type(failure).__module__.startswith("ray.")]
    for rank, failure in failures.items():
        if shortage := out_of_memory(rank, failure):
            return shortage
        if rank not in lost and not isinstance(failure, RuntimeError | OSError):  # it would only happen again
            return RunError(f"Worker {rank} failed: {type(failure).__name__}: {first_line(failure)}. See {request.log}")
    stall = f"for {request.parallel.timeout:g} s (parallel.timeout)"
    if any(_TIMED_OUT.search(first_line(failure)) for failure in failures.values()):
        silent = [rank for rank in range(workers) if rank not in failures or rank in lost]
        return Mishap(f"Worker {', '.join(map(str, silent[:8]))} stalled {stall}" if silent else f"All stalled {stall}")
    if lost and request.placement.device == "cuda":  # NCCL's watchdog ends the process that waited
        return Mishap(f"Worker {lost[0]} was killed, lost its node, or was ended after another stalled {stall}")
    if lost:
        return Mishap(f"Worker {lost[0]} was killed, or lost its node")
    if failures:
        rank, failure = min(failures.items(), key=lambda item: "gloo" in str(item[1]).lower())
        return Mishap(f"Worker {rank} failed ({first_line(failure)})")
    return Mishap(f"Ray Train failed ({first_line(getattr(error, 'controller_failure', error))})")


def out_of_memory(rank: int, failure: BaseException) -> OutOfMemory | None:
    is_short = isinstance(failure, MemoryError) or _OUT_OF_MEMORY.search(str(failure))
    return OutOfMemory(f"Worker {rank} ran out of memory.") if is_short else None


def giving_up(mishap: Mishap, request: Request) -> RunError:
    return RunError(
        f"{mishap.cause}, and parallel.retries ({request.parallel.retries}) is used up. The same command continues "
        f"from the last checkpoint. If workers are killed for lack of memory, {LESS_MEMORY}. See {request.log}"
    )
