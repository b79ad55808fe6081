"""The session of a generator that takes only whole batches."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch.distributed as dist

from raytrain_app.generation import Completion, ReplyRequest
from raytrain_app.parallel.mesh import all_gather_objects


class RoundSession:
    """Each round pools the requests that all ranks have by then."""

    def __init__(self, generate: Callable[[Sequence[ReplyRequest]], list[Completion]]) -> None:
        self._generate = generate
        self._waiting: dict[int, ReplyRequest] = {}

    @classmethod
    @contextmanager
    def open(cls, generate: Callable[[Sequence[ReplyRequest]], list[Completion]]) -> Iterator["RoundSession"]:
        session = cls(generate)
        yield session
        while session._round(is_staying=False)[0]:
            pass

    @property
    def has_work(self) -> bool:
        return bool(self._waiting)

    def add(self, numbered: Iterable[tuple[int, ReplyRequest]]) -> None:
        self._waiting.update(numbered)

    def advance(self) -> dict[int, Completion]:
        return self._round(is_staying=True)[1]

    def forget(self, conversation: Hashable) -> None:
        """Does nothing, since nothing is kept."""

    def _round(self, is_staying: bool) -> tuple[bool, dict[int, Completion]]:
        own = self._waiting if is_staying else {}
        self._waiting = {}
        staying, by_rank = zip(*all_gather_objects((is_staying, list(own.values()))), strict=True)
        requests = [request for of_rank in by_rank for request in of_rank]
        replies = self._generate(requests) if requests else []
        first = sum(map(len, by_rank[: dist.get_rank()]))
        return any(staying), dict(zip(own, replies[first:], strict=False))
