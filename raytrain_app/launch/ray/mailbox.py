"""An actor that passes messages between rank 0 and the supervisor, since `ray.train.report` is a barrier.

Its callers block rather than poll: CPU workers' threads slow down badly when anything else runs.

That call also drops metrics that come without a checkpoint.
"""

import asyncio
from contextlib import suppress


class Mailbox:
    def __init__(self) -> None:
        self._posted: dict[int, bytes] = {}  # by sequence number, since calls to an async actor may be reordered
        self._collected = 0
        self._reason: str | None = None
        self._has_post = asyncio.Event()
        self._has_reason = asyncio.Event()

    async def post(self, number: int, item: bytes) -> None:
        self._posted[number] = item
        self._has_post.set()

    async def new_reason_to_stop(self) -> str | None:
        await self._has_reason.wait()
        self._has_reason.clear()
        return self._reason

    async def collect(self, reason_to_stop: str | None, seconds: float) -> list[bytes]:
        if reason_to_stop != self._reason:
            self._reason = reason_to_stop
            self._has_reason.set()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_post.wait(), seconds)
        self._has_post.clear()
        posted = []
        while self._collected in self._posted:
            posted.append(self._posted.pop(self._collected))
            self._collected += 1
        return posted
