"""Passes values from a sweep's driver to Tune's actors and to warm workers, which wait for them by key."""

import asyncio
import uuid
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray


class _BoardActor:
    def __init__(self) -> None:
        self._values: dict[Hashable, object] = {}
        self._is_there: defaultdict[Hashable, asyncio.Event] = defaultdict(asyncio.Event)

    async def put(self, key: Hashable, value: object) -> None:
        self._values[key] = value
        self._is_there[key].set()

    async def get(self, key: Hashable) -> object:
        await self._is_there[key].wait()
        return self._values[key]


@dataclass(frozen=True)
class Board:
    """Names an actor on the driver's node. A value stays there until it is replaced, for any number of readers."""

    name: str

    def put(self, key: Hashable, value: object) -> None:
        ray.get(ray.get_actor(self.name).put.remote(key, value))

    def get(self, key: Hashable) -> Any:
        """Waits until the key has a value, and returns it."""
        return ray.get(ray.get_actor(self.name).get.remote(key))


@contextmanager
def open_board() -> Iterator[Board]:
    board = Board(f"raytrain-sweep-{uuid.uuid4().hex}")
    this_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    options = {"name": board.name, "num_cpus": 0, "label_selector": this_node, "max_concurrency": 100_000}
    actor = ray.remote(_BoardActor).options(**options).remote()
    try:
        yield board
    finally:
        ray.kill(actor)
