"""The generator that asks a server for each reply. Every rank sends its own share of the requests."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue

from raytrain_app.errors import RunError
from raytrain_app.generation import Completion, ReplyRequest, Session
from raytrain_app.generation.padded import from_all_ranks
from raytrain_app.generation.server import ServerLost
from raytrain_app.generation.server.completions import Version, complete
from raytrain_app.generation.server.connection import Connection
from raytrain_app.model.loss.distribution import GREEDY, Decoding
from raytrain_app.parallel.mesh import Mesh, joined_from_ranks

_MOST_REQUESTS = 512  # open at once, from all ranks together; a process may often have only 1024 sockets
_SECONDS_TO_WAIT = 0.01  # for a reply, before an episode's tools get their turn


@dataclass(frozen=True)
class ServerSettings:
    url: str
    stop_ids: list[int]
    most_tokens: int  # in a prompt and its reply
    timeout: float  # the seconds without any reply after which the server counts as lost
    on_idle: Callable[[], None]  # is called when a rank begins to wait for the server


@dataclass
class ServerGenerator:
    """Samples from one version of the weights. If any rank's request fails, every rank raises its error."""

    settings: ServerSettings
    mesh: Mesh
    version: Version | None = None  # None until the server has loaded the current weights
    fallback: str | None = None

    def generate(self, requests: Sequence[ReplyRequest], decoding: Decoding = GREEDY) -> list[Completion]:
        numbers = range(self.mesh.rank, len(requests), self.mesh.workers)
        own: dict[int, Completion] = {}
        with self.session(decoding) as session:
            session.add((number, requests[number]) for number in numbers)
            while session.has_work:
                own |= session.advance()
        return from_all_ranks(own, len(requests))

    @contextmanager
    def session(self, decoding: Decoding) -> Iterator[Session]:
        assert self.version
        self.settings.on_idle()
        problem = None
        threads = max(1, _MOST_REQUESTS // self.mesh.workers)
        session = ServerSession(self.settings, self.version, decoding, threads)
        with self.mesh.waiting_for_all(), closing(session):
            try:
                yield session
            except RunError as error:
                problem = error
        joined_from_ranks({}, problem, self.mesh.host_group)


class ServerSession:
    """Sends each request as soon as it comes, and leaves the batching to the server."""

    def __init__(self, settings: ServerSettings, version: Version, decoding: Decoding, threads: int) -> None:
        self._settings = settings
        self._version = version
        self._decoding = decoding
        self._connection = Connection(settings.url, timeout=None)  # one reply may wait long behind the others
        self._threads = ThreadPoolExecutor(threads)
        self._open: dict[Future[Completion], int] = {}
        self._ended: SimpleQueue[Future[Completion]] = SimpleQueue()
        self._last_progress = time.monotonic()

    @property
    def has_work(self) -> bool:
        return bool(self._open)

    def add(self, numbered: Iterable[tuple[int, ReplyRequest]]) -> None:
        if not self._open:
            self._last_progress = time.monotonic()
        for number, request in numbered:
            reply = self._threads.submit(self._reply_to, request)
            self._open[reply] = number
            reply.add_done_callback(self._ended.put)

    def advance(self) -> dict[int, Completion]:
        replies: dict[int, Completion] = {}
        with suppress(Empty):
            while self._open:
                reply = self._ended.get(block=not replies, timeout=_SECONDS_TO_WAIT)
                replies[self._open.pop(reply)] = reply.result()
                self._last_progress = time.monotonic()
        timeout = self._settings.timeout
        if self._open and time.monotonic() - self._last_progress > timeout:
            raise ServerLost(f"{self._connection.url} has ended no reply in {timeout:g} s (parallel.timeout).")
        return replies

    def forget(self, conversation: Hashable) -> None:
        """Does nothing, since the server's prefix cache evicts by itself."""

    def close(self) -> None:
        self._connection.abort()
        self._threads.shutdown(cancel_futures=True)

    def _reply_to(self, request: ReplyRequest) -> Completion:
        limit = min(request.max_new_tokens, self._settings.most_tokens - len(request.prompt))
        if limit < 1:
            return Completion([], None, [])
        request = replace(request, max_new_tokens=limit)
        return complete(self._connection, self._version, request, self._decoding, self._settings.stop_ids)
