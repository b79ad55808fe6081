"""Diagnoses why an attempt failed, and whether a retry could succeed."""

import re
from dataclasses import dataclass

from raytrain_app.errors import WRONG_PATH, OutOfMemory, RaytrainError, RunError, first_line
from raytrain_app.launch.request import Request
from raytrain_app.storage.location import node_cache

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|running low on memory|bad_alloc|allocating device buffer", re.I
)
_NO_SPACE = re.compile(r"No space left on device|Disk quota exceeded")
_TIMED_OUT = re.compile(r"timed out|timeout", re.I)
# torch raises a plain RuntimeError for these faults of the network or of a GPU, as it does for a wrong shape.
_INFRASTRUCTURE = re.compile(
    r"gloo|nccl|c10d|connection|socket|broken pipe|timed out|\bECC\b|\bXid\b|nvlink|launch failure"
    r"|busy or unavailable|CUDA unknown error|CUDA error: unknown|driver initialization",
    re.I,
)
LESS_MEMORY = "lower train.micro_tokens or eval.batch_size, set train.recompute: all, or add workers"
IF_KILLED = f"If workers are killed for lack of memory, {LESS_MEMORY}."
IF_SLOW = "If the work is only slow, raise parallel.timeout."


@dataclass(frozen=True)
class TransientFailure:
    """A failure of the cluster rather than the job, which is worth a retry."""

    cause: str
    advice: str = ""  # shown once the retries are used up


class Stalled(Exception):
    """The supervisor ended the attempt, because rank 0 was frozen or made no progress."""

    def __init__(self, is_frozen: bool) -> None:
        super().__init__("The first worker sent no heartbeat." if is_frozen else "The first worker made no progress.")
        self.is_frozen = is_frozen


def diagnose(error: BaseException, workers: int, request: Request) -> RaytrainError | TransientFailure:
    """Returns the error to raise if the job is at fault, and otherwise the failure to retry."""
    stall = f"for {request.parallel.timeout:g} s (parallel.timeout)"
    if isinstance(error, Stalled):  # a worker that is not frozen may be waiting for another
        who = "Worker 0" if error.is_frozen or workers == 1 else "The workers"
        return TransientFailure(f"{who} stalled {stall}", IF_SLOW)
    failures: dict[int, BaseException] = dict(sorted(getattr(error, "worker_failures", {}).items()))
    for failure in failures.values():
        if isinstance(failure, RaytrainError):
            return failure
    disk_error = out_of_space(error)
    if disk_error:
        return disk_error
    # One rank's fault breaks the others' connections to it. Report the fault, not the broken connections.
    lost = [rank for rank, failure in failures.items() if type(failure).__module__.startswith("ray.")]
    for rank, failure in failures.items():
        oom_error = out_of_memory(rank, failure)
        if oom_error:
            return oom_error
        if rank not in lost and not _is_transient(failure):
            return RunError(f"Worker {rank} failed: {type(failure).__name__}: {first_line(failure)}. See {request.log}")
    if any(map(_is_timeout, failures.values())):
        silent_ranks = [str(rank) for rank in range(workers) if rank not in failures or rank in lost]
        who = f"Worker {', '.join(silent_ranks[:8])}" if silent_ranks else "All"
        return TransientFailure(f"{who} stalled {stall}", IF_SLOW)
    if lost and workers > 1 and request.placement.device == "cuda":  # NCCL's watchdog ends the process that waited
        return TransientFailure(
            f"Worker {lost[0]} was killed, lost its node, or was ended after another stalled {stall}", IF_KILLED
        )
    if lost:
        return TransientFailure(f"Worker {lost[0]} was killed, or lost its node", IF_KILLED)
    if failures:
        rank, failure = min(failures.items(), key=lambda item: "gloo" in str(item[1]).lower())
        # The other workers may report their broken connections before Ray reports that a worker was killed.
        advice = IF_KILLED if workers > 1 else ""
        return TransientFailure(f"Worker {rank} failed ({first_line(failure)})", advice)
    cause = getattr(error, "controller_failure", error)
    return TransientFailure(f"Ray Train failed ({first_line(cause)})")


def _is_timeout(failure: BaseException) -> bool:
    return bool(_TIMED_OUT.search(f"{type(failure).__name__} {first_line(failure)}"))


def _is_transient(failure: BaseException) -> bool:
    """Returns whether a retry might avoid this exception. Any other exception comes from the code or the job."""
    if isinstance(failure, OSError):
        return not isinstance(failure, WRONG_PATH)
    if type(failure).__module__.startswith("torch.distributed"):
        return True
    return isinstance(failure, RuntimeError) and bool(_INFRASTRUCTURE.search(first_line(failure)))


def out_of_memory(rank: int, failure: BaseException) -> OutOfMemory | None:
    is_oom = isinstance(failure, MemoryError) or _OUT_OF_MEMORY.search(str(failure))
    return OutOfMemory(f"Worker {rank} ran out of memory.") if is_oom else None


def out_of_space(error: BaseException) -> RunError | None:
    """Recognises a full disk by the error's text, which survives where Ray or a library has changed its type."""
    found = _NO_SPACE.search(str(error))
    if found is None:
        return None
    return RunError(
        f"A disk is full ({found[0]}). Free some space in the run's storage, the temporary folder or {node_cache()}, "
        "then run the same command to continue from the last checkpoint."
    )


def giving_up(failure: TransientFailure, request: Request) -> RunError:
    sentences = [
        f"{failure.cause}, and parallel.retries ({request.parallel.retries}) is used up.",
        "The same command continues from the last checkpoint.",
        failure.advice,
        f"See {request.log}",
    ]
    return RunError(" ".join(filter(None, sentences)))
