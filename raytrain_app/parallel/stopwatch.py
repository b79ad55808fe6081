"""Measures how long a rank waits for communication."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Stopwatch:
    """Times waits. On CUDA it uses events on the compute stream, so what overlaps with compute doesn't count."""

    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        self._intervals: list[tuple[Any, Any]] | None = None

    def start(self) -> None:
        self._intervals = []

    def stop(self) -> float:
        """Returns the seconds spent in `waiting` since `start`."""
        intervals = self._intervals or []
        self._intervals = None
        if self._is_cuda and intervals:
            intervals[-1][1].synchronize()  # not the whole stream, which may still be updating the weights
            return sum(start.elapsed_time(end) for start, end in intervals) / 1000
        return sum(end - start for start, end in intervals)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Times the enclosed code as a wait. It also works as a decorator."""
        start = None if self._intervals is None else self._now()
        yield
        if self._intervals is not None:
            self._intervals.append((start, self._now()))

    def _now(self) -> Any:
        if not self._is_cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
