"""A parallel `map`, on the Ray cluster if there is one and otherwise on this machine's cores.

Without a cluster it forks. Forks start at once and share the loaded libraries, so bad data is found before Ray starts.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import lru_cache
from typing import Any, TypeVar

from raytrain_app.errors import RaytrainError, RunError, first_line
from raytrain_app.launch.connection import connected, has_cluster
from raytrain_app.planning.choices import usable_cores

Item = TypeVar("Item")
Output = TypeVar("Output")
Pending = TypeVar("Pending")  # a future, or a reference to a Ray object

_MAX_PROCESSES = 64  # the single reader can't feed more processes


def parallel_map(function: Callable[[Item], Output], items: Iterator[Item]) -> Iterator[Output]:
    """Yields the results lazily and in order, as `map` does."""
    if has_cluster():
        with connected(quietly=True):
            cpus = _free_cpus()
            if cpus:  # with no free CPU, tasks could wait for ever
                yield from _on_ray(function, items, min(cpus, _MAX_PROCESSES))
                return
    yield from local_parallel_map(function, items)


def local_parallel_map(function: Callable[[Item], Output], items: Iterator[Item]) -> Iterator[Output]:
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if can_fork and usable_cores() > 1:
        yield from _on_forks(function, items, min(usable_cores(), _MAX_PROCESSES))
    else:
        yield from map(function, items)


def _free_cpus() -> int:
    import ray

    for _ in range(10):  # a node that has just started has yet to report its resources
        cpus = int(ray.available_resources().get("CPU", 0))
        if cpus:
            break
        time.sleep(0.3)
    return cpus


def _in_order(futures: Iterator[Pending], result_of: Callable[[Pending], Output], processes: int) -> Iterator[Output]:
    """Yields the futures' results in order. Only enough are started to keep the processes busy, which bounds memory."""
    running: deque[Pending] = deque()
    for future in futures:
        running.append(future)
        if len(running) > 2 * processes:
            yield result_of(running.popleft())
    yield from map(result_of, running)


def _on_ray(function: Callable[[Item], Output], items: Iterator[Item], cpus: int) -> Iterator[Output]:
    import ray

    task = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_call_pickled)
    shared = ray.put(pickle.dumps(function))
    try:
        yield from _in_order((task.remote(shared, item) for item in items), ray.get, cpus)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        if isinstance(cause, RaytrainError):
            raise cause from None
        raise RunError(f"Tokenising on Ray failed ({first_line(cause)}); every node needs raytrain.") from None


_cached_loads = lru_cache(maxsize=1)(pickle.loads)


def _call_pickled(function: bytes, item: Any) -> Any:
    return _cached_loads(function)(item)


def _on_forks(function: Callable[[Item], Output], items: Iterator[Item], processes: int) -> Iterator[Output]:
    """Maps in forks, which share loaded libraries and, unlike spawned processes, never rerun the caller's script."""
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _init_fork, (function,))
    try:
        futures = (pool.submit(_call_forked, item) for item in items)
        yield from _in_order(futures, Future.result, processes)
    except BrokenProcessPool:
        raise RunError("A tokenising process was killed, perhaps for lack of memory; shorten the rows.") from None
    finally:
        pool.shutdown(cancel_futures=True)


_forked: list[Callable[[Any], Any]] = []


def _init_fork(function: Callable[[Any], Any]) -> None:
    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        if parent:
            parent.join()
            os._exit(1)

    _forked.append(function)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=end_with_parent, daemon=True).start()


def _call_forked(item: Any) -> Any:
    return _forked[0](item)
