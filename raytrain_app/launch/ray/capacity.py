"""Finds how many workers the cluster can start by reserving placement groups, which an autoscaler sees as demand."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group

from raytrain_app.backends import backend_for
from raytrain_app.errors import RunError, counted
from raytrain_app.planning.choices import Placement
from raytrain_app.reporting.events import Notice, Report

_SECONDS_TO_SETTLE = 5  # nodes that are added together don't all join at the same instant


class Capacity(AbstractContextManager["Capacity"]):
    """Holds the reservations that show how many workers can start, and releases them on exit."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._min_workers = placement.workers
        self._max_workers = placement.most or placement.workers
        self.per_worker = _worker_resources(placement)
        self._groups: list[PlacementGroup] = []
        self._last_ready = 0
        self._changed_at = 0.0

    def __exit__(self, *_: object) -> None:
        self._release()

    def wait(self, seconds: float, is_cancelled: Callable[[], bool], report: Report) -> int | None:
        """Waits until the minimum number of workers can start, and returns how many can. Returns None if cancelled."""
        started = time.monotonic()
        has_reported = False
        self._reserve([self._min_workers])
        while not self._count_ready() or self._reserve_anew():
            waited = time.monotonic() - started
            if is_cancelled():
                return None
            if waited > seconds:
                raise RunError(
                    f"parallel.workers: waited {seconds:g} s for {self._shortfall()}. "
                    "Ask for fewer or a range such as [1, 8], add nodes, or change parallel.wait or parallel.device."
                )
            if waited > _SECONDS_TO_SETTLE and not has_reported:
                has_reported = True
                report(Notice(f"Waiting up to {seconds:g} s for {self._shortfall()}."))
            time.sleep(0.1)
        optional = self._max_workers - self._min_workers
        self._reserve([1] * optional)  # only now, or these could crowd out the minimum group
        while self._count_ready() < optional + 1 and not self._has_settled():
            time.sleep(0.1)
        workers = self._min_workers - 1 + self._count_ready()
        self._release()
        return workers

    def can_grow(self, workers: int) -> bool:
        """Returns whether more workers could start. Call this only after the current workers have been placed."""
        if workers < self._max_workers and not self._groups:
            self._reserve([1] * (self._max_workers - workers))
        return self._count_ready() > 0 and self._has_settled()

    def _reserve_anew(self) -> bool:
        """Reserves again, and returns True, if the nodes that have joined change the accelerators of a worker."""
        per_worker = _worker_resources(self._placement)
        if "CPU" in per_worker or per_worker == self.per_worker:
            return False
        self.per_worker = per_worker
        self._release()
        self._reserve([self._min_workers])
        return True

    def _reserve(self, sizes: list[int]) -> None:
        self._groups += [placement_group([self.per_worker] * size) for size in sizes]

    def _release(self) -> None:
        while self._groups:
            remove_placement_group(self._groups.pop())

    def _count_ready(self) -> int:
        ready = sum(placement_group_table(group)["state"] == "CREATED" for group in self._groups)
        if ready != self._last_ready:
            self._last_ready = ready
            self._changed_at = time.monotonic()
        return ready

    def _has_settled(self) -> bool:
        return time.monotonic() - self._changed_at > _SECONDS_TO_SETTLE

    def _shortfall(self) -> str:
        (kind,) = self.per_worker
        total = int(ray.cluster_resources().get(kind, 0))
        free = int(ray.available_resources().get(kind, 0))
        workers = counted(self._min_workers, "worker")
        return f"{workers} with a {kind} each; the cluster has {counted(total, kind)}, {free} free"


def _worker_resources(placement: Placement) -> dict[str, float]:
    alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    accelerators = backend_for(placement.device).accelerators(placement.device, alive, placement.may_grow)
    if accelerators:
        return accelerators
    # One machine can't grow, so its workers share what CPUs it has. A cluster gives each worker a whole CPU.
    cpus = alive[0].get("CPU", 0) if len(alive) == 1 else 0
    if 0 < cpus < placement.workers:
        return {"CPU": int(1000 * cpus / placement.workers) / 1000}
    return {"CPU": 1}
