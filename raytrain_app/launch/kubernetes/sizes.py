"""A training pod's memory, disk and grace period: as the job sets them, else from its plan, else guessed."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from raytrain_app.config.schema.job import Job
from raytrain_app.errors import JobError, RaytrainError, first_line
from raytrain_app.launch.kubernetes.devices import DEFAULTS
from raytrain_app.planning.display import itemised
from raytrain_app.planning.plan import Plan, PodNeeds

_MIN_GRACE = 300  # seconds; also the guess where there is no plan
_HEADROOM = 1.2  # for the plan's error, and because Ray kills workers at 95% of a pod's memory
_UNLIMITED_MEMORY = "1000TiB"
_UNITS = {"": 1, "m": 1e-3, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}


@dataclass(frozen=True)
class PodSizes:
    """The resources that a training pod asks for."""

    memory: str
    disk: str
    grace: int
    needs: PodNeeds | None  # None if there is no plan
    guessed: list[str]  # the keys that are left to `auto` with no plan to follow
    why_unplanned: str | None
    fits_gpu: bool = True  # False if the plan is over the memory of `cluster.gpu`

    @classmethod
    def of(cls, job: Job, workers: int, planned: bool) -> "PodSizes":
        """Sizes a pod of `workers` workers. `job` has its device and its number of workers resolved."""
        plan = None
        why_unplanned = None
        if planned:
            try:
                plan = _plan_for_pod(job, workers)
            except (RaytrainError, ImportError) as error:
                why_unplanned = first_line(error)

        needs = plan.pod if plan else None
        cluster = job.cluster
        defaults = DEFAULTS[job.parallel.device]
        memory: float = workers * defaults.min_memory_per_worker
        disk: float = defaults.guessed_disk
        grace = _MIN_GRACE
        if needs:
            memory = max(memory, _HEADROOM * needs.memory_bytes)
            disk = _HEADROOM * needs.disk_bytes
            grace = max(grace, needs.grace_seconds)
            if cluster.memory != "auto":
                refuse_too_small("cluster.memory", cluster.memory, needs.memory)
            if cluster.disk != "auto":
                refuse_too_small("cluster.disk", cluster.disk, needs.disk)
        automatic = [f"cluster.{key}" for key in ("memory", "disk", "grace") if getattr(cluster, key) == "auto"]
        return cls(
            memory=gibibytes(memory) if cluster.memory == "auto" else cluster.memory,
            disk=gibibytes(disk) if cluster.disk == "auto" else cluster.disk,
            grace=grace if cluster.grace == "auto" else cluster.grace,
            needs=needs,
            guessed=[] if needs else automatic,
            why_unplanned=why_unplanned,
            fits_gpu=not (plan and cluster.gpu and plan.fits is False),
        )

    def heading(self) -> str:
        """Returns the comment that opens a manifest with guessed sizes, and otherwise nothing."""
        if not self.guessed:
            return ""
        return f"# Guessed, since the job could not be planned from its model's config: {', '.join(self.guessed)}.\n"

    def warnings(self) -> Iterator[str]:
        """Yields warnings about sizes that were not checked, and about a grace period that is too short."""
        if self.why_unplanned:
            problem = f"Warning: the job could not be planned ({self.why_unplanned})"
            if self.guessed:
                yield (
                    f"{problem}, so these are guesses: {', '.join(self.guessed)}. "
                    "Run raytrain plan where the model's config can be read, and set what it shows."
                )
            else:
                yield f"{problem}, so cluster.memory, cluster.disk and cluster.grace were not checked."
        if not self.fits_gpu:
            yield "Warning: by its plan, the job does not fit cluster.gpu. Run raytrain plan to see what would."
        # A short grace period is not refused: a cloud's notice may allow no more, and only the last steps are at risk.
        if self.needs and self.grace < self.needs.grace_seconds:
            yield (
                f"Warning: cluster.grace is {self.grace:,} s, and stopping may take {self.needs.grace_seconds:,} s. "
                "If a pod is killed before it has saved, the run continues from the checkpoint before."
            )


def refuse_too_small(key: str, quantity: object, parts: dict[str, int]) -> None:
    """Refuses a quantity of memory or disk that is below the sum of the plan's `parts`."""
    needed = sum(parts.values())
    if number_of(quantity) < needed:
        raise JobError(
            f"{key}: {quantity} is too small for a pod, which needs {gibibytes(needed)} ({itemised(parts)}); "
            "ask for that much or more, or take the size out."
        )


def _plan_for_pod(job: Job, workers: int) -> Plan:
    """Plans the job for the pod's hardware, so that nothing depends on this machine's."""
    from raytrain_app.planning.devices import known_device
    from raytrain_app.prepare.plan import make_plan

    job = job.derived(cluster={"workers_per_node": workers})
    if job.parallel.device != "cpu":
        return make_plan(job, known_device(job.cluster.gpu) or _UNLIMITED_MEMORY)
    if job.train.precision == "auto":  # the larger of the two that a CPU may choose
        job = job.derived(train={"precision": "fp32"})
    plan = make_plan(job, _UNLIMITED_MEMORY)
    fastest = plan.pod
    if fastest is None or job.cluster.memory == "auto" or number_of(job.cluster.memory) >= fastest.memory_bytes:
        return plan
    # CPU workers choose smaller micro-batches or gradient checkpointing to fit the memory that they are given.
    left_for_workers = number_of(job.cluster.memory) - fastest.memory_bytes + fastest.memory["workers"]
    mib_per_worker = max(1, int(left_for_workers / workers) >> 20)
    return make_plan(job, f"{mib_per_worker}MiB")


def number_of(quantity: object) -> float:
    """Parses a Kubernetes quantity, such as `64Gi` or `500m`. Raises `ValueError` for anything else."""
    # `kubernetes.utils.parse_quantity` needs the pipelines extra, and manifests are written without it.
    parts = re.fullmatch(rf"([\d.eE+]+)({'|'.join(_UNITS)})", str(quantity))
    if parts is None:
        raise ValueError(f"{quantity} is not a quantity")
    return float(parts[1]) * _UNITS[parts[2]]


def gibibytes(count: float) -> str:
    """Formats a number of bytes as whole GiB, rounded up."""
    return f"{math.ceil(count / 2**30)}Gi"
